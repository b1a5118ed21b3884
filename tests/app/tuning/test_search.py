import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from rankstack.distributed.child import OutOfTimeError
from rankstack.tuning.search import Search
from rankstack.tuning.trials import FIRST_FOLD, Trial

GROUPS, KEY = 300, "stages.a.setting"


class PlantedTrials:
    """Any setting gains so many standard errors on each half, exactly. With None, that half runs out of time."""

    budget = math.inf

    def __init__(self, *gains):
        self.gains, self.units, self.baseline = gains, self.validate({}).units, Trial(1, [0.0] * GROUPS)

    def validate(self, changes):
        groups = np.arange(GROUPS) + GROUPS * changes.get(FIRST_FOLD, 0)
        return SimpleNamespace(units=pd.DataFrame({"weight": 1.0, "group": groups, "chooses": True}))

    def run(self, changes, reserve=0):
        half = changes.get(FIRST_FOLD, 0)
        if self.gains[half] is None:
            raise OutOfTimeError
        if KEY not in changes:
            return self.baseline
        noise = np.random.default_rng([half, changes[KEY]]).normal(size=GROUPS)
        return Trial(1, list((noise - noise.mean()) / noise.std() + self.gains[half] / GROUPS**0.5))


@pytest.mark.parametrize(
    ("gains", "settings", "is_made"),
    [
        ((1.4, 1.4), 1, True),  # neither half would show it alone
        ((1.4, None), 1, False),
        ((4, None), 1, True),
        ((2.5, -1), 1, False),  # luck on the first half
        ((1.4, 1.4), 20, False),  # what the best of so many reaches by chance
    ],
)
def test_a_change_is_judged_on_both_halves_and_as_the_best_of_many(gains, settings, is_made, monkeypatch):
    monkeypatch.setattr("optuna.Trial.should_prune", lambda _: False)
    changes, _ = Search(PlantedTrials(*gains), {KEY: list(range(settings))}, seed=0).run()
    assert bool(changes) == is_made
