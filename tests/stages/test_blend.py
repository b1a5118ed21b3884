import numpy as np
import pandas as pd
import pytest

from rankstack.stages.common.shortlist import merge
from rankstack.stages.mixing import mean_of_folds, mix
from tests.support.building import scores_from
from tests.support.planted import write_eedi

A, B = scores_from({0: {1: 0.6, 2: 0.4}}), scores_from({0: {3: 0.8, 2: 0.2}})


@pytest.mark.parametrize(
    ("method", "strengths"),
    [
        ("probability", {1: 1.8, 2: 1.4, 3: 0.8}),
        ("overlap", {1: 0.6, 2: 0.35, 3: 0.8}),
        ("reciprocal_rank", {1: 3 / 61, 2: 4 / 62, 3: 1 / 61}),
        ("geometric", {1: 0.6**0.75 * 0.1**0.25, 2: 0.4**0.75 * 0.2**0.25, 3: 0.2**0.75 * 0.8**0.25}),
    ],
)
def test_each_method_follows_its_formula(method, strengths):
    mixed = mix([A, B], np.array([3, 1]), method).pairs
    assert mixed["item"].tolist() == sorted(strengths, key=strengths.get, reverse=True)
    assert mixed.set_index("item")["probability"].to_dict() == pytest.approx(
        {k: v / sum(strengths.values()) for k, v in strengths.items()}
    )


def test_the_mean_of_folds_keeps_skipped_items_last():
    earlier = scores_from({0: {1: 0.5, 2: 0.3, 3: 0.2}})
    folds = [merge(earlier, pd.DataFrame({"query": 0, "item": [1, 2], "score": [0, gap]})) for gap in (5.0, 7.0)]
    mean = mean_of_folds(folds).pairs
    assert mean["item"].tolist() == [2, 1, 3]
    assert mean["score"].tolist() == pytest.approx([6, 0, np.log(0.2)])


def test_joined_vectors_score_the_weighted_mean_cosine(run, tiny):
    frozen = {"kind": "two_tower", "train": None, "keep_vectors": True}
    stages = {name: frozen | {"backbone": {"model": tiny[name]}} for name in ("bert", "qwen2")}
    folder = run(
        stages | {"joined": {"kind": "blend", "method": "vectors", "inputs": list(stages), "weights": [3, 1]}}
    ).folder
    bert, qwen2, joined = (
        pd.read_parquet(folder / "scores" / name / "test").set_index(["query_id", "item_id"])["score"].sort_index()
        for name in (*stages, "joined")
    )
    np.testing.assert_allclose(joined, 0.75 * bert + 0.25 * qwen2, atol=1e-5)


def test_the_prior_makes_unseen_items_the_stated_share_of_first_picks(run, tmp_path):
    data = write_eedi(tmp_path / "data", questions=12, items=36, echo=1)
    stages = {"words": {"kind": "lexical"}, "prior": {"kind": "blend", "inputs": ["words"], "unseen": {"share": 0.75}}}
    result = run(stages, data=str(data), unseen_share=0.75)
    seen = set(pd.read_csv(data / "train.csv").filter(regex="^Misc").stack().dropna().astype(int).astype(str))
    firsts = pd.read_csv(result.submission)["MisconceptionId"].str.split().str[0]
    assert (~firsts.isin(seen)).mean() == pytest.approx(0.75, abs=1 / len(firsts))
    figures = result.metrics["stages"]["prior"]
    assert figures["reweighted"] == pytest.approx(0.75 * figures["unseen"] + 0.25 * figures["seen"])
    assert result.metrics["submitted"] == "prior"


def test_min_max_scales_only_what_a_reranker_rescored():
    earlier = scores_from({0: {5: 0.4, 4: 0.2, 3: 0.1, 2: 0.05, 1: 0.025}, 1: {1: 1.0}})
    reranked = merge(earlier, pd.DataFrame({"query": 0, "item": [5, 4, 3], "score": [-30.0, -10, -25]}))
    mixed = mix([earlier, reranked], np.array([1, 3]), "min_max").pairs
    assert mixed["item"].tolist() == [4, 3, 5, 2, 1, 1]
    assert mixed["score"].tolist() == pytest.approx([3.75 / 4, 1.25 / 4, 1 / 4, 0.25 / 4, 0, 0], abs=1e-6)
    assert mix([reranked], np.ones(1), "min_max").pairs["item"].tolist() == reranked.pairs["item"].tolist()


def test_under_overlap_an_item_that_no_reranker_scored_comes_after_all_that_one_did():
    earlier = scores_from({0: {1: 0.4, 2: 0.35, 3: 0.25}})
    reranked = merge(earlier, pd.DataFrame({"query": 0, "item": [1, 2], "score": [5.0, 0.0]}))
    assert mix([reranked, reranked], np.ones(2), "overlap").pairs["item"].tolist() == [1, 2, 3]
