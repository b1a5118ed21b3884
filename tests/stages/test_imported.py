from pathlib import Path

import pandas as pd
import pytest

from rankstack import UserError
from tests.support.planted import write_eedi


@pytest.fixture
def teammate(run):
    return run({"words": {"kind": "lexical"}}, "output=teammate")


def importing(train, test, **settings):
    return {"theirs": {"kind": "import", "train_scores": str(train), "test_scores": str(test)} | settings}


def test_another_runs_scores_import_as_they_are(run, teammate):
    scores = teammate.folder / "scores" / "words"
    ours = run(importing(scores / "validation", scores / "test"))
    assert ours.metric == teammate.metric
    assert ours.submission.read_text() == teammate.submission.read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.assign(fold=1), "row 2: fold '1' is not this query's fold"),
        (lambda rows: rows.drop(columns="fold"), "needs a fold column"),
        (lambda rows: rows.replace({"item_id": {"3": "x"}}), "item_id 'x' is not an item"),
        (lambda rows: rows.iloc[30:], "no scores for 1 queries"),
        (lambda rows: pd.concat([rows, rows[:1]]), "scored twice"),
        (lambda rows: rows.assign(score="0,5"), "is not a number"),
        (lambda rows: rows.assign(rescored="no"), "row 2: rescored 'no' is neither true nor false"),
    ],
)
def test_scores_that_do_not_match_are_refused(run, teammate, change, message):
    scores = teammate.folder / "scores" / "words"
    change(pd.read_parquet(scores / "validation")).to_csv("theirs.csv", index=False)
    with pytest.raises(UserError, match=message):
        run(importing("theirs.csv", scores / "test"))


def test_a_rerankers_order_and_positions_survive(run):
    fusion = {"kind": "gbdt", "train_depth": 2, "lightgbm": {"rounds": 20, "min_leaf_rows": 2}}
    stages = {"words": {"kind": "lexical"}, "ranked": fusion | {"inputs": ["words"]}}
    stages["placed"] = fusion | {"inputs": ["ranked"], "target": "position"}
    theirs = run(stages, "submit=placed", "output=theirs", task="ai4code").folder / "scores" / "placed"
    ours = run(importing(theirs / "validation", theirs / "test"), task="ai4code").folder / "scores" / "theirs"
    pd.testing.assert_frame_equal(pd.read_parquet(ours / "test"), pd.read_parquet(theirs / "test"))


def test_external_rows_have_no_imported_scores(run, teammate):
    scores = teammate.folder / "scores" / "words"
    stages = importing(scores / "validation", scores / "test")
    stages["grid"] = {"kind": "grid", "input": "theirs", "train": {"data": ["more"]}}
    with pytest.raises(UserError, match="cover no external or generated rows"):
        run(stages, sets={"more": {"path": str(write_eedi(Path("more"), seed=5))}})
