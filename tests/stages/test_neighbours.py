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
    first, second, _ = data.items["id"]
    config = neighbours.NeighboursConfig(kind="neighbours", input="towers", nearest=0.5, hub=0.25, hub_examples=2)
    model = neighbours.Recollection(config, torch.from_numpy(examples), [first, "withdrawn", first, second])
    pairs = model(Shard(data, {"towers": replace(random_scores(data), **vectors)})).pairs

    cosines, near = queries @ items.T, queries @ examples.T
    nearest = np.maximum(cosines, np.column_stack([near[:, [0, 2]].max(1), near[:, 3], cosines[:, 2]]))
    expected = (cosines + 0.5 * nearest) / 1.5 - 0.25 * np.sort(items @ examples.T)[:, -2:].mean(1)
    np.testing.assert_allclose(pairs["score"], expected[pairs["query"], pairs["item"]], atol=1e-5)


def test_a_query_is_never_its_own_example_and_the_saved_run_predicts_alike(run, stages, planted):
    result = run(stages, "stages.near.nearest=1000", "stages.near.hub=0", "submit=near", split={"folds": 3})
    scores = pd.read_parquet(result.folder / "scores" / "near" / "validation")
    assert scores["score"].max() < 1 - 1e-4
    assert rankstack.predict(result.folder, data=planted["eedi"]).path.read_text() == result.submission.read_text()


def test_vectors_of_several_models_and_pools_of_their_own_are_refused(run, stages):
    tuned = ["stages.towers.train={evals: 0}", "stages.towers.final=mean_adapters"]
    with pytest.raises(UserError, match="'towers' needs one model"):
        run(stages, *tuned, split={"folds": 3})
    with pytest.raises(UserError, match="need a catalogue"):
        run(stages, task="ai4code")
