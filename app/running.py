"""`run`: train a recipe, validate each stage, and save all that prediction needs."""

import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from rankstack import display, layering
from rankstack.cache import Cache
from rankstack.core.files import digest, read_json, write_json
from rankstack.core.progress import say
from rankstack.fitting import TRAINING, Fitting
from rankstack.graph import Graph
from rankstack.parts import TEST, Part, TrainingData
from rankstack.readiness import pin_models
from rankstack.recipe import Recipe
from rankstack.saved_run import check_output, writing_run
from rankstack.stages.base import REPORT, ROWS
from rankstack.submission import with_ids, write_submission
from rankstack.validation import Validation, validate


@dataclass(frozen=True)
class Run:
    folder: Path
    submission: Path | None  # None where the data has no test set
    metrics: dict[str, Any]  # as in metrics.json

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
        return (
            f"{display.table(rows)}\n\nValidated on {self.metrics['queries']:,} queries in "
            f"fold{'s' * (len(folds) > 1)} {', '.join(map(str, folds))}. "
            f"'{self.metrics['submitted']}' predicts. Wrote {self.submission or self.folder}"
        )


def run(recipe: str | Path, *overrides: str, **settings: Any) -> Run:
    """Train `recipe`, a bundled name or a YAML file, under `key=value` overrides and keyword settings."""
    loaded = Recipe.load(recipe, overrides, settings)
    name = Path(recipe).stem if Path(recipe).is_file() else str(recipe).replace("/", "-")
    return run_recipe(loaded, loaded.output or Path("runs", name).absolute())


def run_recipe(recipe: Recipe, folder: Path) -> Run:
    graph = Graph(recipe)
    check_output(folder, recipe.plugin.submission_name)
    recipe.runtime.torch_device()
    data = TrainingData(graph)
    test = data.read_test()
    graph, problems = pin_models(graph)
    if problems:
        raise problems[0]

    fitting = Fitting(graph, data, Cache(recipe.cache))
    validations = {}
    try:
        for name in graph.rankers:
            validations[name] = validate(fitting, name)
            say(f"{name}: validation {recipe.plugin.metric} {validations[name].metric:.4f}")
            if test and name in graph.predictors:
                fitting.scoring.folder(name, test)
        return _save(fitting, test, validations, folder)
    finally:
        fitting.scoring.release()


def _choose(graph: Graph, validations: dict[str, Validation]) -> str:
    """The stage to submit. A later stage that made the ranking worse is passed over."""
    choices = [name for name in graph.predictors if name in validations]
    with_prior = [
        name for name in choices if any(graph.stages[each].overrules_validation for each in graph.cascade(name))
    ]
    best = max(reversed(with_prior or choices), key=lambda name: validations[name].metric)
    return graph.recipe.until or graph.recipe.submit or best


def _save(fitting: Fitting, test: Part | None, validations: dict[str, Validation], folder: Path) -> Run:
    graph, recipe, scoring = fitting.graph, fitting.graph.recipe, fitting.scoring
    submitted = _choose(graph, validations)
    models = {name: [model.folder() for model in fitting.final_models(name)] for name in graph.predictors}
    metrics = _metrics(fitting, validations, submitted)
    manifest = {
        "rankstack": version("rankstack"),
        "recipe": recipe.values(),
        "submitted": submitted,
        "backbones": {name: each.fingerprint() for name in models if (each := graph.stages[name].backbone)},
        "models": {name: len(folders) for name, folders in models.items()},
    }
    name = recipe.plugin.submission_name
    with writing_run(folder, manifest) as staging:
        if test:
            write_submission(recipe.plugin, scoring.scores(submitted, test), recipe.data_path, staging / name)
        write_json(staging / "metrics.json", metrics)
        config = yaml.safe_dump(layering.escaped(recipe.values()), sort_keys=False, allow_unicode=True)
        (staging / "config.yaml").write_text(config, encoding="utf-8")
        folds = [part.data.queries[["id"]].assign(fold=part.fold) for part in fitting.data.folds]
        pd.concat(folds).rename(columns={"id": "query_id"}).to_csv(staging / "folds.csv", index=False)
        for stage, folders in models.items():
            for number, source in enumerate(folders):
                shutil.copytree(source, staging / "models" / stage / str(number))
        for stage in graph.order:
            for number, model in enumerate(fitting.fold_models(stage) if graph.stages[stage].makes == "rows" else ()):
                _write_table(
                    pd.read_parquet(model.folder() / ROWS), staging / "generated" / stage / f"{number}.parquet"
                )
        for field, texts in fitting.data.item_text.items():
            _write_table(texts.to_frame("text"), staging / "item_text" / f"{field}.parquet")
        for stage, validation in validations.items():
            _write_table(validation.units.reset_index(drop=True), staging / "validation" / f"{stage}.parquet")
            parts = [fitting.data.folds[fold] for fold in graph.reported_folds]
            _write_scores(fitting, stage, parts, staging / "scores" / stage / "validation")
            if test and stage in models:
                _write_scores(fitting, stage, [test], staging / "scores" / stage / TEST)
    return Run(folder, folder / name if test else None, metrics)


def _write_scores(fitting: Fitting, stage: str, parts: list[Part], folder: Path) -> None:
    shards = ((part.fold, *scored) for part in parts for scored in fitting.scoring.scores(stage, part))
    for number, (fold, data, scores) in enumerate(shards):
        if len(scores.pairs):
            table = with_ids(data, scores)
            _write_table(table if fold is None else table.assign(fold=fold), folder / f"{number:05}.parquet")


def _write_table(table: pd.DataFrame, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_parquet(path)


def _metrics(fitting: Fitting, validations: dict[str, Validation], submitted: str) -> dict[str, Any]:
    graph, recipe = fitting.graph, fitting.graph.recipe
    parts = [fitting.data.folds[fold] for fold in graph.reported_folds]
    stages = {}
    for name in graph.order:
        # Looking at a model also counts its time, where only its cached scores were needed.
        folders = [model.folder() for model in fitting.fold_models(name) if fitting.cache.has(model.key)]
        reports = [read_json(folder / REPORT) for folder in folders if (folder / REPORT).is_file()]
        uses = [use for use in fitting.cache.uses.values() if use.stage == name]
        stages[name] = {
            "kind": graph.stages[name].config.kind,
            **(validations[name].figures(recipe.unseen_share) if name in validations else {}),
            **({"reports": reports} if reports else {}),
            "seconds": sum(use.seconds for use in uses),
            "training_seconds": sum(use.seconds for use in uses if use.purpose == TRAINING),
            "test_seconds": sum(use.seconds for use in uses if use.purpose == TEST),
            "trained": any(use.computed for use in uses if use.purpose == TRAINING),
            "cached": not any(use.computed for use in uses),
        }
    return {
        "task": recipe.task["name"],
        "metric": recipe.plugin.metric,
        "folds": graph.reported_folds,
        "queries": sum(len(part.data.queries) for part in parts),
        "validation_key": digest([(part.key, part.label_key) for part in parts]),
        "submitted": submitted,
        "stages": stages,
    }
