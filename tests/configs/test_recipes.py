import pandas as pd
import pytest
import yaml

import rankstack
from rankstack import layering
from rankstack.backbones import config
from rankstack.recipe import Recipe
from rankstack.trainers.negatives import Sampler
from tests.support.planted import CUES, WRITERS
from tests.support.server import competent, serving

RECIPES = layering.bundled_names()
PUBLISHED = [name for name in RECIPES if not name.endswith(("/demo", "/cpu", "/quick"))]


@pytest.mark.parametrize("name", RECIPES)
def test_it_opens_with_its_command_and_passes_plan_at_full_size(name, planted, monkeypatch):
    monkeypatch.setattr(config, "model_file", lambda *_: None)  # as on a machine with no network
    assert f"rankstack run {name}" in layering.locate(name).read_text().splitlines()[0]
    for overrides in ([], [f"data={planted[name.partition('/')[0]]}"]):
        assert len(rankstack.plan(name, *overrides).stages) == len(Recipe.load(name).stages)


def shrunk(name, tiny, url):
    """The recipe with tiny models, short training and a scripted server. Its stages and wiring are untouched."""
    values = Recipe.load(name).values() | {"profile": "cpu", "runtime": {}, "extra": "."}
    values["split"]["folds"] = 2
    for stage in values["stages"].values():
        for writer in filter(None, [stage, stage.get("judge")]):
            if writer.get("api") or stage["kind"] == "synthesize":  # a random model writes nothing that parses
                writer |= {"api": {"model": "scripted", "base_url": url}, "backbone": None}
        if backbone := stage.get("backbone"):
            kind = next(
                (kind for kind in ("mpnet", "deberta-v2") if kind.removesuffix("-v2") in backbone["model"].lower()),
                "qwen2",
            )
            backbone |= {"model": tiny[kind], "engine": "transformers", "lora": backbone["lora"] and {"rank": 2}}
        if stage["kind"] == "reason":
            stage["max_new_tokens"] = 4
        if train := stage.get("train"):
            train |= {"epochs": 1, "evals": 1, "eval_queries": 4}
        for library in filter(None, map(stage.get, ("lightgbm", "catboost"))):
            library["rounds"] = 5
        stage["folds"] = stage["folds"] and [0, 1]
    return layering.escaped(values)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_recipe_runs_end_to_end_on_tiny_models(name, tiny, tmp_path, monkeypatch):
    trained, real = set(), Sampler.batch

    def batch(self, rows, rng):
        trained.update(self.shard.data.queries["id"].iloc[rows])
        return real(self, rows, rng)

    monkeypatch.setattr(Sampler, "batch", batch)
    task = name.partition("/")[0]
    data = WRITERS[task](tmp_path / "data", 12)
    pd.DataFrame({"question": "riry", "correct": "sisy", "answer": CUES[:8], "rationale": CUES[8:16]}).to_csv(
        "malalgoqa.csv"
    )
    with serving(competent) as server:
        (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(shrunk(name, tiny, server.url), sort_keys=False))
        result = rankstack.run("tiny.yaml", data=data)

    generated = {
        stage: figures["reports"]
        for stage, figures in result.metrics["stages"].items()
        if figures["kind"] == "synthesize"
    }
    assert bool(generated) == (task == "eedi")
    for stage, reports in generated.items():
        assert sum(query.startswith(f"{stage}:") for query in trained) == max(report["kept"] for report in reports) > 0
    again = rankstack.predict(result.folder, data=data, cache="empty")
    assert again.path.read_text() == result.submission.read_text()
