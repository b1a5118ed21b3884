import pandas as pd
import pytest

from rankstack import UserError
from rankstack.pipeline.datasets import TrainingData
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe

WORDS = {"words": {"kind": "lexical"}}
BY_QUESTION = pd.DataFrame({"id": range(48), "fold": [number // 16 for number in range(48)]})


@pytest.mark.parametrize("task", ["eedi", "ai4code", "retrieval"])
def test_a_runs_own_fold_file_is_followed(run, task):
    folds = pd.read_csv(run(WORDS, "output=first", task=task).folder / "folds.csv")
    folds.assign(fold=(folds["fold"] + 1) % 3).to_csv("mine.csv", index=False)
    second = run(WORDS, "split.file=mine.csv", task=task)
    validated = pd.read_parquet(second.folder / "scores/words/validation")["query_id"]
    assert set(validated) == set(folds["query_id"][folds["fold"] == 2])


def test_siblings_take_one_row_and_derived_rows_follow_their_source(recipe, capsys):
    BY_QUESTION.to_csv("mine.csv", index=False)
    pd.DataFrame({"text": ["a", "b"], "label": 0, "from": [0, 36]}).to_csv("more.csv", index=False)  # of one subject
    more = {"path": "more.csv", "columns": {"question": "text"}, "item": "label", "source": "from"}
    stages = WORDS | {"grid": {"kind": "grid", "input": "words", "train": {"data": ["train", "more"]}}}
    data = TrainingData(Graph(Recipe.load(recipe(stages, sets={"more": more}), ["split.file=mine.csv"])))
    assert set(data.folds[1].data.queries["siblings_id"]) == set(map(str, range(16, 32)))
    assert data.sets["more"].data.queries.set_index("question")["source_folds"].to_dict() == {"a": "0", "b": "2"}
    assert "divides 12 groups" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        (BY_QUESTION[1:], "no fold to 3 labelled queries"),
        (BY_QUESTION.assign(fold=BY_QUESTION["fold"] + 1), "row 34: fold '3' is not one of the 3 folds"),
        (BY_QUESTION.assign(fold=BY_QUESTION["fold"] % 2), "leaves fold 2 of 3 empty"),
        (BY_QUESTION.replace({"id": {5: 99}}), "row 7: query_id '99' is no training query"),
        (pd.concat([BY_QUESTION, BY_QUESTION[:1]]), "appears twice"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(run, folds, message):
    folds.to_csv("mine.csv", index=False)
    with pytest.raises(UserError, match=message):
        run(WORDS, "split.file=mine.csv")


def test_a_notebook_is_never_divided(run):
    folds = pd.read_csv(run(WORDS, task="ai4code").folder / "folds.csv")
    folds.assign(fold=folds.index % 3).to_csv("mine.csv", index=False)
    with pytest.raises(UserError, match="which are siblings"):
        run(WORDS, "split.file=mine.csv", task="ai4code")
