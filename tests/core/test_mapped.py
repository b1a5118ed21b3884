from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from rankstack.core.mapped import read_mapped, write_mapped
from rankstack.core.shard import Shard
from rankstack.testing import random_scores
from tests.support.building import task


def with_scores(data, seed, passes_more_on):
    rng, scores = np.random.default_rng(seed), random_scores(data)
    vectors = [pd.DataFrame(rng.random((len(each), 3), np.float32), each.index) for each in (data.queries, data.items)]
    pairs = scores.pairs.assign(relevance=np.float32(1)) if passes_more_on else scores.pairs
    recall = replace(scores, query_vectors=vectors[0], item_vectors=vectors[1])
    return Shard(data, {"recall": recall, "a/b": replace(scores, pairs=pairs)}, is_training=True)


@pytest.mark.parametrize("name", ["eedi", "ai4code"])
def test_mapped_shards_equal_their_concatenation_with_vectors_in_half_precision(planted, tmp_path, name):
    data = task(name).read_train(planted[name])
    folds = data.queries["siblings"] % 3  # so that their keys interleave
    shards = [with_scores(data.select(folds == fold), fold, fold == 1) for fold in range(3)]
    write_mapped(lambda: iter(shards), tmp_path / "rows")
    found, expected = read_mapped(tmp_path / "rows"), Shard.concat(shards)

    assert (found.is_training, found.data.ordered, found.data.shared) == (True, data.ordered, data.shared)
    for table in ("queries", "items", "labels"):
        pd.testing.assert_frame_equal(getattr(found.data, table), getattr(expected.data, table))
    assert list(found.inputs) == list(expected.inputs)
    for stage, scores in expected.inputs.items():
        assert found.inputs[stage].tables().keys() == scores.tables().keys()
        for key, table in scores.tables().items():
            table = table.astype(np.float16) if "vectors" in key else table
            pd.testing.assert_frame_equal(found.inputs[stage].tables()[key], table, check_names=False)


def test_scores_and_vectors_stay_in_their_files(planted, tmp_path):
    shard = with_scores(task("eedi").read_train(planted["eedi"]), 0, False)
    write_mapped(lambda: iter([shard]), tmp_path / "rows")
    scores = read_mapped(tmp_path / "rows").inputs["recall"]
    for file in (tmp_path / "rows" / "0").glob("*.npy"):
        np.load(file, "r+")[:] = 0
    assert not scores.pairs.to_numpy().any()
    assert not scores.item_vectors.to_numpy().any()
