import shutil
from pathlib import Path

import pandas as pd
import pytest

import rankstack
from rankstack import UserError
from tests.support.planted import write_retrieval

WORDS = {"kind": "lexical", "method": "bm25"}


@pytest.fixture
def unlabelled(planted):
    shutil.copytree(planted["retrieval"], "data", ignore=shutil.ignore_patterns("labels.csv"))
    return {"task": "retrieval", "data": "data"}


def test_a_pretrained_cascade_ranks_predicts_loads_and_exports(run, recipe, tiny, unlabelled):
    frozen = {"backbone": {"model": tiny["bert"]}, "train": None}
    stages = {
        "words": WORDS,
        "dense": {"kind": "two_tower", **frozen},
        "both": {"kind": "blend", "inputs": ["words", "dense"], "method": "min_max"},
        "rerank": {
            "kind": "pairwise",
            "input": "both",
            "train_depth": 2,
            **frozen,
            "backbone": {"model": tiny["qwen2"]},
        },
    }
    result = run(stages, **unlabelled)
    assert (result.metric, result.metrics["submitted"], result.metrics["folds"]) == (None, "rerank", [])
    assert "nothing was trained or validated" in str(result)
    expected = result.submission.read_text()
    assert len(expected.splitlines()) == 158 * 30
    bundle = rankstack.export(result, "bundle", download_wheels=False)
    for saved in (result, bundle):
        assert rankstack.predict(saved, data="data", output="again").path.read_text() == expected
    ranked = rankstack.load(result).rank(pd.read_csv("data/queries.csv")["text"][0], top=None)
    assert ranked["item_id"].tolist() == [line.split()[2] for line in expected.splitlines()[:30]]
    assert not any(row["trains on"] for row in rankstack.plan(recipe(stages, **unlabelled), probe=True).stages)
    with pytest.raises(UserError, match="had no labels to validate on"):
        rankstack.compare(result)


@pytest.mark.slow
def test_a_time_budget_submits_the_last_stage(run, unlabelled):
    result = run({"words": WORDS, "again": {"kind": "blend", "inputs": ["words"]}}, **unlabelled)
    prediction = rankstack.predict(result, data="data", time_budget="5min")
    assert (prediction.stage, prediction.path.read_text()) == ("again", result.submission.read_text())


@pytest.mark.parametrize(
    "stage", [{"kind": "gbdt", "inputs": ["words"]}, {"kind": "blend", "inputs": ["words"], "weights": "auto"}]
)
def test_a_stage_that_learns_is_named(run, unlabelled, stage):
    with pytest.raises(UserError, match=r"stages\.second learns from labels, and the data has none"):
        run({"words": WORDS, "second": stage}, **unlabelled)
    assert run({"words": WORDS, "second": stage}, "until=words", **unlabelled).submission.is_file()


def test_labels_only_validate_the_zero_shot_recipe(tiny):
    data = write_retrieval(Path("data"), queries=20)
    pd.read_csv(data / "queries.csv")[17:].assign(id=range(11)).to_csv(data / "test.csv", index=False)
    (data / "test_labels.csv").write_text("never read")
    settings = {"data": data, "vars": {"encoder": tiny["bert"], "cross_encoder": tiny["qwen2"]}}
    settings["stages.rerank.depth"] = 3
    validated = rankstack.run("retrieval/zero-shot", output="a", **settings)
    (data / "labels.csv").write_text("never read")
    blind = rankstack.run("retrieval/zero-shot", "task.train_split=null", output="b", **settings)
    assert validated.metric > 0
    assert blind.submission.read_text() == validated.submission.read_text()
    assert "3 of the 11 test queries are labelled training queries too" in str(validated)
    assert "training queries too" not in str(blind)


def test_a_run_file_of_its_own_is_imported(run, unlabelled):
    theirs = run({"words": WORDS}, "output=theirs", **unlabelled).submission
    stages = {"theirs": {"kind": "import", "test_scores": str(theirs)}}
    assert run(stages, **unlabelled).submission.read_text() == theirs.read_text()
    with pytest.raises(UserError, match="train_scores is required"):
        run(stages, task="retrieval")
    stages["theirs"] |= {"train_scores": str(theirs), "label_free": True}
    assert run(stages, task="retrieval").metric == run({"words": WORDS}, task="retrieval").metric
