import pytest

import rankstack
from rankstack.backbones import config
from rankstack.recipes import loader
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

    monkeypatch.setattr(Sampler, "batch", batch)
    result = run_shrunk(name, tiny)

    generated = {
        stage: figures["reports"]
        for stage, figures in result.metrics["stages"].items()
        if figures["kind"] == "synthesize"
    }
    assert bool(generated) == name.startswith("eedi/")
    for stage, reports in generated.items():
        assert sum(query.startswith(f"{stage}:") for query in trained) == max(report["kept"] for report in reports) > 0
    again = rankstack.predict(result.folder, data="data", cache="empty")
    assert again.path.read_text() == result.submission.read_text()
