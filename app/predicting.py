"""`predict`: write a submission for new data with a saved run."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack import display, layering
from rankstack.cache import Cache
from rankstack.core.errors import UserError
from rankstack.external import with_item_text
from rankstack.graph import Graph
from rankstack.parts import TEST, Part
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
    path = Path(output or recipe.output or task.submission_name)
    _check_output(path, source, task.submission_name)
    cascade = graph.cascade(graph.last)
    models = {
        name: [Fitted(f"{name}/{folder.name}", folder.absolute) for folder in saved.model_folders(name)]
        for name in cascade
    }
    for name in cascade:
        with about(f"stages.{name}"):
            if backbone := graph.stages[name].backbone:
                backbone.check_extras()
    test = Part.of(TEST, with_item_text(task.read_test(source), saved.item_text()))

    with tempfile.TemporaryDirectory(prefix="rankstack-") as scratch:
        scoring = Scoring(graph, Cache(Path(scratch)), lambda name, _: models[name])
        try:
            submission = write_submission(task, scoring.scores(graph.last, test), source, path)
        finally:
            scoring.release()
    uses = scoring.cache.uses.values()
    return Prediction(
        path, submission, {name: sum(use.seconds for use in uses if use.stage == name) for name in cascade}
    )


def _check_output(path: Path, source: Path, usual_name: str) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name the file to write.")
    among_inputs = path.resolve().is_relative_to(source.resolve()) and path.name != usual_name
    if path.exists() and (among_inputs or path.samefile(source)):
        raise UserError(f"{path} is part of the input, which is never overwritten. Name another file.")
