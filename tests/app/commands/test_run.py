import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from safetensors.torch import load_file

import rankstack
from rankstack import UserError
from rankstack.trainers.negatives import Sampler
from tests.support.planted import WRITERS, write_eedi
from tests.support.tiny import save_tiny

WORDS = {"words": {"kind": "lexical"}}


def having(result, flag):
    return [name for name, stage in result.metrics["stages"].items() if stage[flag]]


@pytest.mark.parametrize("task", ["eedi", "ai4code"])
def test_each_change_recomputes_only_what_it_must(run, recipe, cascade, tmp_path, task):
    data = WRITERS[task](tmp_path / "data")

    def again(*overrides):
        return run(cascade, f"data={data}", *overrides, task=task)

    assert having(again(), "trained") == list(cascade)
    assert {row["models cached"] for row in rankstack.plan(recipe(cascade, task), data=data).stages} == {"1/1"}
    moved = shutil.copytree(data, tmp_path / "moved")
    assert having(again(f"data={moved}", "runtime.batch_tokens=999", "output=elsewhere"), "cached") == list(cascade)
    assert having(again("stages.fusion.lightgbm.rounds=11"), "cached") == ["lexical", "recall", "rerank"]

    for change in ("stages.rerank.depth=2", "stages.rerank.gate=0.5"):
        result = again(change)
        assert (having(result, "trained"), having(result, "cached")) == ([], ["lexical", "recall"])
    assert having(again("runtime.precision=bf16"), "trained") == []

    other = WRITERS[task](tmp_path / "other", seed=1)
    for name in ("test", "test.csv"):
        if (data / name).exists():
            (data / name).rename(tmp_path / "old test")
            (other / name).rename(data / name)
    result = again()
    assert having(result, "trained") == having(result, "cached") == []


def test_a_result_does_not_depend_on_what_the_cache_held(run, cascade):
    run(cascade)
    warm, cold = (
        run(cascade, "stages.rerank.depth=2", "submit=fusion", f"cache={name}").submission.read_text()
        for name in ("cache", "new")
    )
    assert warm == cold


def test_folds_can_be_added_later_and_feed_a_reranker_trained_once(run, cascade, capsys):
    run(cascade)
    capsys.readouterr()
    result = run(cascade, "stages.recall.folds=[0,1,2]")
    started = [line.partition(":")[0] for line in capsys.readouterr().err.splitlines() if "training on" in line]
    assert started == ["recall, fold 1", "recall, fold 2", "rerank, fold 0", "fusion"]
    assert len(list((result.folder / "models" / "recall").iterdir())) == 3


@pytest.mark.parametrize(
    ("final", "models"), [("mean_scores", 3), ("mean_adapters", 1), ("continued", 1), ("refit", 1)]
)
def test_each_final_model_predicts_the_runs_submission(run, tiny, planted, final, models):
    recall = {
        "kind": "two_tower",
        "backbone": {"model": tiny["qwen2"], "lora": {}},
        "final": final,
        "train": {"evals": 0},
    }
    result = run({"recall": recall}, split={"folds": 3})
    assert len(list((result.folder / "models" / "recall").iterdir())) == models
    assert (f"not validated: recall (final={final})" in str(result)) == (final != "mean_scores")
    assert rankstack.predict(result.folder, data=planted["eedi"]).path.read_text() == result.submission.read_text()


def test_a_continued_model_starts_from_its_folds_and_takes_the_held_out_rows_with_some_others(run, tiny, monkeypatch):
    stages = {
        "recall": {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": {"epochs": 3, "rate": 3e-3}}
    }
    plain, drawn, real = run(stages, "output=plain", "split.folds=4"), [], Sampler.batch

    def batch(self, rows, rng):
        drawn.extend(self.shard.data.queries["id"].iloc[rows])
        return real(self, rows, rng)

    monkeypatch.setattr(Sampler, "batch", batch)
    continued = run(stages, "stages.recall.final=continued", "split.folds=4")
    held_out = set(pd.read_parquet(plain.folder / "scores" / "recall" / "validation")["query_id"])
    assert held_out < set(drawn)
    assert len(set(drawn)) == len(drawn) < 3 * len(held_out)
    assert continued.metric == plain.metric

    def weights(folder):
        return load_file(Path(folder, "model.safetensors"))["embeddings.word_embeddings.weight"]

    before, after = (weights(each.folder / "models" / "recall" / "0") for each in (plain, continued))
    assert 0 < (after - before).norm() < (after - weights(tiny["bert"])).norm() / 2


def test_changed_data_or_weights_and_damaged_entries_are_never_served(run, tmp_path):
    data, model = write_eedi(tmp_path / "data"), save_tiny("bert", tmp_path / "model")

    def cached():
        return having(
            run({"recall": {"kind": "two_tower", "backbone": {"model": model}, "train": None}}, data=str(data)),
            "cached",
        )

    assert not cached()
    save_tiny("bert", model, initializer_range=0.5)
    assert not cached()
    write_eedi(data, echo=0.4)
    assert not cached()
    for table in (tmp_path / "cache").rglob("pairs/*.parquet"):
        table.write_bytes(table.read_bytes()[:99])
    assert not cached()
    assert cached()


def test_a_stage_that_makes_things_worse_is_not_submitted(run):
    stages = WORDS | {"blind": {"kind": "lexical", "query": "x"}}
    stages["worse"] = {"kind": "blend", "inputs": ["blind", "words"], "method": "reciprocal_rank"}
    assert run(stages).metrics["submitted"] == "words"
    assert run(stages, "stages.aside={kind: lexical, query: y}").metrics["submitted"] == "words"
    assert run(stages, "submit=worse").metrics["submitted"] == "worse"
    assert list(run(stages, "until=blind").metrics["stages"]) == ["blind"]
    assert run(stages, "limit=3").metrics["queries"] == 12


def test_a_run_shows_and_saves_its_figures_and_its_config_runs_again(run, tmp_path):
    result = run({"words": {"kind": "lexical", "query": r"\${answer}"}}, data=str(write_eedi(tmp_path / "data", 12)))
    assert str(result).split()[:7] == ["stage", "kind", "MAP@25", "seen", "unseen", "recall", "time"]
    assert json.loads((result.folder / "metrics.json").read_text()) == result.metrics
    assert having(rankstack.run(result.folder / "config.yaml"), "cached") == ["words"]


def test_output_touches_only_its_own_files(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "submission.csv").write_text("mine")
    with pytest.raises(UserError, match="wasn't written by rankstack"):
        run(WORDS, "output=out")
    (tmp_path / "out" / "submission.csv").rename(tmp_path / "out" / "notes.csv")
    run(WORDS, "output=out")
    (tmp_path / "out" / "scores" / "mine.txt").write_text("mine")
    run({"other": {"kind": "lexical"}}, "output=out")
    assert sorted(path.name for path in (tmp_path / "out" / "scores").iterdir()) == ["mine.txt", "other"]
    assert (tmp_path / "out" / "notes.csv").read_text() == "mine"


def test_predict_needs_only_the_test_files_and_takes_only_overrides_that_need_no_training(
    run, tiny, cascade, planted, tmp_path
):
    folder = run(cascade, "submit=fusion").folder.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "cache")
    data = shutil.copytree(planted["eedi"], tmp_path / "data", ignore=shutil.ignore_patterns("train*"))
    expected = pd.read_csv(folder / "submission.csv")
    pd.testing.assert_frame_equal(rankstack.predict(folder, data=data).submission, expected)
    assert not rankstack.predict(folder, "stages.fusion.depth=2", data=data, output="b.csv").submission.equals(expected)
    for override, message in {
        "stages.recall.query='{answer}'": "needs `rankstack run`",
        "stages.recall.final=refit": "needs `rankstack run`",
        "task.trim_latex=false": "needs `rankstack run`",
        f"stages.recall.backbone.model={tiny['mpnet']}": "not the model that the run was made with",
    }.items():
        with pytest.raises(UserError, match=message):
            rankstack.predict(folder, override, data=data, output="c.csv")
    with pytest.raises(UserError, match="To replace it, name it"):
        rankstack.predict(folder, data=data)
    with pytest.raises(UserError, match="never overwritten"):
        rankstack.predict(folder, data=data, output=data / "test.csv")

    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(manifest | {"format": manifest["format"] + 1}))
    with pytest.raises(UserError, match="Upgrade rankstack"):
        rankstack.predict(folder, data=data)


def test_an_empty_test_set_is_refused_before_training(run, tmp_path):
    test = write_eedi(tmp_path / "data") / "test.csv"
    test.write_text(test.read_text().splitlines()[0])
    with pytest.raises(UserError, match="the test set has no rows"):
        run(WORDS, data=str(test.parent))
