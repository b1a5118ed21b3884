"""Nothing that gives a row its validation score has trained on its label, or seen the order it came in."""

import json
import random

import numpy as np
import pandas as pd
import pytest

from tests.support.planted import WRITERS, write_eedi


def scores(result, stage, part="validation"):
    table = pd.read_parquet(result.folder / "scores" / stage / part)
    return table.set_index(["query_id", "item_id"]).sort_index()


def assert_blind_to_fold_0(run, stages, data):
    settings = {"data": str(data), "split": {"folds": 3}}
    before = run(stages, "output=before", **settings)
    questions = pd.read_csv(before.folder / "folds.csv").query("fold == 0")["query_id"].str[:-2].astype(int)
    table = pd.read_csv(data / "train.csv")
    labels, rows = table.filter(regex="^Misconception").columns, table["QuestionId"].isin(questions)
    table.loc[rows, labels] = (table.loc[rows, labels] + 1) % 30
    table.to_csv(data / "train.csv", index=False)
    after = run(stages, "output=after", "cache=empty", **settings)
    for stage in stages:
        old, new = scores(before, stage), scores(after, stage)
        pd.testing.assert_frame_equal(old.query("fold == 0"), new.query("fold == 0"), check_exact=True)
        assert not np.allclose(old.query("fold == 1")["probability"], new.query("fold == 1")["probability"])


def test_a_folds_labels_change_none_of_its_first_stage_scores(run, cascade, tmp_path):
    assert_blind_to_fold_0(run, {name: cascade[name] for name in ("lexical", "recall")}, write_eedi(tmp_path / "data"))


@pytest.mark.slow
@pytest.mark.parametrize("holdout", [True, False])
@pytest.mark.parametrize("task", ["eedi", "ai4code"])
def test_random_labels_score_at_chance_through_the_whole_cascade(run, cascade, tmp_path, task, holdout):
    data = WRITERS[task](tmp_path / "data", 150, random_labels=True)
    eager = [
        "stages.recall.train.epochs=12",
        "stages.rerank.train.rate=3e-3",
        "stages.fusion.lightgbm={rounds: 150, rate: 0.3}",
    ]
    result = run(
        cascade,
        *eager,
        "stages.fusion.train_depth=30",
        task=task,
        data=str(data),
        split={"folds": 3, "holdout": holdout},
    )
    if task == "eedi":
        chance = sum(1 / rank for rank in range(1, 26)) / 30
        assert all(abs(stage["metric"] - chance) < 0.05 for stage in result.metrics["stages"].values())
    else:  # tau rewards a guess of the middle, so the test is whether the right gap comes first
        assert all(stage["recall_at"]["1"] < 1 / 7.5 + 0.08 for stage in result.metrics["stages"].values())


@pytest.mark.parametrize("task", ["eedi", "ai4code"])
def test_shuffling_queries_and_unordered_items_changes_no_score(run, cascade, tmp_path, task):
    data = WRITERS[task](tmp_path / "data")
    before = run(cascade, "output=before", task=task, data=str(data))
    for path in data.glob("*.csv"):
        pd.read_csv(path, dtype=str).sample(frac=1, random_state=0).to_csv(path, index=False)
    for path in data.glob("*/*.json"):
        notebook = json.loads(path.read_text())
        cells = sorted(
            notebook["source"], key=lambda cell: (notebook["cell_type"][cell] != "code") * random.Random(cell).random()
        )
        path.write_text(json.dumps({key: {cell: values[cell] for cell in cells} for key, values in notebook.items()}))
    after = run(cascade, "output=after", "cache=empty", task=task, data=str(data))
    for stage in cascade:
        for part in ("validation", "test"):
            pd.testing.assert_frame_equal(scores(before, stage, part), scores(after, stage, part), atol=1e-5, rtol=0)


def test_siblings_share_a_fold_and_the_solution_is_never_read(run, tmp_path):
    data = write_eedi(tmp_path / "data")
    (data / "solution.csv").mkdir()
    folds = pd.read_csv(
        run({"words": {"kind": "lexical"}}, "task.group_by=question", data=str(data)).folder / "folds.csv"
    )
    assert (folds.groupby(folds["query_id"].str[:-2])["fold"].nunique() == 1).all()


def test_a_folds_labels_do_not_reach_its_student_through_a_teacher(run, cascade, tmp_path):
    data = write_eedi(tmp_path / "data")
    student = cascade["recall"] | {
        "train": {"evals": 0, "rate": 3e-3, "negatives": {"count": 5}, "teacher": {"stage": "recall"}}
    }
    assert_blind_to_fold_0(run, {"recall": cascade["recall"], "student": student}, data)
