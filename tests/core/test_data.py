import numpy as np
import pandas as pd
import pytest

from rankstack import UserError
from rankstack.core import data as data_module
from rankstack.core.data import RankingSet
from rankstack.core.scores import Scores
from tests.support.building import catalogue_set, scores_from, task


def test_the_order_of_the_input_leaves_no_trace():
    queries = pd.DataFrame({"id": list("abcdef"), "text": list("uvwxyz"), "siblings": [1, 1, 2, 2, 3, 3]})
    items = pd.DataFrame({"id": list("012345"), "name": list("klmnop")})
    shuffled = RankingSet.build(queries.sample(frac=1, random_state=1), items.sample(frac=1, random_state=2))
    assert shuffled.digest == RankingSet.build(queries, items).digest
    assert shuffled.items["id"].tolist() != list("012345")


@pytest.mark.parametrize("name", ["eedi", "ai4code"])
def test_shards_cover_the_set_and_keep_siblings_together(name, planted, monkeypatch):
    monkeypatch.setattr(data_module, "QUERIES_A_SHARD", 10)
    monkeypatch.setattr(data_module, "PAIRS_A_SHARD", 100)
    data = task(name).read_train(planted[name])
    shards = data.shards()
    assert len(shards) > 5
    assert sum(shard.queries["siblings"].nunique() for shard in shards) == data.queries["siblings"].nunique()
    joined = RankingSet.concat(shards)
    assert joined.digest == data.digest
    pd.testing.assert_frame_equal(joined.labels, data.labels)


def test_a_shifted_set_shares_catalogue_keys_and_keeps_its_own_items_apart():
    base, other = (
        catalogue_set(["q"], ["a", "b"], [(0, 1)]),
        catalogue_set(["r", "s"], ["a", "b", "own"], [(0, 1), (1, 2)]),
    )
    joined = RankingSet.concat([base, other.shifted(1000, base)])
    texts, names = (
        joined.column("query", "text", joined.labels["query"]),
        joined.column("item", "name", joined.labels["item"]),
    )
    assert dict(zip(texts, names, strict=True)) == {"q": "b", "r": "b", "s": "own"}
    assert len(joined.items) == 3


def test_bad_tables_are_refused():
    with pytest.raises(UserError, match="query id 'a' appears twice"):
        RankingSet.build(pd.DataFrame({"id": ["a", "a"]}), pd.DataFrame({"id": ["x"]}))
    with pytest.raises(UserError, match="names the item 'i5'"):
        catalogue_set(["q"], ["a"], [(0, 5)])


def test_scores_are_compact_parquet_that_pandas_opens(tmp_path):
    scores = scores_from({0: {5: 0.2, 6: 0.7}, 1: {5: 1.0}})
    scores.write(tmp_path, 0)
    pairs = pd.read_parquet(tmp_path / "pairs")
    assert pairs.dtypes.astype(str).tolist() == ["int32", "int32", "float32", "float32", "bool"]
    assert pairs["item"].tolist() == [6, 5, 5]
    assert Scores.read(tmp_path, 0).top(1).outputs["rest"].tolist() == pytest.approx([0.3, 0])


def test_nan_is_an_error_and_never_a_score():
    with pytest.raises(UserError, match="fp16 overflow"):
        Scores.ranked([0], [0], [np.nan], [1.0])
