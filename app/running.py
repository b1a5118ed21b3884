"""`run`: train a recipe, validate each stage, and save all that prediction needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankstack import display, layering
from rankstack.cache import Cache
from rankstack.core.files import check_writable
from rankstack.core.progress import say
from rankstack.fitting import Fitting
from rankstack.graph import Graph
from rankstack.inputs import inputs_of
from rankstack.meter import first_card_bytes, resident_bytes
from rankstack.parts import TrainingData
from rankstack.readiness import pin_models
from rankstack.recipe import Recipe
from rankstack.recording import record
from rankstack.saved_run import check_output
from rankstack.validation import Validation, validate


@dataclass(frozen=True)
class Run:
    folder: Path
    submission: Path | None  # None where the data has no test set
    metrics: dict[str, Any]  # as in metrics.json

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def metric(self) -> float:
        """The validation metric of the submitted stage."""
        return float(self.metrics["stages"][self.metrics["submitted"]]["metric"])

    def __str__(self) -> str:
        rows = [
            {
                "stage": name,
                "kind": stage["kind"],
                self.metrics["metric"]: stage.get("metric"),
                **{key: stage.get(key) for key in ("seen", "unseen", "reweighted")},
                "recall": f"{stage['recall']:.3f} @ {stage['depth'] or 'all'}" if "recall" in stage else None,
                "time": display.duration(stage["seconds"]) + (" (cached)" if stage["cached"] else ""),
            }
            for name, stage in self.metrics["stages"].items()
        ]
        folds = self.metrics["folds"]
        written = self.submission or f"{self.folder}, with no submission, since the data has no test queries."
        return (
            f"{display.table(rows)}\n\nValidated on {self.metrics['queries']:,} queries in "
            f"fold{'s' if len(folds) > 1 else ''} {', '.join(map(str, folds))}. "
            f"'{self.metrics['submitted']}' predicts. Wrote {written}"
        )


def run(recipe: str | Path, *overrides: str, **settings: Any) -> Run:
    """Train `recipe`, a bundled name or a YAML file, under `key=value` overrides and keyword settings."""
    loaded = Recipe.load(recipe, overrides, settings)
    return run_recipe(loaded, loaded.output or layering.default_output(recipe), layering.locate(recipe))


def run_recipe(recipe: Recipe, folder: Path, source: Path) -> Run:
    """`source` is the file that the recipe came from."""
    graph = Graph(recipe)
    check_output(folder, recipe.plugin.submission_name)
    Cache(recipe.cache).check_writable()
    if recipe.runtime.trackers:
        check_writable(recipe.runtime.log_dir, "runtime.log_dir")
    recipe.runtime.check_machine()
    data = TrainingData(graph)
    test = data.read_test()
    graph, problems = pin_models(graph)
    if problems:
        raise problems[0]
    inputs = [source.absolute(), *inputs_of(graph.recipe.values(), recipe.plugin.submission_name)]

    gauge = first_card_bytes if recipe.runtime.device_type == "cuda" else resident_bytes
    fitting, validations = Fitting(graph, data, Cache(recipe.cache, gauge)), {}
    with fitting.cache.in_use(), fitting.launcher, fitting.scoring:
        for name in graph.rankers:
            validations[name] = validate(fitting, name)
            say(f"{name}: validation {recipe.plugin.metric} {validations[name].metric:.4f}")
            if test and name in graph.predictors:
                fitting.scoring.folder(name, test)
        metrics = record(fitting, test, validations, _choose(graph, validations), folder, inputs)
    return Run(folder, folder / recipe.plugin.submission_name if test else None, metrics)


def _choose(graph: Graph, validations: dict[str, Validation]) -> str:
    """The stage to submit. A later stage that made the ranking worse is passed over."""
    choices = [name for name in graph.predictors if name in validations]
    with_prior = [
        name for name in choices if any(graph.stages[each].overrules_validation for each in graph.cascade(name))
    ]
    best = max(reversed(with_prior or choices), key=lambda name: validations[name].metric)
    return graph.recipe.until or graph.recipe.submit or best
