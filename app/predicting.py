"""`predict`: write a submission for new data with a saved run."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack import display, layering
from rankstack.cache import Cache
from rankstack.core.errors import UserError
from rankstack.core.task import Task
from rankstack.graph import Graph
from rankstack.parts import read_test
from rankstack.recipe import about
from rankstack.saved_run import SavedRun
from rankstack.scoring import Fitted, Scoring
from rankstack.submission import write_submission


@dataclass(frozen=True)
class Prediction:
    path: Path
    submission: pd.DataFrame
    seconds: dict[str, float]  # by stage

    def __str__(self) -> str:
        rows = [{"stage": name, "time": display.duration(seconds)} for name, seconds in self.seconds.items()]
        return f"{display.table(rows)}\n\nWrote {self.path}"


def predict(run: str | Path, *overrides: str, output: str | Path | None = None, **settings: Any) -> Prediction:
    """Score `data=` with the run in the folder `run`. Overrides may change anything that needs no training."""
    saved = SavedRun(run)
    recipe = saved.recipe(layering.read_overrides(overrides, settings))
    graph, task, source = Graph(recipe), recipe.plugin, recipe.data_path
    path = _output(output or recipe.output, source, task)
    cascade = graph.predictors
    models = {
        name: [Fitted(f"{name}/{folder.name}", folder.absolute) for folder in saved.model_folders(name)]
        for name in cascade
    }
    for name in cascade:
        with about(f"stages.{name}"):
            if backbone := graph.stages[name].backbone:
                backbone.check_extras()
                saved.check_backbone(name, backbone)
    test = read_test(task, source, saved.item_text())

    with tempfile.TemporaryDirectory(prefix="rankstack-") as scratch:
        scoring = Scoring(graph, Cache(Path(scratch)), lambda name, _: models[name])
        try:
            submission = write_submission(task, scoring.scores(cascade[-1], test), source, path)
        finally:
            scoring.release()
    uses = scoring.cache.uses.values()
    return Prediction(
        path, submission, {name: sum(use.seconds for use in uses if use.stage == name) for name in cascade}
    )


def _output(named: str | Path | None, source: Path, task: Task[Any]) -> Path:
    """The file to write, checked now and not after hours of scoring."""
    path = Path(named or task.submission_name)
    task.check_output(source, path.name)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the file to write.")
    if path.exists():
        if path.samefile(source) or (
            path.resolve().is_relative_to(source.resolve()) and path.name != task.submission_name
        ):
            raise UserError(f"{path} is part of the input, which is never overwritten. Name another file.")
        if not named:
            raise UserError(f"{path} exists. To replace it, name it with -o.")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()
    return path
