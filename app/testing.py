"""Conformance checks for a plugin's author to call from pytest. An AssertionError says what is wrong."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from rankstack.commands.predict import predict
from rankstack.commands.run import Run, run
from rankstack.core.arrays import Segments, pair_keys
from rankstack.core.data import RankingSet
from rankstack.core.metrics import pooled
from rankstack.core.scores import Scores
from rankstack.core.task import Task
from rankstack.recipes import loader
from rankstack.recipes.schema import SAMPLE, Recipe

RECALL = "recall"


def check_task(name: str, data: str | Path = SAMPLE, **settings: Any) -> None:
    """Check the installed task of this name on a small data folder, under its own `settings`."""
    values = _recipe({"name": name, **settings}, data, {})
    recipe = Recipe.of(values)
    task, path = recipe.plugin, recipe.data_path
    train = task.read_train(path)
    _require(len(train.labels), "read_train gives no labels.")
    again = task.read_train(path)
    _require(
        again.digest == train.digest and again.labels.equals(train.labels), "read_train gives another set each time."
    )
    _require(
        {"query", "item", "instruction"} <= task.wording.keys(), "wording needs a query, an item and an instruction."
    )
    _check_metric(task, train.labelled())
    if task.has_test(path):
        test = task.read_test(path)
        _require(test.labels.empty, "read_test gives labels.")
        for side in ("query", "item"):
            _require(set(test.fields(side)) == set(train.fields(side)), f"the two sets have different {side} fields.")
        first, second = (task.decode(test, random_scores(test, seed)) for seed in (0, 1))
        _require(not first.equals(second), "decode gives the same rows whatever the scores are.")
    with tempfile.TemporaryDirectory() as scratch:
        _run_and_predict(values, Path(scratch))


def check_head(kind: str, task: str = "eedi", data: str | Path = SAMPLE, **settings: Any) -> None:
    """Train the installed head or stage of this kind, with these `settings`. A reranker's input is `recall`."""
    values = _recipe({"name": task}, data, {"checked": {"kind": kind, **settings}})
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        runs = [_run_and_predict(values, Path(scratch)) for scratch in (first, second)]
        ours, again = (pd.read_parquet(each.folder / "scores/checked/validation") for each in runs)
        _require(ours.equals(again), "two runs with one seed give different scores.")
        _require(ours["rescored"].any(), "it scores nothing.")
        _require(
            ours.groupby("query_id")["probability"].sum().max() < 1.001, "a query's probabilities add up to over 1."
        )
        if settings.get("input") == RECALL:
            earlier = pd.read_parquet(runs[0].folder / "scores" / RECALL / "validation")
            listed = [set(zip(each["query_id"], each["item_id"], strict=True)) for each in (ours, earlier)]
            _require(listed[0] == listed[1], "it loses or adds items.")


def _recipe(task: dict[str, Any], data: str | Path, stages: dict[str, Any]) -> dict[str, Any]:
    stages = {RECALL: {"kind": "lexical"}, **stages}
    split = {"folds": 2, "holdout": True}
    return {
        "task": task,
        "data": str(data),
        "profile": "cpu",
        "split": split,
        "stages": stages,
        "until": list(stages)[-1],
    }


def _run_and_predict(values: dict[str, Any], scratch: Path) -> Run:
    (scratch / "recipe.yaml").write_text(yaml.safe_dump(loader.escaped(values), sort_keys=False), encoding="utf-8")
    result = run(scratch / "recipe.yaml", output=scratch / "run", cache=scratch / "cache")
    if result.submission:
        again = predict(result.folder, data=values["data"], output=scratch / result.submission.name).path
        _require(again.read_bytes() == result.submission.read_bytes(), "the saved run predicts another submission.")
    return result


def _check_metric(task: Task[Any], data: RankingSet) -> None:
    right, wrong = (task.measure(data, random_scores(data, 0, bonus)) for bonus in (30, -30))
    _require({"value", "weight"} <= set(right), "measure needs the columns value and weight.")
    _require(right.index.isin(data.queries.index).all(), "measure must be indexed by query keys.")
    _require(np.isfinite(right.to_numpy(float)).all(), "measure gives a NaN.")
    _require(pooled(right) > pooled(wrong), "the metric isn't higher for the right answers than for wrong ones.")


def random_scores(data: RankingSet, seed: int = 0, bonus: float = 0) -> Scores:
    """For every item of each query's pool, with a bonus on the logit of a right answer."""
    pairs = data.queries[["pool"]].reset_index().merge(data.items[["pool"]].reset_index(), on="pool")
    right = np.isin(pair_keys(pairs["query"], pairs["item"]), pair_keys(data.labels["query"], data.labels["item"]))
    logits = np.random.default_rng(seed).normal(size=len(pairs)) + bonus * right
    return Scores.ranked(pairs["query"], pairs["item"], logits, Segments(pairs["query"].to_numpy()).softmax(logits))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
