import pandas as pd
import pytest

import rankstack
from tests.support.planted import CUES, NAMES, write_ai4code

ROWS = pd.DataFrame(
    {"Wrong": [f"B.{cue}" for cue in CUES[:30]], "Right": "A.riry", "label": range(30), "from": range(30)}
)
MAPPING = {
    "columns": {"answer": "Wrong", "correct": "Right"},
    "item": "label",
    "strip": {"answer": "^[A-D]\\.", "correct": "^A\\."},
}


def phase(tiny, *data, **settings):
    train = {"data": list(data), "epochs": 1, "evals": 0}
    return {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": train} | settings


@pytest.mark.parametrize("name", ["more.csv", "more.parquet", "more.jsonl"])
def test_a_set_trains_once_for_all_folds_and_a_later_phase_starts_from_it(run, tiny, trained_on, name):
    rows = pd.concat([ROWS, pd.DataFrame({"Wrong": ["B.riry", "x"], "Right": "A.riry", "label": [0, None]})])
    {
        "csv": rows.to_csv,
        "parquet": rows.to_parquet,
        "jsonl": lambda path: rows.to_json(path, orient="records", lines=True),
    }[name[5:]](name)
    stages = {
        "first": phase(tiny, "more", query="{answer:1}"),
        "second": phase(tiny, "train", init_from="first", query="{answer:1}"),
    }
    sets = {"more": {"path": name, "distinct": ["answer", "correct"]} | MAPPING}
    overrides = ["stages.first.train={epochs: 40, rate: 3e-3}", "stages.second.train.negatives.stage=first"]
    result = run(stages, *overrides, sets=sets, split={"folds": 3})
    assert [len(data.queries) for data in trained_on] == [30, 96, 96, 96]
    assert set(trained_on[0].queries["question"]) == {""}
    assert result.metrics["stages"]["second"]["metric"] > 0.9


def test_rewrites_leave_the_folds_of_their_sources(run, tiny, trained_on):
    ROWS.to_csv("more.csv")
    result = run(
        {"recall": phase(tiny, "more")},
        sets={"more": {"path": "more.csv", "source": "from"} | MAPPING},
        split={"folds": 3},
    )
    folds = pd.read_csv(result.folder / "folds.csv")
    fold_of = dict(zip(folds["query_id"].str[:-2], folds["fold"], strict=True))
    for fold, data in enumerate(trained_on):
        assert set(data.queries["sources"]) == {str(source) for source in range(30) if fold_of[str(source)] != fold}


def test_a_sets_own_items_train_and_are_never_submitted(run, tiny, trained_on):
    ROWS.assign(why=["own a", "own b"] * 15).to_csv("more.csv")
    sets = {"more": {"path": "more.csv", "columns": {"answer": "Wrong"}, "item_columns": {"misconception": "why"}}}
    rerank = phase(tiny, "train", "more", kind="pairwise", input="recall", train_depth=3)
    result = run({"recall": phase(tiny, "train", "more"), "rerank": rerank}, sets=sets)
    assert all(
        {"own a", "own b"} <= set(data.column("item", "misconception", data.labels["item"])) for data in trained_on
    )
    assert len(trained_on[0].items) == 32
    assert "more" not in result.submission.read_text()


def test_a_folder_in_the_tasks_layout_is_a_set(run, tiny, trained_on, tmp_path):
    write_ai4code(tmp_path / "more", notebooks=5, seed=1)
    run({"recall": phase(tiny, "train", "more")}, task="ai4code", sets={"more": {"path": "more"}})
    assert trained_on[0].queries["pool"].nunique() == 20 + 5


def test_item_text_travels_with_the_run(run, planted, tmp_path):
    (tmp_path / "files").mkdir()
    pd.DataFrame({"id": range(29), "name": NAMES[:29], "text": CUES[:29]}).to_csv("files/notes.csv")
    item_text = {"note": {"path": "notes.csv", "id": "id", "column": "text"}}
    result = run({"words": {"kind": "lexical", "item": "{note}"}}, "extra=files", item_text=item_text)
    assert result.metric > 0.9
    (tmp_path / "files" / "notes.csv").unlink()
    assert rankstack.predict(result.folder, data=planted["eedi"]).path.read_text() == result.submission.read_text()


def test_a_label_outside_the_catalogue_is_refused(run, tiny):
    ROWS.assign(label=99).to_csv("more.csv")
    with pytest.raises(rankstack.UserError, match="row 2: label '99' is not in the catalogue"):
        run({"recall": phase(tiny, "more")}, sets={"more": {"path": "more.csv"} | MAPPING})
