"""`plan`: check a recipe and say what a run would do, without loading weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack.core.errors import UserError
from rankstack.core.units import human_duration
from rankstack.pipeline import time_estimates
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.datasets import TrainingData
from rankstack.pipeline.fit import Fitting
from rankstack.pipeline.folds import Folds
from rankstack.pipeline.memory_estimates import size_up
from rankstack.recipes.external_sets import with_item_text
from rankstack.recipes.graph import Graph
from rankstack.recipes.model_versions import pin_models
from rankstack.recipes.schema import SAMPLE, Recipe
from rankstack.reports import terminal


@dataclass(frozen=True)
class Plan:
    stages: list[dict[str, Any]]
    lacking: list[str]  # what this machine still needs before the recipe can run on it
    too_large: list[str]  # what won't fit the GPUs, and what would help

    def __str__(self) -> str:
        lists = {"Too large:": self.too_large, "To run it here:": self.lacking}
        notes = ["\n- ".join([title, *lines]) for title, lines in lists.items() if lines]
        return "\n\n".join([terminal.table(self.stages), "The recipe is valid.", *notes])


def plan(recipe: str | Path, *overrides: str, probe: bool = False, **settings: Any) -> Plan:
    """Check a recipe, and say what a run would do. A mistake is an error; what only this machine lacks is listed.

    Args:
        recipe, overrides, settings: As for `run`.
        probe: Load each model and time a few steps, to project how long the run would take.
    """
    graph, problems = pin_models(Graph(Recipe.load(recipe, overrides, settings)))
    loaded = graph.recipe
    lacking = list(map(str, problems))
    try:
        loaded.runtime.check_machine()
    except UserError as problem:
        lacking.append(str(problem))
    paths = [each.path for each in loaded.sets.values()] + [each.path for each in loaded.item_text.values()]
    files = [(loaded.extra or Path()) / path.expanduser() for path in paths]
    absent = [f"provide {path}; extra=DIR says where such files are." for path in files if not path.exists()]

    fitting = None
    if loaded.data and not absent:
        fitting = Fitting(graph, TrainingData(graph), Cache(loaded.cache))
    else:
        _check_fields_alone(graph)
    folds = fitting.folds if fitting else Folds(graph)
    lacking += absent + ([] if loaded.data else ["say where the data is, with data=DIR."])
    if probe and lacking:
        raise UserError(f"the probe has to run the recipe, so: {lacking[0]}")

    rows, too_large = {name: _describe(folds, name, fitting) for name in graph.order}, []
    for name in graph.order:
        if loaded.runtime.device_type == "cuda" and (backbone := graph.stages[name].backbone) and backbone.is_pinned:
            columns, warnings = size_up(graph.stages[name], loaded.runtime)
            rows[name] |= columns
            too_large += warnings
    for name, seconds in (time_estimates.probe(fitting) if probe and fitting else {}).items():
        rows[name] |= {column: human_duration(value) for column, value in seconds.items()}
    return Plan(list(rows.values()), lacking, too_large)


def _check_fields_alone(graph: Graph) -> None:
    """Without all of the data, the task's sample can still show a template to be wrong."""
    recipe = graph.recipe
    if recipe.data or recipe.plugin.sample:
        data = recipe.plugin.read_train(recipe.model_copy(update={"data": recipe.data or Path(SAMPLE)}).data_path)
        graph.check_templates(with_item_text(data, {field: pd.Series() for field in recipe.item_text}))


def _describe(folds: Folds, name: str, fitting: Fitting | None) -> dict[str, Any]:
    graph, stage = folds.graph, folds.graph.stages[name]
    row = {
        "stage": name,
        "kind": stage.config.kind,
        "model": stage.backbone and stage.backbone.model,
        "needs": ", ".join(dict.fromkeys(graph.needs(name))),
        "trains on": ", ".join(stage.training_sets),
        "folds": ", ".join(map(str, folds.of(name))) if folds.trains_per_fold(name) else "",
    }
    if fitting:
        models = [model.key for model in fitting.fold_models(name)]
        parts = fitting.validated if name in graph.rankers else []
        scores = [key for part in parts for key in fitting.scoring.keys(name, part, for_training=False)]
        for column, keys in (("models cached", models), ("scores cached", scores)):
            row[column] = f"{sum(map(fitting.cache.has, keys))}/{len(keys)}" if keys else ""
    return row
