from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import rankstack
from rankstack import UserError
from rankstack.core.shard import Shard
from rankstack.stages import neighbours
from rankstack.testing import random_scores
from tests.support.building import catalogue_set


@pytest.fixture
def stages(tiny):
    frozen = {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": None, "keep_vectors": True}
    return {"towers": frozen, "near": {"kind": "neighbours", "input": "towers"}}


def test_scores_follow_the_formula_block_by_block(monkeypatch):
    monkeypatch.setattr(neighbours, "SCORES_A_BLOCK", 10)
    data, rng = catalogue_set([""] * 5, [""] * 3), np.random.default_rng(0)
    queries, items, examples = (rng.normal(size=(count, 6)).astype(np.float32) for count in (5, 3, 4))
    vectors = {"query_vectors": pd.DataFrame(queries), "item_vectors": pd.DataFrame(items)}
    facts = data.items.iloc[[0, 2, 0, 1]][["id", "name"]].assign(group="", name=["", "since reworded", "", ""])
    config = neighbours.NeighboursConfig(kind="neighbours", input="towers", nearest=0.5, hub=0.25, hub_examples=2)
    model = neighbours.NearestNeighbours(config, torch.from_numpy(examples), facts)
    pairs = model(Shard(data, {"towers": replace(random_scores(data), **vectors)})).pairs

    cosines, near = queries @ items.T, queries @ examples.T
    nearest = np.maximum(cosines, np.column_stack([near[:, [0, 2]].max(1), near[:, 3], cosines[:, 2]]))
    expected = (cosines + 0.5 * nearest) / 1.5 - 0.25 * np.sort(items @ examples.T)[:, -2:].mean(1)
    np.testing.assert_allclose(pairs["score"], expected[pairs["query"], pairs["item"]], atol=1e-5)


def test_a_query_is_never_its_own_example_and_the_saved_run_predicts_alike(run, stages, planted, monkeypatch):
    best, real = [], neighbours.search

    def search(*arguments):
        best.append((scores := real(*arguments)).pairs["score"].max())
        return scores

    monkeypatch.setattr(neighbours, "search", search)
    stages["reader"] = {"kind": "grid", "input": "near", "train": {"evals": 0}}  # it has the training folds scored too
    result = run(stages, "stages.near.nearest=1e6", "stages.near.hub=0", "submit=near")
    assert len(best) == 4
    assert max(best) < 1 - 1e-4
    assert rankstack.predict(result.folder, data=planted["eedi"]).path.read_text() == result.submission.read_text()


def test_other_items_inherit_no_examples_and_pools_stay_apart(run, stages, planted):
    result = run(stages, "stages.near.hub=0", "submit=near")
    query = pd.read_csv(planted["eedi"] / "train.csv").iloc[0]
    fields = {"subject": query.SubjectName, "construct": query.ConstructName, "question": query.QuestionText}
    queries = pd.DataFrame(fields | {"correct": "", "answer": "", "pool": ["a", "b"]})
    items = {"misconception": ["adds", "rounds", "halves", "doubles"], "pool": ["a", "a", "b", "b"]}
    near, plain = (rankstack.load(result, submit=name).rank(queries, items) for name in ("near", "towers"))
    pd.testing.assert_frame_equal(near, plain, atol=1e-4)


def test_vectors_of_several_models_and_pools_of_their_own_are_refused(run, stages):
    tuned = ["stages.towers.train={evals: 0}", "stages.towers.final=mean_adapters"]
    with pytest.raises(UserError, match="'towers' needs one model"):
        run(stages, *tuned, split={"folds": 3})
    with pytest.raises(UserError, match="need a catalogue"):
        run(stages, task="ai4code")
