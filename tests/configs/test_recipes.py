from collections import defaultdict

import pytest

import rankstack
from rankstack.backbones import config
from rankstack.recipes import external_sets, loader
from rankstack.recipes.schema import Recipe
from rankstack.trainers.negatives import Sampler
from rankstack.tuning.for_score import check_space
from tests.support.published import PUBLISHED, RECIPES, run_shrunk


@pytest.mark.parametrize("name", RECIPES)
def test_it_opens_with_its_command_and_passes_plan_at_full_size(name, planted, monkeypatch):
    monkeypatch.setattr(config, "model_file", lambda *_: None)  # as on a machine with no network
    assert f"rankstack run {name}" in loader.locate(name).read_text().splitlines()[0]
    for overrides in ([], [f"data={planted[name.partition('/')[0]]}"]):
        assert len(rankstack.plan(name, *overrides).stages) == len(Recipe.load(name).stages)


@pytest.mark.parametrize("name", [each for each in RECIPES if each.endswith(("/cpu", "/best"))])
def test_it_has_a_search_section_of_valid_settings(name):
    check_space(loader.read_recipe(name), {})


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_recipe_runs_end_to_end_on_tiny_models(name, tiny, monkeypatch):
    trained, real = set(), Sampler.batch

    def batch(self, rows, rng):
        trained.update(self.shard.data.queries["id"].iloc[rows])
        return real(self, rows, rng)

    def as_training_set(stage, *arguments):
        rows = real_set(stage, *arguments)
        generated[stage].update(rows.queries["id"])
        return rows

    generated, real_set = defaultdict(set), external_sets.as_training_set
    monkeypatch.setattr(Sampler, "batch", batch)
    monkeypatch.setattr(external_sets, "as_training_set", as_training_set)
    result = run_shrunk(name, tiny)

    stages = [stage for stage, figures in result.metrics["stages"].items() if figures["kind"] == "synthesize"]
    assert bool(stages) == name.startswith("eedi/")
    for stage in stages:
        assert {query for query in trained if query.startswith(f"{stage}:")} == generated[stage] != set()
    again = rankstack.predict(result.folder, data="data", cache="empty")
    assert again.path.read_text() == result.submission.read_text()
