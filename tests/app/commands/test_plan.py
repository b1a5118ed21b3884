import re

import pytest

import rankstack
from rankstack import UserError
from rankstack.trainers.loop import Trainer
from tests.support.tiny import qwen_shape, save_tiny


@pytest.fixture
def plan(recipe, tmp_path):
    def of(size, *overrides, settings=None, **backbone):
        model = save_tiny("qwen2", tmp_path / f"{size}B", weights=None, **qwen_shape(size))
        rerank = {"kind": "pairwise", "input": "words", "backbone": {"model": model, **backbone}}
        return rankstack.plan(recipe({"words": {"kind": "lexical"}, "rerank": rerank}, **settings or {}), *overrides)

    return of


@pytest.mark.parametrize(
    ("size", "placed"),
    [(0.5, "2 replicas"), (7, "split over 2"), (14, "4 bits, 2 replicas"), (32, "4 bits, split over 2")],
)
def test_a_model_goes_on_two_t4s_in_the_way_that_fits(plan, size, placed):
    found = plan(size, "profile=kaggle-t4", "stages.rerank.train=null")
    assert (found.stages[1]["GPU to score"].partition("GiB, ")[2], found.too_large) == (placed, [])


def test_what_cannot_fit_is_said(plan):
    (warning,) = plan(72, "profile=kaggle-t4", "stages.rerank.train=null").too_large
    assert warning.startswith("scoring with rerank won't fit")


@pytest.mark.parametrize(("size", "cards", "fix"), [(7, 8, "fsdp=true"), (14, 1, "lora.rank"), (72, 1, "quantize=nf4")])
def test_the_suggested_settings_make_training_fit(plan, size, cards, fix):
    machine = ["profile=gpu", f"runtime.processes={cards}"]
    advice = re.search(r"training rerank won't fit: .* It would with (.*)\.", str(plan(size, *machine)))[1]
    assert fix in advice
    assert plan(size, *machine, *advice.split()).too_large == []


def test_gradient_checkpointing_is_on_only_where_it_is_needed(plan):
    columns = [plan(size, "profile=gpu", lora={}).stages[1]["GPU to train"] for size in (0.5, 14)]
    assert ["checkpointing" in each for each in columns] == [False, True]


def test_the_probe_takes_a_few_steps_and_leaves_the_cache_alone(recipe, cascade, monkeypatch, tmp_path):
    steps, real = [], Trainer._step
    monkeypatch.setattr(Trainer, "_step", lambda self, step: steps.append(step.number) or real(self, step))
    probed = rankstack.plan(recipe(cascade), "stages.recall.train.epochs=20000", probe=True)
    assert steps == [0, 1, 2, 3] * 2
    assert [{"training", "scoring", "1,000 queries"} <= row.keys() for row in probed.stages] == [True] * 3 + [False]
    assert probed.stages[1]["training"].endswith(("min", "h"))
    assert not (tmp_path / "cache" / "entries").exists()
    with pytest.raises(UserError, match="say where the data is"):
        rankstack.plan(recipe(cascade, data=None), probe=True)


def test_hours_follow_the_rate_the_queries_and_the_models(plan):
    def seconds(*overrides):
        return plan(14, "profile=gpu", "runtime.bandwidth=null", *overrides, lora={}).estimate.seconds["rerank"]

    base = seconds("runtime.tflops=1", "test_queries=1000000")
    other = seconds("runtime.tflops=2", "test_queries=8000000", "runtime.processes=2", "split.holdout=false")
    assert other.test == pytest.approx(base.test * 8 * 3 / 2 / 2, rel=0.01)  # three folds' models score
    assert other.training == pytest.approx(base.training * 3 / 2 / 2, rel=0.01)


def test_without_data_the_test_is_still_estimated_and_what_is_not_counted_is_said(plan):
    found = plan(
        7, "profile=kaggle-t4", "stages.other={kind: two_tower, backbone: {model: /nowhere}}", settings={"data": None}
    )
    assert found.stages[1]["est. test"]
    assert not found.stages[1]["est. run"]
    assert "for 3,000 test queries, on 2 devices at 20 TFLOP/s" in str(found)
    assert "other is left out" in str(found)


def test_the_bundles_size_is_near_an_exported_ones(recipe, tmp_path):
    model = save_tiny("qwen2", tmp_path / "base", hidden_size=256, intermediate_size=1024)
    recall = {"kind": "two_tower", "backbone": {"model": model}, "train": {"evals": 0}, "final": "mean_adapters"}
    rerank = recall | {"kind": "pairwise", "input": "recall", "train_depth": 2}
    path = recipe({"recall": recall, "rerank": rerank | {"backbone": {"model": model, "lora": {"rank": 64}}}})
    rankstack.export(rankstack.run(path, "submit=rerank").folder, tmp_path / "bundle", download_wheels=False)
    files = [file for part in ("models", "base") for file in (tmp_path / "bundle" / part).rglob("*") if file.is_file()]
    estimate = rankstack.plan(path, "runtime.tflops=1").estimate
    assert estimate.bundle_bytes == pytest.approx(sum(file.stat().st_size for file in files), rel=0.05)


PLUGINS = """
from rankstack.heads.pairwise import Pairwise

class Twice(Pairwise):
    def logits(self, sequences, slates):
        return [a + b for a, b in zip(super().logits(sequences, slates), super().logits(sequences, slates))]

class Prying(Pairwise):
    def logits(self, sequences, slates):
        self.backbone.model.base_model.encoder.layer[0].eval()
        return super().logits(sequences, slates)
"""


def test_a_plugins_head_is_counted_or_else_named(recipe, cascade, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    plain = cascade["rerank"] | {"input": "lexical"}
    plugins = {name.lower(): plain | {"kind": f"mine.py:{name}"} for name in ("Twice", "Prying")}
    found = rankstack.plan(recipe({"lexical": cascade["lexical"], "plain": plain, **plugins}), "runtime.tflops=1")
    tokens = {name: counted.a_query.forward.tokens for name, counted in found.estimate.counts.items()}
    assert tokens == {"plain": tokens["plain"], "twice": 2 * tokens["plain"]}
    assert "prying is left out: it doesn't run without its weights" in str(found)
