"""Nothing that gives a row its validation score has trained on its label, or seen the order it came in."""

import json
import random

import numpy as np
import pandas as pd
import pytest

import rankstack
from rankstack.heads.examples import Examples
from rankstack.pipeline.folds import Folds
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe
from rankstack.stages.common.head_models import Rerank
from tests.support.planted import CUES, WRITERS, write_eedi


def scores(result, stage, part="validation"):
    table = pd.read_parquet(result.folder / "scores" / stage / part)
    return table.set_index(["query_id", "item_id"]).sort_index()


def assert_blind_to_fold(run, stages, data, fold=0, checked=None, **settings):
    """Change the fold's labels: its own scores must stay as they were, bit for bit, and the others' must move."""
    settings = {"data": str(data), "split": {"folds": 3}} | settings
    before = run(stages, "output=before", **settings)
    questions = pd.read_csv(before.folder / "folds.csv").query(f"fold == {fold}")["query_id"].str[:-2].astype(int)
    table = pd.read_csv(data / "train.csv")
    labels, rows = table.filter(regex="^Misconception").columns, table["QuestionId"].isin(questions)
    table.loc[rows, labels] = (table.loc[rows, labels] + 1) % 30
    table.to_csv(data / "train.csv", index=False)
    after = run(stages, "output=after", "cache=empty", **settings)
    for stage in checked or stages:
        old, new = scores(before, stage), scores(after, stage)
        pd.testing.assert_frame_equal(old[old["fold"] == fold], new[new["fold"] == fold], check_exact=True)
        assert not np.allclose(old[old["fold"] != fold]["probability"], new[new["fold"] != fold]["probability"]), stage


def tower(tiny, *data, **train):
    train = {"data": list(data), "epochs": 1, "batch_size": 12, "rate": 3e-3, "evals": 0} | train
    return {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": train}


def frozen(tiny):
    return tower(tiny) | {"train": None, "keep_vectors": True, "query": "{answer:1}"}


@pytest.fixture
def sets():
    pd.DataFrame({"wrong": CUES[:30], "label": range(30)}).to_csv("more.csv")
    return {"more": {"path": "more.csv", "columns": {"answer": "wrong"}, "item": "label"}}


def test_a_folds_labels_change_none_of_its_first_stage_scores(run, cascade, tmp_path):
    assert_blind_to_fold(run, {name: cascade[name] for name in ("lexical", "recall")}, write_eedi(tmp_path / "data"))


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
    assert_blind_to_fold(run, {"recall": cascade["recall"], "student": student}, data)


def test_no_path_leads_a_folds_labels_to_a_stage_that_trains_on_an_external_set(run, tiny, sets, tmp_path):
    reranker = {"kind": "pairwise", "input": "real", "train_depth": 30, "combine": False}
    stages = {
        "real": tower(tiny, "train"),
        "taught": tower(tiny, "more", teacher={"stage": "real"}, negatives={"count": 5}),
        "taught_in_turn": tower(tiny, "more", teacher={"stage": "taught"}, negatives={"count": 5}),
        "mined": tower(tiny, "more", negatives={"stage": "real", "depth": 5}),
        "mined_on_real_rows": tower(tiny, "train", negatives={"stage": "real", "depth": 5}),
        "started": tower(tiny, "more") | {"init_from": "mined"},
        "reranked": tower(tiny, "more", negatives={"count": 2}) | reranker | {"train_depth": 3},
        "mixed": {"kind": "blend", "inputs": ["real"]},
        "taught_by_a_mix": tower(tiny, "more", teacher={"stage": "mixed"}, negatives={"count": 5}),
    }
    # Not fold 0, whose models score whatever has no model of its own.
    assert_blind_to_fold(run, stages, write_eedi(tmp_path / "data", 24), fold=1, sets=sets)


@pytest.mark.parametrize("link", ["teacher", "negatives"])
def test_a_fold_that_a_teacher_or_miner_has_no_model_for_is_not_out_of_fold(recipe, tiny, sets, link):
    stages = {
        "real": tower(tiny, "train") | {"folds": [0, 2]},
        "first": tower(tiny, "more", **{link: {"stage": "real"}}),
        "second": tower(tiny, "more") | {"init_from": "first"},
    }
    folds = Folds(Graph(Recipe.load(recipe(stages, sets=sets, split={"folds": 3}))))
    assert folds.out_of_fold("first") == folds.out_of_fold("second") == [0, 2]


def test_a_gbdt_cannot_guide_a_stage_that_trains_on_an_external_set(run, tiny, sets):
    stages = {"words": {"kind": "lexical"}, "fusion": {"kind": "gbdt", "inputs": ["words"]}}
    with pytest.raises(rankstack.UserError, match="a GBDT trains on the validation rows"):
        run(stages | {"student": tower(tiny, "more", negatives={"stage": "fusion"})}, sets=sets)


TREES = {"kind": "gbdt", "train_depth": 30, "lightgbm": {"rounds": 20, "rate": 0.3, "min_leaf_rows": 5}}


@pytest.mark.parametrize("folds", [2, 3])
def test_a_folds_labels_reach_no_reader_of_a_stage_that_is_cheap_to_fit(run, tiny, tmp_path, folds):
    stages = {
        "towers": frozen(tiny),
        "words": {"kind": "lexical"},
        "near": {"kind": "neighbours", "input": "towers"},
        "prior": {"kind": "blend", "inputs": ["towers"], "unseen": {"scale": 3}},
        "mixed": {"kind": "blend", "inputs": ["near", "words"]},
        "fusion": TREES | {"inputs": ["near", "prior", "words"]},
        "fusion_of_a_mix": TREES | {"inputs": ["mixed"]},
        "grid": {"kind": "grid", "input": "near", "train": {"epochs": 1, "evals": 0}, "combine": False},
        "learnt_mix": {"kind": "blend", "inputs": ["near", "words"], "weights": "auto"},
        "fusion_of_a_learnt_mix": TREES | {"inputs": ["learnt_mix"]},
    }
    data = write_eedi(tmp_path / "data", 24)
    assert_blind_to_fold(run, stages, data, fold=1, checked=list(stages)[1:], split={"folds": folds})


def test_a_gbdt_does_not_have_a_backbone_score_a_fold_twice_for_a_temperature(run, cascade, monkeypatch):
    scored, real = [], Rerank.__call__
    monkeypatch.setattr(Rerank, "__call__", lambda self, shard: scored.append(shard.fold) or real(self, shard))
    stages = {"lexical": cascade["lexical"], "rerank": cascade["rerank"] | {"input": "lexical"}}
    run(stages | {"fusion": TREES | {"inputs": ["rerank", "lexical"]}}, split={"folds": 3})
    assert sorted(fold for fold in scored if fold is not None) == [0, 1, 2]


def test_random_labels_score_at_chance_through_neighbours_a_teacher_and_a_gbdt(run, tiny, sets, tmp_path):
    data = write_eedi(tmp_path / "data", 100, random_labels=True)
    stages = {
        "towers": frozen(tiny) | {"query": "{question} {answer}"},
        "near": {"kind": "neighbours", "input": "towers", "data": ["train", "copies"], "nearest": 20},
        "student": tower(tiny, "more", teacher={"stage": "near", "weight": 1}, negatives={"count": 5}),
        "fusion": TREES | {"inputs": ["near", "towers"]},
    }
    result = run(stages, data=str(data), sets=sets | {"copies": {"path": str(data)}}, split={"folds": 3})
    chance = sum(1 / rank for rank in range(1, 26)) / 30
    assert all(abs(stage["metric"] - chance) < 0.04 for stage in result.metrics["stages"].values())


@pytest.mark.parametrize(("kind", "model"), [("pairwise", "bert"), ("listwise", "qwen2")])
def test_no_training_row_is_its_own_example_and_test_rows_hide_none(run, tiny, sets, monkeypatch, kind, model):
    hidden, real = {}, Examples.drafts

    def drafts(self, data, pairs, training):
        for query in data.column("query", "id", pairs["query"]):
            hidden.setdefault(query, set()).add(training)
        return real(self, data, pairs, training)

    monkeypatch.setattr(Examples, "drafts", drafts)
    shown = {"kind": kind, "input": "words", "backbone": {"model": tiny[model]}, "train_depth": 2}
    shown |= {"examples": {"template": "{answer}"}, "query": "{answer:1}", "instruction": ""}
    stages = {
        "words": {"kind": "lexical"},
        "shown": tower(tiny, "train", "more", epochs=0.1) | shown,
        "student": tower(tiny, "train", "more", epochs=0.1, teacher={"stage": "shown"}),
    }
    tested = set(scores(run(stages, "submit=shown", sets=sets), "shown", "test").index.unique("query_id"))
    assert len(hidden) == 144 + 30 + len(tested)
    assert hidden == {query: {query not in tested} for query in hidden}
