"""The rules that choose, on made-up validation scores."""

import numpy as np
import pandas as pd
import pytest

from rankstack.core.errors import UserError
from rankstack.distributed.child import OutOfTimeError
from rankstack.recipes.search_space import Range
from rankstack.tuning import trials as trials_module
from rankstack.tuning.frontier import Frontier
from rankstack.tuning.search import Search
from rankstack.tuning.trials import Trials, Validated
from rankstack.tuning.variants import Change, Variant

COUNT = 600
UNITS = pd.DataFrame({"weight": 1.0, "group": np.arange(COUNT) // 10, "chooses": np.arange(COUNT) < 400})
RECIPE = {"task": {"name": "eedi"}, "stages": {"words": {"kind": "lexical"}}}


def frontier(gains, seconds, seed=0):
    variants = [Variant("last", (Change("last", "depth", number),)) for number in range(len(gains))]
    values = np.array(gains)[:, None] + np.random.default_rng(seed).normal(0, 0.2, (len(gains), COUNT))
    return Frontier(variants, values, np.array(seconds, float), UNITS)


def test_the_run_stays_as_it_is_unless_it_is_too_slow_or_clearly_beaten():
    assert frontier([0.5, 0.505, 0.4, 0.3], [10, 8, 4, 2]).choose(10) == 0
    assert frontier([0.5, 0.6, 0.4, 0.3], [10, 8, 4, 2]).choose(10) == 1
    assert frontier([0.5, 0.6, 0.4, 0.3], [10, 8, 4, 2]).choose(5) == 2
    with pytest.raises(UserError, match="even the fastest variant takes 2 s"):
        frontier([0.5, 0.3], [10, 2]).choose(1)


def test_among_variants_that_differ_by_luck_the_reported_figure_is_at_chance():
    found = [frontier([0] * 100, [10] + [1] * 99, seed) for seed in range(20)]
    assert np.mean([each.means[each.choose(5)] for each in found]) > 0.015  # what the table shows
    assert abs(np.mean([each.cross_validated(5) for each in found])) < 0.005
    assert sum(each.choose(10) != 0 for each in found) <= 3


class Simulated(Trials):
    """Each trial takes a minute of a clock of its own, and only `k1` has an effect."""

    def __init__(self, folder, monkeypatch, effect, budget, seed=0):
        self.effect, self.rng, self.now, self.ran = effect, np.random.default_rng(seed), 0.0, 0
        monkeypatch.setattr(trials_module, "time", self)
        super().__init__(RECIPE, {}, folder, 0, budget)

    def monotonic(self):
        return self.now

    def _in_child(self, recipe, with_errors, seconds):
        self.now, self.ran = self.now + min(seconds, 60), self.ran + 1
        if seconds < 60:
            raise OutOfTimeError
        if (k1 := recipe.stages["words"].k1) == 9:
            raise UserError("it diverged.")
        return Validated(UNITS.assign(value=self.effect * (k1 == 3) + self.rng.normal(0, 0.2, COUNT)), [], "data")


SPACE = {"stages.words.k1": [2, 3, 9], "stages.words.b": Range(low=0.1, high=0.9)}


def test_a_search_ends_in_its_budget_and_keeps_only_the_change_that_matters(tmp_path, monkeypatch):
    trials = Simulated(tmp_path, monkeypatch, effect=0.1, budget=1830)
    search = Search(trials, SPACE, seed=0)
    assert search.run()[0] == {"stages.words.k1": 3}
    assert trials.now <= 1830
    assert {row["state"] for row in search.history} == {"finished", "pruned", "failed"}

    again = Simulated(tmp_path, monkeypatch, effect=0.1, budget=1830)
    assert Search(again, SPACE, seed=0).run()[0] == {"stages.words.k1": 3}
    assert again.ran <= 2  # the recipe as it is, and the trial that the budget stopped


def test_a_search_seldom_makes_a_change_for_luck(tmp_path, monkeypatch):
    searches = (Search(Simulated(tmp_path, monkeypatch, 0, 900, seed), SPACE, seed) for seed in range(6))
    assert sum(bool(search.run()[0]) for search in searches) <= 1
