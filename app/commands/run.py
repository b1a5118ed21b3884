"""`run`: train a recipe, validate each stage, and save all that prediction needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankstack.artifacts.protected_files import inputs_of
from rankstack.artifacts.run_writer import record
from rankstack.artifacts.saved_run import check_output
from rankstack.core.errors import UserError
from rankstack.core.files import check_writable
from rankstack.core.progress import say
from rankstack.core.units import human_duration
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.datasets import TrainingData
from rankstack.pipeline.fit import Fitting
from rankstack.pipeline.frames import load_with_tables
from rankstack.pipeline.indexes import build_indexes
from rankstack.pipeline.peak_memory import first_gpu_bytes, resident_bytes
from rankstack.pipeline.validate import choose_stage, validate
from rankstack.recipes import loader
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe
from rankstack.reports.display import Block, Displayed


@dataclass(frozen=True, repr=False)
class Run(Displayed):
    folder: Path
    submission: Path | None  # None where the data has no test set
    metrics: dict[str, Any]  # as in metrics.json

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def metric(self) -> float | None:
        """The validation metric of the submitted stage; None where the data has no labels."""
        metric: float | None = self.metrics["stages"][self.metrics["submitted"]].get("metric")
        return metric

    def blocks(self) -> list[Block]:
        rows = [
            {
                "stage": name,
                "kind": stage["kind"],
                self.metrics["metric"]: stage.get("metric"),
                **{key: stage.get(key) for key in ("seen", "unseen", "reweighted")},
                "recall": f"{stage['recall']:.3f} @ {stage['depth'] or 'all'}" if "recall" in stage else None,
                "time": human_duration(stage["seconds"]) + (" (cached)" if stage["cached"] else ""),
            }
            for name, stage in self.metrics["stages"].items()
        ]
        if folds := self.metrics["folds"]:
            where = f"fold{'s' if len(folds) > 1 else ''} {', '.join(map(str, folds))}"
            validated = f"Validated on {self.metrics['queries']:,} queries in {where}."
        else:
            validated = "With no labels, nothing was trained or validated."
        written = self.submission or f"{self.folder}, with no submission, since the data has no test queries."
        notes = [f"{validated} '{self.metrics['submitted']}' predicts. Wrote {written}"]
        if finals := [f"{name} (final={final})" for name, final in self.metrics.get("not_validated", {}).items()]:
            notes.append(
                f"The metrics are of the folds' models. Those that predict have seen all rows, and so were not "
                f"validated: {', '.join(finals)}."
            )
        if repeated := self.metrics.get("test_queries_trained_on"):
            notes.append(
                f"{repeated:,} of the {self.metrics['test_queries']:,} test queries are labelled training queries too, "
                "which flatters the test score of any stage that learns."
            )
        return [rows, "\n".join(notes)]


def run(recipe: loader.Source, *overrides: str, **settings: Any) -> Run:
    """Train a recipe, validate each stage, and write a submission.

    Args:
        recipe: A bundled name, such as `eedi/cpu`, a YAML file, or a dict of what such a file would hold.
        overrides: `key=value` strings, as on the command line.
        settings: The same as Python values, such as `data=folder` or `split={"folds": 3}`. `data` may also be the
            task's tables by name, as in `data={"queries": DataFrame, "items": DataFrame}`.
    """
    loaded = load_with_tables(recipe, overrides, settings)
    source = None if isinstance(recipe, Mapping) else loader.locate(recipe)
    return run_recipe(loaded, loaded.output or loader.default_output(recipe), source)


def run_recipe(recipe: Recipe, folder: Path, source: Path | None) -> Run:
    """`source` is the file that the recipe came from."""
    graph = Graph(recipe)
    check_output(folder, recipe.plugin.submission_name)
    Cache(recipe.cache).check_writable()
    if recipe.runtime.trackers:
        check_writable(recipe.runtime.log_dir, "runtime.log_dir")
    data = TrainingData.ready_to_train(graph)
    graph, test = data.graph, data.read_test()
    if not (test or data.has_labels):
        raise UserError(f"{recipe.data_path} has neither labels to validate on nor test queries to rank.")
    inputs = [
        *([source.absolute()] if source else []),
        *inputs_of(graph.recipe.values(), recipe.plugin.submission_name),
    ]

    gauge = first_gpu_bytes if recipe.runtime.device_type == "cuda" else resident_bytes
    fitting, validations = Fitting(graph, data, Cache(recipe.cache, gauge)), {}
    with fitting.cache.in_use(), fitting.launcher, fitting.scoring:
        for name in graph.rankers:
            if data.has_labels:
                validations[name] = validate(fitting, name)
                say(f"{name}: validation {recipe.plugin.metric} {validations[name].metric:.4f}")
            if name in graph.predictors:
                build_indexes(fitting, name, test)  # now, while its model is loaded
                if test:
                    fitting.scoring.outputs(name, test)
        metrics = record(fitting, test, validations, choose_stage(graph, validations), folder, inputs)
    return Run(folder, folder / recipe.plugin.submission_name if test else None, metrics)
