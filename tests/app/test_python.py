"""The API as a notebook uses it."""

from pathlib import Path

import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter

import rankstack
from rankstack import UserError

WORDS = {"words": {"kind": "lexical"}}
OWLS = {"task": "retrieval", "stages": WORDS}


def test_dir_lists_the_api():
    assert {"run", "evaluate", "load", "UserError"} <= set(dir(rankstack))
    assert all(callable(getattr(rankstack, name)) for name in dir(rankstack))


@pytest.mark.parametrize("task", ["eedi", "retrieval"])
def test_a_dict_and_dataframes_give_what_their_files_do(run, planted, task):
    expected = run(WORDS, task=task)
    tables = {path.stem: pd.read_csv(path) for path in planted[task].glob("*.csv")}
    recipe = {"task": task, "vars": {"count": 3}, "split": {"folds": "${vars.count}", "holdout": True}, "stages": WORDS}
    for result in (
        rankstack.run(recipe, data=tables, output="a"),
        rankstack.run(recipe | {"data": tables, "output": Path("b")}),
        rankstack.run({"extends": "recipe.yaml"}, "output=c"),
    ):
        assert (result.metric, result.submission.read_text()) == (expected.metric, expected.submission.read_text())


def test_frames_keep_their_ids_and_strings_are_queries():
    items = pd.DataFrame({"text": ["owl", None, 1984]}, pd.Index(["007", 12.0, "2.0"], name="id"))
    result = rankstack.run(OWLS, data={"queries": pd.DataFrame({"id": [1], "text": ["owl"]}), "items": items})
    assert result.submission.read_text().startswith("1 Q0 007 1 ")
    ranker = rankstack.load(result)
    assert set(ranker.catalogue["id"]) == {"007", "12", "2.0"}
    assert ranker.rank("1984", top=1)["item_id"].tolist() == ["2.0"]
    for queries in (["owl", "1984"], pd.Series(["owl", "1984"]), iter(["owl", {"text": "1984"}])):
        assert ranker.rank(queries, top=1)["item_id"].tolist() == ["007", "2.0"]
    assert ranker.rank("elk", ["an owl", "an elk"])["text"].tolist() == ["an elk", "an owl"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"queries": "queries.csv"}, "with a DataFrame"),
        ({"../queries": pd.DataFrame()}, "must be the name of one of the task's tables"),
        ({"queries": pd.DataFrame({"id": [1], "text": "a"})}, "has no items table"),
        ({"queries": pd.DataFrame({"id": [1, 1], "text": "a"})}, "queries.parquet, row 2: id '1' appears twice"),
    ],
)
def test_bad_tables_name_their_cause(tables, message):
    with pytest.raises(UserError, match=message):
        rankstack.run(OWLS, data=tables)


def test_results_show_as_tables_in_which_text_stays_text(run):
    result = run(WORDS, "output=<b>")
    for each in (result, rankstack.compare(result)):
        shown, _ = DisplayFormatter().format(each)
        assert "<td>words</td>" in shown["text/html"]
        assert "<b>" not in shown["text/html"]
        assert shown["text/plain"] == str(each)
