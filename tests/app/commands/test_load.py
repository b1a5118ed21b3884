import json

import pandas as pd
import pytest

import rankstack
from rankstack import UserError
from rankstack.heads.two_tower import TwoTower
from rankstack.stages.common.combination import Combination

QUERY = {"subject": "", "construct": "", "question": "riry", "correct": "sisy", "answer": "koko"}


def test_it_ranks_as_predict_does_and_loads_each_model_once(run, cascade, planted, monkeypatch):
    result = run(cascade, "submit=fusion", split={"folds": 2})
    ranker = rankstack.load(result)
    monkeypatch.setattr(TwoTower, "__init__", None)
    ranked = ranker.rank(pd.read_csv(planted["eedi"] / "test.csv"), top=25)
    expected = pd.read_csv(result.submission, index_col=0)["MisconceptionId"]
    assert ranked.groupby("query_id", sort=False)["item_id"].agg(" ".join).to_dict() == expected.to_dict()
    assert list(ranked) == ["query_id", "rank", "item_id", "score", "probability", "misconception"]
    assert list(ranker.rank([QUERY] * 12, top=1)["query_id"]) == list(map(str, range(12)))
    cluttered = pd.DataFrame([QUERY]).assign(year=pd.array([None], "Int64"), tag=pd.Categorical([None]))
    pd.testing.assert_frame_equal(ranker.rank(cluttered), ranker.rank(QUERY))


def test_added_items_are_ranked_and_are_all_that_is_encoded(run, tiny, monkeypatch):
    stages = {"recall": {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "item": "{text}", "train": None}}
    with rankstack.load(run(stages, task="retrieval").folder) as ranker:
        before, encoded, real = ranker.rank({"text": "mumu pupu"}, top=None), [], TwoTower.embed
        monkeypatch.setattr(TwoTower, "embed", lambda *args: encoded.append(len(args[1].table(args[2]))) or real(*args))
        ranker.add([{"id": "new", "text": "mumu pupu"}, {"id": "d0", "text": "changed"}])
        after = ranker.rank({"text": "mumu pupu"}, top=None).set_index("item_id")
        assert encoded == [1, 2]
        assert (after.index[0], after["score"].iloc[0]) == ("new", pytest.approx(1))
        assert after.at["d0", "text"] == "changed"
        kept = before[before["item_id"] != "d0"]
        assert list(after["score"][kept["item_id"]]) == pytest.approx(list(kept["score"]), abs=1e-6)
        assert list(ranker.rank({"text": "baba"}, items={"text": ["gege", "baba"]})["item_id"]) == ["1", "0"]
    with pytest.raises(UserError, match="closed"):
        ranker.rank({"text": "baba"})


def test_a_notebooks_cells_get_the_places_that_predict_gives_them(run, cascade, planted):
    result = run(cascade, "submit=fusion", task="ai4code")
    name, order = pd.read_csv(result.submission, dtype=str).iloc[0]
    cells = pd.DataFrame(json.loads((planted["ai4code"] / "test" / f"{name}.json").read_text())).reset_index(names="id")
    markdown, code = (
        cells[cells["cell_type"] == kind].rename(columns={"source": kind}) for kind in ("markdown", "code")
    )
    placed = rankstack.load(result.folder).rank(markdown, code, top=1)
    positions = pd.concat(
        [placed.set_index("query_id")["position"], pd.Series(range(1, len(code) + 1), code["id"]) / (len(code) + 1)]
    )
    assert " ".join(positions.sort_values().index) == order
    assert set(placed["code"]) <= {*code["code"], "end of notebook"}


def test_mistakes_say_what_to_do(run):
    stages = {"words": {"kind": "lexical"}, "prior": {"kind": "blend", "inputs": ["words"], "unseen": {"share": 0.5}}}
    folder = run(stages).folder
    with pytest.raises(UserError, match="holds over a whole test set"):
        rankstack.load(folder)
    ranker = rankstack.load(folder, "stages.prior.unseen={share: null, scale: 2}")
    for rows, message in [
        ([], "at least one query"),
        ("text", "at least one query"),
        ({"question": "x"}, "needs answer"),
    ]:
        with pytest.raises(UserError, match=message):
            ranker.rank(rows)
    for items, message in [({"misconception": "x"}, "needs an id"), ({"id": 99, "name": "x"}, "needs misconception")]:
        with pytest.raises(UserError, match=message):
            ranker.add(items)


def test_a_stage_with_several_readers_is_combined_once_a_call(run, monkeypatch):
    stages = {
        "words": {"kind": "lexical"},
        "stems": {"kind": "lexical", "method": "bm25"},
        "mixed": {"kind": "blend", "inputs": ["words", "stems"], "weights": "auto"},
        "again": {"kind": "blend", "inputs": ["mixed", "stems"], "weights": "auto"},
    }
    ranker, calls, real = rankstack.load(run(stages, "submit=again")), [], Combination.__call__
    monkeypatch.setattr(Combination, "__call__", lambda *args: calls.append(list(args[0].weights)) or real(*args))
    first, second = ranker.rank(QUERY), ranker.rank(QUERY | {"answer": ranker.catalogue["misconception"].iloc[3]})
    assert calls == 2 * [["words", "stems"], ["mixed", "stems"]]
    assert not first.equals(second)
