import json
import shutil
import signal
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
import yaml

import rankstack
from rankstack.artifacts.saved_run import SavedRun
from rankstack.core.errors import UserError
from rankstack.tuning.replay import Replay
from rankstack.tuning.variants import Change, Variant
from tests.support.commands import COMMAND
from tests.support.planted import write_eedi

WORDS = {"kind": "lexical", "query": "{answer}"}
NOISE = {"kind": "lexical", "query": "{question}"}


def cascade(model, **rerank):
    return {
        "words": {"kind": "lexical"},
        "stems": {"kind": "lexical", "method": "bm25"},
        "mixed": {"kind": "blend", "inputs": ["words", "stems"]},
        "rerank": {"kind": "pairwise", "input": "mixed", "backbone": {"model": model}, "train_depth": 6} | rerank,
        "fusion": {"kind": "gbdt", "inputs": ["rerank", "stems"], "shrink": False, "lightgbm": {"rounds": 5}},
    }


@pytest.mark.parametrize(("task", "combine"), [("eedi", False), ("ai4code", True)])
def test_a_replayed_variant_validates_as_a_run_under_its_overrides_does(run, tiny, task, combine):
    stages = cascade(tiny["bert"], combine=combine)
    saved = SavedRun(run(stages, "submit=fusion", task=task))
    replay = Replay(saved, saved.open({"data": saved.manifest["recipe"]["data"]}))
    gate = float(np.median(replay.confidences("mixed")).round(4))
    for changes in ([("depth", 3), ("gate", gate)], [("gate", 0)]):
        variant = Variant("fusion", tuple(Change("rerank", *change) for change in changes))
        again = run(stages, "submit=fusion", "output=again", *variant.overrides("fusion"), task=task)
        for name in ("rerank", "fusion"):
            expected = pd.read_parquet(again.folder / "validation" / f"{name}.parquet")["value"]
            np.testing.assert_allclose(replay.measure(variant.up_to(name, replay.graph))["value"], expected, atol=1e-6)


@pytest.mark.slow
def test_the_overrides_for_a_budget_serve_predict_and_export(run, tiny, planted, tmp_path):
    result = run(cascade(tiny["bert"]), "submit=fusion")
    size = {"test_queries": 1_000_000}  # so that scoring, and not starting, takes the time
    whole = rankstack.tune(result, "errors=true", output=["tuned.html", "tuned.csv"], **size)
    as_it_is = whole.table[whole.table["as_it_is"]].iloc[0]
    assert as_it_is["value"] == pytest.approx(result.metric)
    assert whole.table["on_frontier"].iloc[0]
    assert {"submit=words", "stages.rerank.depth=3", "stages.mixed.weights=[1.0,0.0]"} <= set(whole.table["overrides"])
    assert len(pd.read_csv("tuned.csv")) == len(whole.table)
    assert "Quality against prediction time" in (tmp_path / "tuned.html").read_text()
    for row in whole.errors:
        assert row["metric"] + row["misranked"] + row["outside the candidates"] == pytest.approx(1)
    assert whole.errors[3]["outside the candidates"] <= 1 - result.metrics["stages"]["rerank"]["recall"]

    tuned = rankstack.tune(result, predict_budget=as_it_is["seconds"] / 2, **size)
    assert tuned.overrides
    assert tuned.seconds <= as_it_is["seconds"] / 2
    rankstack.export(result, "bundle", *tuned.overrides, download_wheels=False)
    one = rankstack.predict(result, *tuned.overrides, data=planted["eedi"], output="one.csv")
    other = rankstack.predict("bundle", data=planted["eedi"], output="other.csv")
    pd.testing.assert_frame_equal(one.submission, other.submission)


def test_a_closed_gate_loads_no_weights_and_a_weight_of_0_runs_nothing(run, tiny, planted, monkeypatch):
    result = run(cascade(tiny["bert"]), "submit=fusion")
    monkeypatch.setattr("rankstack.heads.pairwise.Pairwise.__init__", None)
    overrides = ["stages.rerank.gate=0", "stages.mixed.weights=[0,1]"]
    prediction = rankstack.predict(result, *overrides, data=planted["eedi"])
    assert prediction.reranked["rerank"] == 0
    assert "words" not in prediction.seconds


def test_a_run_is_tuned_only_on_the_data_that_it_validated_on(run, tmp_path):
    result = run({"words": WORDS})
    with pytest.raises(UserError, match="not the data that the run validated on"):
        rankstack.tune(result, data=write_eedi(tmp_path / "other", seed=1))
    with pytest.raises(UserError, match=r"name a recipe, such as .*config\.yaml"):
        rankstack.tune(result, "train_budget=1h")
    with pytest.raises(UserError, match="tuned as it was saved"):
        rankstack.tune(result, "stages.words.depth=3")


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({}, "no search section"),
        ({"stages.words.k2": [1]}, "search.stages.words.k2: .*unknown setting"),
        ({"stages.words.b": {"low": 0.5, "high": 2.0}}, "less than or equal to 1"),
        ({"stages.words.b": {"low": 1, "high": 0}}, "low must be below high"),
        ({"stages.words.b": 0.5}, "needs a list of values"),
        ({"split.folds": [2, 3]}, "can't be searched"),
    ],
)
def test_a_mistake_in_the_search_section_stops_it_before_any_trial(recipe, tmp_path, search, message):
    with pytest.raises(UserError, match=message):
        rankstack.tune(recipe({"words": WORDS}, search=search), "train_budget=1h")
    assert not (tmp_path / "runs").exists()


def test_a_recipe_of_the_users_own_is_never_overwritten(recipe):
    path = recipe({"words": WORDS}, search={"stages.words.b": [0.5]})
    with pytest.raises(UserError, match="wasn't written by rankstack"):
        rankstack.tune(path, "train_budget=1h", output=path)


def test_train_share_thins_the_training_groups_alone(run):
    stages = {"words": WORDS, "prior": {"kind": "blend", "inputs": ["words"], "unseen": {"scale": 2}}}
    whole, half = run(stages), run(stages, "split.train_share=0.2", "output=half")
    seen = [set(json.loads((each.folder / "models/prior/0/seen.json").read_text())) for each in (whole, half)]
    assert seen[1] < seen[0]
    assert half.metrics["keys"] == whole.metrics["keys"]


@pytest.mark.slow
def test_a_killed_search_resumes_and_writes_a_recipe_with_only_the_changes_that_matter(recipe, tmp_path):
    search = {"vars.query": ["{question}", "{subject}", "{answer}"], "stages.words.ngrams": [[3, 4], [3, 5]]}
    data = str(write_eedi(tmp_path / "data", questions=200))
    path = recipe({"words": NOISE | {"query": "${vars.query}"}}, vars={"query": "{question}"}, search=search, data=data)
    trials = tmp_path / "search" / "trials"
    with subprocess.Popen([*COMMAND, "tune", path, "train_budget=1h", "output=search"]) as process:
        while len(list(trials.glob("*.json"))) < 3:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    before = {file: file.stat().st_mtime_ns for file in trials.glob("*.json")}

    tuned = rankstack.tune(path, "train_budget=1h", "curve=true", "errors=true", folder="search")
    assert {file: file.stat().st_mtime_ns for file in before} == before
    assert tuned.changes == {"vars.query": "{answer}"}
    assert tuned.held_out.gain > 0.2
    assert tuned.curve[-1]["training groups"] == "100%"
    assert tuned.errors[0]["outside the candidates"] == pytest.approx(0)
    assert "Changed: vars.query" in str(tuned)
    assert yaml.safe_load(tuned.recipe.read_text())["split"] == {"folds": 3, "holdout": True}
    shutil.rmtree(tmp_path / "cache")
    assert rankstack.run(tuned.recipe).metric > rankstack.run(path).metric + 0.2
