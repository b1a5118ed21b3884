"""Writes a finished run's submission, figures, models and scores into its folder."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from rankstack.artifacts.metrics import run_metrics
from rankstack.artifacts.saved_run import (
    CATALOGUE,
    COMBINATION,
    EXACT_FOLDS,
    FOLDS,
    METRICS,
    with_own_code,
    writing_run,
)
from rankstack.artifacts.submission import id_columns, write_submission
from rankstack.core.data import SIDES
from rankstack.core.files import copy_files, write_json
from rankstack.core.spreadsheets import write_csv
from rankstack.pipeline.datasets import TEST, Part
from rankstack.pipeline.fit import Fitting
from rankstack.pipeline.indexes import build_indexes
from rankstack.pipeline.validate import Validation
from rankstack.recipes import loader
from rankstack.stages.base import ROWS


def record(
    fitting: Fitting,
    test: Part | None,
    validations: dict[str, Validation],
    submitted: str,
    folder: Path,
    inputs: Sequence[Path],
) -> dict[str, Any]:
    """Returns what it wrote to metrics.json."""
    graph, recipe = fitting.graph, fitting.graph.recipe
    models = {name: [model.folder() for model in fitting.final_models(name)] for name in graph.predictors}
    entries = [  # of the cache, with their places in the run
        (f"models/{name}/{number}", source)
        for name, folders in models.items()
        for sources in (folders, build_indexes(fitting, name, test))
        for number, source in enumerate(sources)
    ]
    metrics = run_metrics(fitting, test, validations, submitted)
    values, code = with_own_code(recipe.values())
    manifest = {
        "rankstack": version("rankstack"),
        "recipe": values,
        "submitted": submitted,
        "numbers": {side: list(fitting.data.example.numbers(side)) for side in SIDES},
        "backbones": {name: each.fingerprint() for name in models if (each := graph.stages[name].backbone)},
        "models": {name: len(folders) for name, folders in models.items()},
        "inputs": list(map(str, inputs)),
        "checksums": {
            f"{place}/{file}": checksum
            for place, source in entries
            for file, checksum in fitting.cache.checksums(source).items()
        },
    }
    with writing_run(folder, manifest) as staging:
        write_json(staging / METRICS, metrics)
        config = yaml.safe_dump(loader.escaped(values), sort_keys=False, allow_unicode=True)
        (staging / "config.yaml").write_text(config, encoding="utf-8")
        _write_data(fitting, staging)
        copy_files(code, staging)
        for place, source in entries:
            shutil.copytree(source, staging / place, dirs_exist_ok=True)
        for name in models:
            if graph.applied[name].weighs:
                write_json(staging / "models" / name / COMBINATION, asdict(fitting.combinations.final(name)))
        validated = fitting.validated
        for name, validation in validations.items():
            _write_table(validation.units.reset_index(drop=True), staging / "validation" / f"{name}.parquet")
            write_json(staging / "validation" / f"{name}.worst.json", validation.worst)
            _write_scores(fitting, name, validated, staging / "scores" / name / "validation")
        if test:
            for name in filter(models.__contains__, graph.rankers):
                _write_scores(fitting, name, [test], staging / "scores" / name / TEST)
            task, scored = recipe.plugin, fitting.scoring.scores(submitted, test)
            write_submission(task, scored, recipe.data_path, staging / task.submission_name)
    return metrics


def _write_data(fitting: Fitting, folder: Path) -> None:
    """The catalogue, and what the run added to the task's data: folds, item text and generated rows."""
    parts = [part.data.queries[["id"]].assign(fold=part.fold) for part in fitting.data.folds]
    folds = pd.concat(parts, ignore_index=True).rename(columns={"id": "query_id"})
    write_csv(folds, folder / FOLDS)
    _write_table(folds, folder / EXACT_FOLDS)
    if (data := fitting.data.example).shared:
        items = data.items[["id", *data.fields("item")]]
        by_id = np.lexsort((items["id"], items["id"].str.len()))  # d2 before d10
        _write_table(items.iloc[by_id].reset_index(drop=True), folder / CATALOGUE)
    for field, texts in fitting.data.item_text.items():
        _write_table(texts.to_frame("text"), folder / "item_text" / f"{field}.parquet")
    for name in fitting.graph.order:
        if name in fitting.graph.row_makers:
            for number, model in enumerate(fitting.fold_models(name)):
                _write_table(pd.read_parquet(model.folder() / ROWS), folder / "generated" / name / f"{number}.parquet")


def _write_scores(fitting: Fitting, stage: str, parts: list[Part], folder: Path) -> None:
    shards = ((part.fold, *scored) for part in parts for scored in fitting.scoring.scores(stage, part))
    for number, (fold, data, scores) in enumerate(shards):
        if len(scores.pairs):
            table = pd.DataFrame(id_columns(data, scores))
            _write_table(table if fold is None else table.assign(fold=fold), folder / f"{number:05}.parquet")


def _write_table(table: pd.DataFrame, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_parquet(path)
