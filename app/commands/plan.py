"""`plan`: check a recipe and say what a run would do, without loading weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import PositiveInt

from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.settings import Settings
from rankstack.core.units import human_duration, human_size
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.datasets import TrainingData
from rankstack.pipeline.estimates import Estimate, estimate
from rankstack.pipeline.fit import Fitting
from rankstack.pipeline.folds import Folds
from rankstack.pipeline.memory_estimates import size_up
from rankstack.pipeline.probe import probe_stages
from rankstack.pipeline.size_estimates import averaged_adapters
from rankstack.pipeline.stand_ins import StandIns
from rankstack.recipes import loader
from rankstack.recipes.external_sets import with_item_text
from rankstack.recipes.graph import Graph
from rankstack.recipes.model_versions import pin_models
from rankstack.recipes.schema import SAMPLE, Recipe
from rankstack.reports.display import Block, Displayed


class PlanConfig(Settings):
    test_queries: PositiveInt | None = None
    """How many queries to estimate the test's hours for, if not as many as the task's hidden test has."""


@dataclass(frozen=True, repr=False)
class Plan(Displayed):
    stages: list[dict[str, Any]]
    lacking: list[str]  # what this machine still needs before the recipe can run on it
    too_large: list[str]  # what won't fit the GPUs, and what would help
    estimate: Estimate | None  # where the runtime states its rate
    totals: list[str]  # of the estimate, in words

    def blocks(self) -> list[Block]:
        lists = {"Estimates:": self.totals, "Too large:": self.too_large, "To run it here:": self.lacking}
        notes = ["\n- ".join([title, *lines]) for title, lines in lists.items() if lines]
        return [self.stages, "The recipe is valid.", *notes]


def plan(recipe: loader.Source, *overrides: str, probe: bool = False, **settings: Any) -> Plan:
    """Check a recipe, and say what a run would do. A mistake is an error; what only this machine lacks is listed.

    Args:
        recipe, overrides, settings: As for `run`, and any of `PlanConfig`.
        probe: Load each model and time a few steps, to project how long the run would take.
    """
    config, others, settings = loader.take_own(PlanConfig, overrides, settings)
    graph, problems = pin_models(Graph(Recipe.load(recipe, others, settings)))
    loaded = graph.recipe
    lacking = list(map(str, problems))
    try:
        loaded.runtime.check_machine()
    except UserError as problem:
        lacking.append(str(problem))
    paths = [each.path for each in loaded.sets.values()] + [each.path for each in loaded.item_text.values()]
    files = [(loaded.extra or Path()) / path.expanduser() for path in paths]
    absent = [f"provide {path}; extra=DIR says where such files are." for path in files if not path.exists()]

    fitting = sample = None
    if loaded.data and not absent:
        data = TrainingData(graph)
        graph, fitting = data.graph, Fitting(data.graph, data, Cache(loaded.cache))
    elif sample := _data_alone(loaded):
        graph.check_templates(sample)
    folds = fitting.folds if fitting else Folds(graph)
    lacking += absent + ([] if loaded.data else ["say where the data is, with data=DIR."])
    if probe and lacking:
        raise UserError(f"the probe has to run the recipe, so: {lacking[0]}")

    rows, too_large = {name: _describe(folds, name, fitting) for name in graph.order}, []
    for name in graph.order:
        if loaded.runtime.device_type == "cuda" and (backbone := graph.stages[name].backbone) and backbone.is_pinned:
            columns, warnings = size_up(graph.stages[name], loaded.runtime, averaged_adapters(folds, name))
            rows[name] |= columns
            too_large += warnings
    found, totals = None, []
    if loaded.runtime.tflops and (stand_ins := _stand_ins(folds, fitting, sample)):
        found = estimate(stand_ins, config.test_queries or loaded.plugin.hidden_queries)
        totals = _totals(found, loaded, has_data=bool(fitting))
        for name in found.seconds:
            rows[name] |= _estimate_columns(found, name, has_data=bool(fitting))
    for name, seconds in (probe_stages(fitting) if probe and fitting else {}).items():
        rows[name] |= {column: human_duration(value) for column, value in seconds.items()}
    return Plan(list(rows.values()), lacking, too_large, found, totals)


def _data_alone(recipe: Recipe) -> RankingSet | None:
    """Without all of the data, the task's sample can still show a template to be wrong, and how long prompts are."""
    if not (recipe.data or recipe.plugin.sample):
        return None
    data = recipe.plugin.read_train(recipe.model_copy(update={"data": recipe.data or Path(SAMPLE)}).data_path)
    return with_item_text(data, {field: pd.Series() for field in recipe.item_text})


def _stand_ins(folds: Folds, fitting: Fitting | None, sample: RankingSet | None) -> StandIns | None:
    if fitting is None:
        return StandIns(folds, sample.labelled(), {}) if sample else None
    if not fitting.data.has_labels:
        return StandIns(folds, fitting.data.example, {})
    labelled = RankingSet.concat([part.data for part in fitting.data.folds])
    return StandIns(folds, labelled, {name: part.data for name, part in fitting.data.sets.items()})


def _estimate_columns(found: Estimate, name: str, has_data: bool) -> dict[str, str]:
    seconds, tokens = found.seconds[name], found.counts[name].a_query.forward.tokens
    return {
        "tokens a query": f"{tokens:,.0f}" if tokens else "",
        "est. run": human_duration(seconds.training + seconds.scoring) if has_data else "",
        "est. test": human_duration(seconds.test) if seconds.test else "",
    }


def _totals(found: Estimate, recipe: Recipe, has_data: bool) -> list[str]:
    runtime, lines = recipe.runtime, []
    if found.counts:
        rates = f"{runtime.tflops:g} TFLOP/s" + (f" and {runtime.bandwidth:g} GB/s" if runtime.bandwidth else "")
        plain, quantised = map(human_size, (found.bundle_bytes, found.quantised_bundle_bytes))
        lines += [
            f"{human_duration(found.test_seconds)} for {found.test_queries:,} test queries, "
            f"on {runtime.process_count} device{'s' * (runtime.process_count > 1)} at {rates}.",
            f"{human_duration(found.run_seconds)} to train and validate."
            if has_data
            else "Training hours need all the data." + " Tokens were counted on the task's sample." * (not recipe.data),
            f"{plain} of models in a bundle" + (f", or {quantised} with --quantize." if quantised != plain else "."),
        ]
    return lines + [f"{name} is left out: {cause}" for name, cause in found.uncounted.items()]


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
        parts = fitting.validated if name in graph.rankers and fitting.data.has_labels else []
        scores = [key for part in parts for key in fitting.scoring.keys(name, part, for_training=False)]
        for column, keys in (("models cached", models), ("scores cached", scores)):
            row[column] = f"{sum(map(fitting.cache.has, keys))}/{len(keys)}" if keys else ""
    return row
