"""A trial validates a recipe under some changes. It runs in a child process, so that it can be stopped in time.

Half of the groups train. Of the others, two thirds decide between trials, and one third only reports on the result.
The halves are never swapped. A lucky match between two rows would count twice, and pass for a real gain.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array
from rankstack.core.data import table_digest
from rankstack.core.errors import UserError
from rankstack.core.files import digest, read_json, write_json
from rankstack.distributed.child import Child, OutOfTimeError
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.datasets import TrainingData
from rankstack.pipeline.fit import Fitting
from rankstack.pipeline.validate import choose_stage, validate
from rankstack.recipes import loader
from rankstack.recipes.graph import Graph
from rankstack.recipes.loader import Values
from rankstack.recipes.schema import Recipe
from rankstack.trainers.folds import first_groups
from rankstack.tuning.errors import error_sources

CHOOSING_SHARE = 2 / 3
PLACES = ("data", "output", "cache", "extra")

Changes = Mapping[str, Any]  # by dotted key


@dataclass(frozen=True)
class Trial:
    seconds: float
    values: list[float] | None = None  # the metric of each unit, unless it failed
    failure: str | None = None


class Validated(NamedTuple):
    units: pd.DataFrame  # of the stage that `run` would submit: value, weight, group, and whether it `chooses`
    errors: list[dict[str, Any]]  # for each stage up to that one, if asked for
    data_key: str  # of every fold's rows and labels


class Trials:
    """Each result is saved in `folder`. A search resumes by going over the finished trials again."""

    def __init__(self, recipe: Values, overrides: Values, folder: Path, started: float, budget: float | None) -> None:
        """It validates the recipe as it is. `started` is when the `budget` began, on the monotonic clock."""
        self.base, self.overrides, self.folder = recipe, overrides, folder
        self.started, self.budget, self.spent = started, budget or math.inf, 0.0
        self._child: Child | None = None
        self._known: dict[Path, Trial] = {}
        try:
            self.units, _, data_key = self.validate({})
        except OutOfTimeError:
            raise UserError(
                "train_budget ended before the recipe had trained once. Raise it, or use fewer groups with limit=N."
            ) from None
        self._data_key = digest(data_key, table_digest(self.units))  # other models or code would give other values
        if not (path := self._path(self.recipe({}))).is_file():
            write_json(path, asdict(Trial(time.monotonic() - started, self.units["value"].tolist())))
        self.baseline = self.run({})

    def recipe(self, changes: Changes) -> Recipe:
        return with_changes(self.base, self.overrides, changes)

    def run(self, changes: Changes, reserve: float = 0) -> Trial:
        """Raises `OutOfTimeError` unless it ends with `reserve` seconds of the budget to spare."""
        began = time.monotonic()
        try:
            path = self._path(self.recipe(changes))
        except UserError as error:  # two values that don't go together
            return Trial(0, failure=str(error))
        if not path.is_file():
            try:
                values, failure = self.validate(changes, reserve).units["value"].tolist(), None
            except (UserError, RuntimeError) as error:  # it may have diverged, or not fit in memory
                values, failure = None, str(error)
            except OutOfTimeError:
                self.spent += time.monotonic() - began
                raise
            write_json(path, asdict(Trial(time.monotonic() - began, values, failure)))
        if path not in self._known:
            self._known[path] = Trial(**read_json(path))
            self.spent += self._known[path].seconds
        return self._known[path]

    def validate(self, changes: Changes, reserve: float = 0, with_errors: bool = False) -> Validated:
        if (left := self.budget - max(self.spent, time.monotonic() - self.started) - reserve) <= 0:
            raise OutOfTimeError
        return self._in_child(self.recipe(changes), with_errors, left)

    def mean(self, trial: Trial, rows: Array) -> float:
        return float(np.average(np.array(trial.values)[rows], weights=self.units["weight"][rows]))

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _in_child(self, recipe: Recipe, with_errors: bool, seconds: float) -> Validated:
        self._child = self._child or Child()
        try:
            self._child.start(_validate, recipe.values(), with_errors)
            validated: Validated = self._child.result(time.monotonic() + seconds if math.isfinite(seconds) else None)
        except BaseException:
            self.close()
            raise
        return validated

    def _path(self, recipe: Recipe) -> Path:
        settings = {key: value for key, value in recipe.values().items() if key not in PLACES}
        return self.folder / f"{digest(self._data_key, settings)}.json"


def with_changes(base: Values, overrides: Values, changes: Changes) -> Recipe:
    """The recipe as a trial runs it: each stage trains once, and many rows are left to tell trials apart."""
    recipe = Recipe.layered(base, loader.merged(overrides, loader.read_overrides((), changes)))
    split = {"holdout": True} if recipe.split.file else {"holdout": True, "folds": 2}
    stages = {name: each.model_copy(update={"folds": each.folds and [0]}) for name, each in recipe.stages.items()}
    return recipe.model_copy(update={"split": recipe.split.model_copy(update=split), "stages": stages})


def _validate(values: Values, with_errors: bool) -> Validated:
    recipe = Recipe.of(values)
    data = TrainingData.ready_to_train(Graph(recipe))
    if not data.has_labels:
        raise UserError(f"{recipe.data_path} has no labels to tune on.")
    graph, fitting = data.graph, Fitting(data.graph, data, Cache(recipe.cache))
    with fitting.cache.in_use(), fitting.launcher, fitting.scoring:
        validations = {name: validate(fitting, name) for name in graph.predictors if name in graph.rankers}
        groups = next(iter(validations.values())).units["group"]
        if groups.nunique() < 2:
            raise UserError("the labelled rows form too few groups to tune on. Add data, or raise limit.")
        chooses = first_groups(groups, int(CHOOSING_SHARE * groups.nunique()))
        choosing = {name: replace(each, units=each.units[chooses]) for name, each in validations.items()}
        chosen, errors = choose_stage(graph, choosing, quietly=True), []
        for name in filter(validations.__contains__, graph.cascade(chosen) if with_errors else ()):
            scored = fitting.scoring.scores(name, data.folds[0])
            errors.append(error_sources(name, recipe.plugin, scored, validations[name].depth))
    units = validations[chosen].units[["value", "weight", "group"]].assign(chooses=chooses)
    return Validated(units, errors, digest([(part.key, part.label_key) for part in data.folds]))
