"""Nothing in a data folder is misread or passed over in silence."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import rankstack
from rankstack import UserError
from tests.support.building import task

WORDS = {"words": {"kind": "lexical", "method": "bm25"}}


def write(name, **columns):
    path, frame = Path("data", name), pd.DataFrame(columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".jsonl" in name:
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False)


@pytest.fixture
def folder(tmp_path):
    write("queries.csv", id=["a", "b", "c"], text=["owl", "elk", "eel"])
    write("items.csv", id=["x", "y"], text=["owl", "elk"])
    write("labels.csv", query_id=["a", "b"], item_id=["x", "y"])
    return tmp_path / "data"


def relevant(folder):
    data = task("retrieval").read_train(folder)
    return sorted(zip(*(data.column(side, "id", data.labels[side]) for side in ("query", "item")), strict=True))


@pytest.mark.parametrize(
    "columns",
    [
        {"Is Relevant": [True, False]},
        {"label": ["Yes", "no"]},
        {"relevance": [1, 0], "label": ["true", "false"]},
        {"relevance": [2, 0], "clicks": [0, 5]},
    ],
)
def test_judged_negatives_are_not_relevant(folder, columns):
    write("labels.csv", query_id=["a", "a"], item_id=["x", "y"], **columns)
    assert relevant(folder) == [("a", "x")]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"stars": [5, 1]}, "'stars' may hold grades"),
        ({"verdict": ["good", "bad"]}, "'verdict' may hold grades"),
        ({"clicked": [0, 0]}, "'clicked' may hold grades"),
        ({"answers_question": ["yes", "no"]}, "'answers_question' may hold grades"),
        ({"label_text": ["exact", "off topic"]}, "'label_text' may hold grades"),
        ({"": [1, 0], "x": [1, 0]}, "may hold grades"),
        ({"score": [9.1, 7.3], "correct": [1, 0]}, "'correct' may hold grades"),
        ({"grade": [1, 1], "label": [1, 0]}, "row 3: label '0' disagrees with grade"),
    ],
)
def test_a_column_that_may_hold_grades_is_refused(folder, columns, message):
    write("labels.csv", query_id=["a", "a"], item_id=["x", "y"], **columns)
    with pytest.raises(UserError, match=message):
        relevant(folder)


def test_remarks_beside_the_pairs_are_no_grades(folder):
    remarks = {"Unnamed: 0": [0, 1], "judged_by": ["Ann", "Bo"], "date": ["May", "June"], "language": "en"}
    write("labels.csv", query_id=["a", "b"], item_id=["x", "y"], **remarks)
    assert relevant(folder) == [("a", "x"), ("b", "y")]


@pytest.mark.parametrize(
    ("items", "ids", "labels", "named", "meant"),
    [
        ("items.jsonl", ["3.0", "3"], "labels.csv", ["3.0", "3"], ["3.0", "3"]),
        ("items.jsonl", ["3", "4"], "labels.csv", [3.0, 4.0], ["3", "4"]),
        ("items.jsonl", [3, 4], "labels.jsonl", [3.0, 4.0], ["3", "4"]),
        ("items.csv", ["3.0", "3.00"], "labels.csv", ["3.00", "3.0"], ["3.00", "3.0"]),
        ("items.csv", [3.0, 4.0], "labels.jsonl", ["3.0", "4"], ["3", "4"]),
    ],
)
def test_labels_find_their_items_across_formats(folder, items, ids, labels, named, meant):
    for name in ("items.csv", "labels.csv"):
        (folder / name).unlink()
    write(items, id=ids, text="owl")
    write(labels, query_id=["a", "b"], item_id=named)
    assert relevant(folder) == list(zip("ab", meant, strict=True))


def test_ids_from_python_stay_as_given():
    ids = ["e\u0301", "\u00e9", "2.0"]
    cells = task("ai4code").from_tables(pd.DataFrame({"id": ids, "markdown": "a"}), pd.DataFrame({"code": ["b"]}))
    assert set(cells.queries["id"]) == set(ids)
    data = task("retrieval").from_tables(pd.DataFrame({"id": ids, "text": "a"}), pd.DataFrame({"id": [12.0]}))
    assert (set(data.queries["id"]), data.items["id"].item()) == (set(ids), "12")


def test_imported_scores_name_ids_as_the_data_does(run, folder):
    (folder / "items.csv").unlink()
    write("items.jsonl", id=["3", "3.0"], text="owl")
    write("labels.csv", query_id=["a", "b"], item_id="3.0")
    write("s.csv", query_id=list("aabbcc"), item_id=["3", "3.0"] * 3, score=[0, 1] * 3)
    stage = {"kind": "import", "train_scores": "data/s.csv", "test_scores": "data/s.csv", "label_free": True}
    result = run({"theirs": stage}, task="retrieval", data="data", split={"folds": 2})
    assert result.submission.read_text().startswith("c Q0 3.0 1 ")


@pytest.mark.parametrize("name", ["Test.csv", "test.csv.xz", "TEST.jsonl.gz", "test.csv.zip"])
def test_a_test_table_is_found(folder, name):
    write(name, id=["new"], text=["owl"])
    assert task("retrieval").read_test(folder).queries["id"].tolist() == ["new"]


def test_a_compressed_split_is_found(folder):
    write("qrels/test.tsv.gz", **{"query-id": ["b"]})
    assert task("retrieval").read_test(folder).queries["id"].tolist() == ["b"]


@pytest.mark.parametrize(
    "name",
    ["test.xlsx", "test.json", "test.txt", "test_queries.csv", "queriesTest.csv", "test/a.csv", "qrels/test.txt"],
)
def test_what_looks_like_a_test_table_is_refused(folder, name):
    write(name, id=["new"], text=["owl"])
    with pytest.raises(UserError, match="looks like the test"):
        task("retrieval").has_test(folder)


def test_other_files_are_left_alone_but_not_unread_labels(folder):
    for name in ("latest.csv", "testimony.txt", "test.yaml", "test_scores.csv", "~$test.xlsx"):
        (folder / name).touch()
    assert task("retrieval").read_test(folder).queries["id"].tolist() == ["c"]
    (folder / "labels.csv").rename(folder / "labels.xlsx")
    with pytest.raises(UserError, match=r"labels\.xlsx looks like the labels"):
        task("retrieval").read_test(folder)


def test_a_competitions_tables_may_be_compressed(planted, tmp_path):
    folder = shutil.copytree(planted["eedi"], tmp_path / "eedi")
    pd.read_csv(folder / "test.csv", dtype=str, keep_default_na=False).to_csv(folder / "test.csv.zip", index=False)
    (folder / "test.csv").unlink()
    assert task("eedi").read_test(folder).digest == task("eedi").read_test(planted["eedi"]).digest


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["test/a.json", "test/b.json.gz"], "looks like a test notebook"),
        (["train/a.ipynb", "Test/b.ipynb"], "looks like the test notebooks"),
        (["a.ipynb", "b.ipynb.gz"], "is a compressed notebook"),
    ],
)
def test_no_notebook_is_passed_over(tmp_path, names, message):
    for name in names:
        write(name)
    with pytest.raises(UserError, match=message):
        task("ai4code").read_test(tmp_path / "data")


def test_task_depth_is_filled_or_the_short_stage_is_named(run, folder, capsys):
    write("items.csv", id=["x", "y", *range(200)], text="owl")
    settings = {"task": "retrieval", "data": "data", "split": {"folds": 2}}
    saved = run(WORDS, **settings)
    assert len(rankstack.predict(saved, "task.depth=150", data="data", output="deep").submission) == 150
    assert len(run(WORDS, "task.depth=150", **settings).submission.read_text().splitlines()) == 150
    assert "lists only" not in capsys.readouterr().err
    rankstack.predict(saved, "task.depth=180", data="data", output="short")
    assert "set stages.words.depth=180" in capsys.readouterr().err
