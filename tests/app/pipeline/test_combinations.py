"""A later stage corrects its input only as far as out-of-fold scores support it."""

import pandas as pd
import pytest

import rankstack
from rankstack import UserError
from rankstack.pipeline.folds import Folds
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe
from rankstack.trainers.negatives import Sampler
from tests.support.planted import write_eedi

WORDS, BLIND = {"kind": "lexical"}, {"kind": "lexical", "query": "nothing"}
GRID = {"kind": "grid", "width": 8, "layers": 1, "train": {"epochs": 4, "head_rate": 1e-2, "evals": 0}}


def ranking(result, stage, part="validation"):
    return pd.read_parquet(result.folder / "scores" / stage / part)[["query_id", "item_id"]]


@pytest.fixture
def useless(tiny):
    """A cross-encoder of random weights, that takes one step."""
    backbone = {"model": tiny["bert"]}
    return {"kind": "pairwise", "input": "words", "backbone": backbone, "train": {"epochs": 0.01, "evals": 0}}


@pytest.mark.parametrize("holdout", [True, False])
@pytest.mark.parametrize("task", ["eedi", "ai4code"])
def test_a_reranker_that_knows_nothing_leaves_the_ranking_as_it_was(run, useless, task, holdout):
    if task == "ai4code":  # or it would know the notebook's end, which is seldom right
        useless["item"] = "{imports}"
    stages, settings = {"words": WORDS, "rerank": useless}, {"task": task, "split": {"folds": 3, "holdout": holdout}}
    result = run(stages, "submit=rerank", **settings)
    for part in ("validation", "test"):
        pd.testing.assert_frame_equal(ranking(result, "rerank", part), ranking(result, "words", part))
    assert result.metrics["stages"]["rerank"]["weights"] == {"words": 1, "rerank": 0}
    assert result.metric == pytest.approx(result.metrics["stages"]["words"]["metric"])

    def raw_scores():
        return pd.read_parquet(result.folder / "scores/rerank/test").set_index(["query_id", "item_id"])["score"]

    combined = raw_scores()
    replaced = run(stages, "submit=rerank", "stages.rerank.combine=false", **settings)
    pd.testing.assert_series_equal(raw_scores(), combined, check_like=True)
    assert replaced.metric < result.metric - 0.05
    assert not replaced.metrics["stages"]["rerank"]["trained"]


@pytest.mark.parametrize("task", ["eedi", "ai4code"])
def test_one_that_knows_something_is_heard_in_the_run_in_predict_and_in_a_bundle(run, planted, task):
    rerank = GRID | {"input": "blind", "features": ["words"]}
    result = run({"words": WORDS, "blind": BLIND, "rerank": rerank}, "submit=rerank", task=task)
    figures = {name: stage["metric"] for name, stage in result.metrics["stages"].items()}
    assert result.metrics["stages"]["rerank"]["weights"]["rerank"] > 0.3
    assert figures["rerank"] > (figures["blind"] + figures["words"]) / 2
    bundle = rankstack.export(result.folder, "bundle", download_wheels=False).folder
    for number, (saved, settings) in enumerate([(result, {}), (result, {"time_budget": "1h"}), (bundle, {})]):
        predicted = rankstack.predict(saved, data=planted[task], output=f"{number}.csv", **settings)
        assert predicted.path.read_text() == result.submission.read_text()


def test_a_validation_group_never_teaches_its_own_weights(run, tmp_path):
    stages = {"words": WORDS, "bm25": WORDS | {"method": "bm25"}, "blind": BLIND}
    stages["mixed"] = {"kind": "blend", "inputs": ["blind", "words", "bm25"], "weights": "auto"}
    data = write_eedi(tmp_path / "data", questions=240)

    def scores_of_one_group():
        folder = run(stages, data=str(data)).folder
        units = pd.read_parquet(folder / "validation" / "mixed.parquet")
        own = units["id"][units["group"] == units["group"].min()]
        scores = pd.read_parquet(folder / "scores" / "mixed" / "validation")
        return own, scores[scores["query_id"].isin(own)], scores[~scores["query_id"].isin(own)]

    own, *before = scores_of_one_group()
    table = pd.read_csv(data / "train.csv")
    rows, labels = table["QuestionId"].isin(own.str.split("_").str[0].astype(int)), table.filter(like="Misconception")
    table.loc[rows, labels.columns] = (labels[rows] + 7) % 30
    table.to_csv(data / "train.csv", index=False)
    _, *after = scores_of_one_group()
    pd.testing.assert_frame_equal(before[0], after[0])
    assert not before[1].equals(after[1])


def test_a_blend_learns_to_ignore_what_only_does_harm(run):
    stages = {"words": WORDS, "noise": WORDS | {"query": "{correct}"}}
    stages["mixed"] = {"kind": "blend", "inputs": ["noise", "words"], "weights": "auto"}
    result = run(stages, "submit=mixed")
    assert result.metrics["stages"]["mixed"]["weights"] == {"noise": 0, "words": 1}
    assert result.metric == pytest.approx(result.metrics["stages"]["words"]["metric"], abs=0.01)
    with pytest.raises(UserError, match="learns a geometric mean"):
        run(stages, "stages.mixed.method=overlap")


@pytest.mark.parametrize("method", ["probability", "geometric", "overlap", "reciprocal_rank"])
def test_an_input_of_weight_0_has_no_say(run, method):
    mixed = {"kind": "blend", "inputs": ["blind", "words"], "weights": [0, 1], "method": method}
    result = run({"words": WORDS, "blind": BLIND, "mixed": mixed})
    pd.testing.assert_frame_equal(ranking(result, "mixed"), ranking(result, "words"))
    with pytest.raises(UserError, match="at least one weight"):
        run({"words": WORDS, "blind": BLIND, "mixed": mixed | {"weights": [0, 0]}})


def test_trees_that_only_fit_noise_are_shrunk_away(run, tmp_path):
    trees = {"rounds": 100, "rate": 0.3, "min_leaf_rows": 2}
    stages = {"words": WORDS, "fusion": {"kind": "gbdt", "inputs": ["words"], "lightgbm": trees}}
    data = str(write_eedi(tmp_path / "data", random_labels=True))
    shrunk, whole = (run(stages, f"stages.fusion.shrink={each}", data=data).metrics["stages"] for each in (True, False))
    assert shrunk["fusion"]["reports"] == [{"scale": 0}]
    assert shrunk["fusion"]["metric"] == pytest.approx(shrunk["words"]["metric"])
    assert whole["fusion"]["loss"] > shrunk["fusion"]["loss"] + 0.5


def test_a_head_that_reads_scores_gets_them_out_of_fold_and_the_test_still_needs_one_model(recipe, cascade, useless):
    def folds(*overrides, **later):
        stages = {"words": WORDS, "recall": cascade["recall"], **later}
        return Folds(Graph(Recipe.load(recipe(stages), overrides)))

    grid = GRID | {"input": "recall", "hints": ["words"]}
    assert folds(rerank=useless | {"input": "recall"}).of("recall") == [0]
    assert [folds(rerank=grid).of(name) for name in ("words", "recall", "rerank")] == [[0], [0, 1, 2], [0]]
    assert folds(rerank=grid).final("recall") == [(0,)]
    assert folds("stages.recall.folds=[0]", rerank=grid).of("recall") == [0]


def test_a_head_trains_on_scores_in_the_form_that_it_will_meet_and_a_student_on_its_teachers_own(
    run, cascade, useless, monkeypatch
):
    read, real = [], Sampler.__init__
    monkeypatch.setattr(Sampler, "__init__", lambda *args, **named: read.append(args[1].inputs) or real(*args, **named))
    stages = {"words": WORDS, "rerank": useless}
    run(stages | {"grid": GRID | {"input": "rerank", "hints": ["words"]}})
    assert read[-1]["rerank"].pairs["item"].equals(read[-1]["words"].pairs["item"])
    student = cascade["recall"] | {"final": "refit", "train": {"teacher": {"stage": "rerank"}, "evals": 0}}
    run(stages | {"student": student})
    for inputs in read[-2:]:
        assert inputs["rerank"].pairs.query("rescored").groupby("query")["score"].is_monotonic_decreasing.all()


def test_weights_that_were_never_learnt_are_asked_for_in_vain(run, useless):
    result = run({"words": WORDS, "rerank": useless | {"combine": False}}, "submit=rerank")
    with pytest.raises(UserError, match="rankstack run"):
        rankstack.load(result.folder, "stages.rerank.combine=true")


def test_a_blend_that_hears_only_a_shallow_reranker_keeps_its_order(run):
    shallow = {"kind": "gbdt", "inputs": ["words"], "train_depth": 3, "shrink": False, "lightgbm": {"rounds": 5}}
    mixed = {"kind": "blend", "inputs": ["blind", "shallow"], "weights": "auto"}
    result = run({"words": WORDS, "blind": BLIND, "shallow": shallow, "mixed": mixed})
    assert result.metrics["stages"]["mixed"]["weights"] == {"blind": 0, "shallow": 1}
    pd.testing.assert_frame_equal(ranking(result, "mixed", "test"), ranking(result, "shallow", "test"))
