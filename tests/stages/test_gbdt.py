import json

import pandas as pd
import pytest

from rankstack.core import data as data_module
from rankstack.core.errors import UserError
from rankstack.stages.common.gbdt_features import length_features
from tests.support.building import catalogue_set, key
from tests.support.planted import WRITERS

SMALL = {
    "lightgbm": {"rounds": 30, "rate": 0.2, "min_leaf_rows": 5},
    "catboost": {"rounds": 30, "rate": 0.2, "depth": 3},
}
BLIND = {"kind": "lexical", "query": "nothing"}


def fusing(**settings):
    fusion = {"kind": "gbdt", "inputs": ["blind", "words"], "train_depth": 30} | SMALL | settings
    return {"blind": BLIND, "words": {"kind": "lexical"}, "fusion": fusion}


@pytest.mark.parametrize("left_out", ["lightgbm", "catboost"])
@pytest.mark.parametrize(("task", "target"), [("eedi", "rank"), ("ai4code", "rank"), ("ai4code", "position")])
def test_each_library_finds_the_input_that_knows(run, tmp_path, task, target, left_out):
    data = WRITERS[task](tmp_path / "data", echo=1)
    result = run(fusing(target=target, **{left_out: None}), task=task, data=str(data), split={"folds": 3})
    stages = result.metrics["stages"]
    assert stages["blind"]["metric"] < 0.7 < 0.9 < stages["fusion"]["metric"]
    importances = pd.read_csv(result.folder / "models" / "fusion" / "0" / "importances.csv")
    assert importances["importance"].is_monotonic_decreasing
    assert target == "rank" or importances["feature"][0].startswith("words.")


def test_the_mix_is_the_weighted_mean_of_the_libraries(run):
    def scores(*overrides):
        folder = run(fusing(), "stages.fusion.shrink=false", *overrides).folder / "scores" / "fusion" / "test"
        return pd.read_parquet(folder).set_index(["query_id", "item_id"])["score"].sort_index()

    light, cat = scores("stages.fusion.catboost=null"), scores("stages.fusion.lightgbm=null")
    assert (light - cat).abs().max() > 0.1
    pd.testing.assert_series_equal(scores("stages.fusion.lightgbm.weight=3"), 0.75 * light + 0.25 * cat, atol=1e-5)


def test_under_a_holdout_it_cross_validates_inside_the_held_out_groups(run):
    result = run(fusing())
    folds = json.loads((result.folder / "models" / "fusion" / "0" / "gbdt.json").read_text())["folds"]
    assert folds.keys() == set(pd.read_parquet(result.folder / "validation" / "fusion.parquet")["group"])
    assert len(set(folds.values())) == 4


@pytest.mark.parametrize(("task", "target"), [("eedi", "rank"), ("ai4code", "position")])
def test_small_shards_give_the_same_submission(run, monkeypatch, task, target):
    whole = run(fusing(target=target), "submit=fusion", "cache=a", task=task).submission.read_text()
    monkeypatch.setattr(data_module, "QUERIES_A_SHARD", 7)
    monkeypatch.setattr(data_module, "PAIRS_A_SHARD", 60)
    assert run(fusing(target=target), "submit=fusion", "cache=b", task=task).submission.read_text() == whole


def test_the_lengths_of_named_fields_are_features(run):
    def features(*overrides, **settings):
        folder = run(fusing(catboost=None), *overrides, **settings).folder / "models" / "fusion" / "0"
        return [name for name in pd.read_csv(folder / "importances.csv")["feature"] if name.endswith(".length")]

    lengths = "stages.fusion.lengths"
    assert {*features(f"{lengths}=[question,misconception]")} == {"query.question.length", "item.misconception.length"}
    by_query = features(f"{lengths}=[markdown,code]", "stages.fusion.target=position", task="ai4code")
    assert by_query == ["query.markdown.length"]
    with pytest.raises(UserError, match="questoin"):
        features(f"{lengths}=[questoin]")


def test_a_length_is_the_fields_own_in_characters():
    data = catalogue_set(["één", "four"], ["", "ab"])
    keys = pd.DataFrame({"query": [key(data, "q1"), key(data, "q0")], "item": [key(data, "i0"), key(data, "i1")]})
    found = length_features(data, ["text", "name"], keys)
    assert {name: list(values) for name, values in found.items()} == {
        "query.text.length": [4, 3],
        "item.name.length": [0, 2],
    }
