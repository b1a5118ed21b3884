import re
from pathlib import Path

import pandas as pd
import pytest

import rankstack
from rankstack.stages.neighbours import NearestNeighbours
from tests.support.building import task
from tests.support.planted import CUES, NAMES, write_ai4code, write_eedi
from tests.support.server import completion, serving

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


@pytest.mark.parametrize(("task", "write"), [("eedi", write_eedi), ("ai4code", write_ai4code)])
def test_copies_leave_the_folds_that_validate_them(run, tiny, planted, trained_on, tmp_path, capsys, task, write):
    settings = {"task": task, "sets": {"more": {"path": str(write(tmp_path / "more"))}}, "split": {"folds": 3}}
    result = run({"recall": phase(tiny, "more")}, **settings)
    folds = pd.read_csv(result.folder / "folds.csv")
    assert f"more: {len(folds)} of {len(folds)} rows repeat training queries" in capsys.readouterr().err
    assert [set(data.queries["id"]) for data in trained_on] == [
        set(folds["query_id"][folds["fold"] != fold]) for fold in range(3)
    ]
    assert rankstack.predict(result.folder, data=planted[task]).path.read_text() == result.submission.read_text()


@pytest.mark.parametrize(("task", "write"), [("eedi", write_eedi), ("ai4code", write_ai4code)])
@pytest.mark.parametrize(("seed", "folds"), [(0, "0, 1, 2"), (1, "")])
def test_only_a_set_with_copies_makes_a_stage_train_per_fold(recipe, tiny, tmp_path, task, write, seed, folds):
    sets = {"more": {"path": str(write(tmp_path / "more", seed=seed))}}
    path = recipe({"recall": phase(tiny, "more")}, task=task, sets=sets, split={"folds": 3})
    assert rankstack.plan(path).stages[0]["folds"] == folds


@pytest.mark.parametrize("name", ["test", "training"])
def test_a_sets_name_changes_nothing(run, tiny, name):
    ROWS.to_csv("more.csv")

    def outcome(name):
        stages = {"real": phase(tiny, "train", final="refit"), "student": phase(tiny, name)}
        overrides = ["stages.student.train.negatives.stage=real", f"cache=cache-{name}"]
        result = run(stages, *overrides, sets={name: {"path": "more.csv"} | MAPPING})
        real = result.metrics["stages"]["real"]
        models = list(Path(f"cache-{name}").glob("entries/*/history.json"))
        return result.metric, real["test_seconds"], len(models)

    assert outcome(name) == outcome("more")


def test_a_sets_rows_are_not_their_own_neighbours(run, tiny, monkeypatch):
    ROWS.to_csv("more.csv")
    best, real = {}, NearestNeighbours.__call__

    def call(self, shard):
        best[shard.data.queries["id"].iloc[0][:4]] = (scores := real(self, shard)).pairs["score"].max()
        return scores

    monkeypatch.setattr(NearestNeighbours, "__call__", call)
    stages = {
        "towers": phase(tiny, train=None, keep_vectors=True),
        "near": {"kind": "neighbours", "input": "towers", "data": ["more"], "nearest": 1e6, "hub": 0},
        "student": phase(tiny, "more"),
    }
    run(stages, "stages.student.train.teacher.stage=near", sets={"more": {"path": "more.csv"} | MAPPING})
    assert best["more"] < 1 - 1e-4


def test_a_generated_row_that_repeats_a_validation_query_does_not_train(run, tiny, planted, trained_on):
    queries = task("eedi").read_train(planted["eedi"]).queries
    fields = ["subject", "construct", "question", "correct", "answer"]
    replies = ["".join(f"<{field}>{row[field]}</{field}>" for field in fields) for _, row in queries.iterrows()]

    def script(prompt, _):
        if (item := NAMES.index(re.findall(r"answer is: (\w+)", prompt)[-1])) < 20:
            return completion(replies[7 * item])
        return completion(replies[0].replace("</", f" new {item}</"))

    with serving(script) as server:
        made = {"kind": "synthesize", "api": {"model": "m", "base_url": server.url}, "per_item": [1]}
        made["fields"] = dict.fromkeys(fields, "some words")
        result = run({"test": made, "recall": phase(tiny, "test")})
    assert result.metrics["stages"]["test"]["reports"][0]["kept"] > 10
    assert sorted(trained_on[0].queries["question"].str[-6:]) == [f"new {item}" for item in range(20, 30)]
