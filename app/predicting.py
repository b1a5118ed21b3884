"""`predict`: write a submission for new data with a saved run."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import Field, PositiveInt

from rankstack import display, external, layering
from rankstack.cache import Cache
from rankstack.child import OutOfTimeError
from rankstack.core.errors import UserError
from rankstack.core.files import StrPath, check_writable
from rankstack.core.progress import say
from rankstack.core.settings import Duration, Settings, parse
from rankstack.inputs import first_among, inputs_of, listing
from rankstack.pacing import PacedScoring
from rankstack.parts import TEST, Part, read_test
from rankstack.recipe import Recipe
from rankstack.saved_run import SavedRun, belongs_to_a_run
from rankstack.scoring import Scoring
from rankstack.submission import write_submission


class PredictConfig(Settings):
    time_budget: Annotated[Duration, Field(gt=0)] | None = None
    """Such as `9h` or `40min`. Rerankers stop in time, and the file is replaced as each stage improves on it."""
    rehearse: PositiveInt | None = None
    """Score about this many training queries in place of the test set, to see how long a hidden one would take."""


@dataclass(frozen=True)
class Prediction:
    path: Path
    submission: pd.DataFrame
    seconds: dict[str, float]  # of each stage that ran
    reranked: dict[str, int]  # how many queries each reranker rescored
    queries: int
    stage: str  # whose ranking was written

    def __str__(self) -> str:
        shares = {name: f"{count:,} ({count / max(self.queries, 1):.0%})" for name, count in self.reranked.items()}
        rows = [
            {"stage": name, "time": display.duration(seconds), "reranked": shares.get(name)}
            for name, seconds in self.seconds.items()
        ]
        return f"{display.table(rows)}\n\nWrote {self.path} from '{self.stage}', for {self.queries:,} queries."


def predict(
    run: StrPath, *overrides: str, output: str | Path | None = None, started: float | None = None, **settings: Any
) -> Prediction:
    """Score `data=` with a run or a bundle. Overrides may change anything that needs no training.

    A `time_budget` counts from this call, or from `started` on the monotonic clock.
    """
    started = started or time.monotonic()
    saved, values = SavedRun(run), layering.read_overrides(overrides, settings)
    config = parse(PredictConfig, {key: values.pop(key) for key in PredictConfig.model_fields if key in values})
    graph = saved.open(values)
    task, source = graph.recipe.plugin, graph.recipe.data_path
    path = _output(output or graph.recipe.output, saved, graph.recipe, rehearsing=bool(config.rehearse))
    if config.rehearse:
        rows = external.with_item_text(task.read_train(source), saved.item_text()).without_labels()
        test = Part.of(TEST, rows.select(rows.sample(config.rehearse)))
    else:
        test = read_test(task, source, saved.item_text())

    budget, stage = config.time_budget, graph.predictors[-1]
    with (
        Cache.temporary() as cache,
        PacedScoring(graph, cache, saved.models, started, budget)
        if budget
        else Scoring(graph, cache, saved.models) as scoring,
    ):

        def write(name: str) -> pd.DataFrame:
            return write_submission(task, scoring.scores(name, test), source, path)

        if isinstance(scoring, PacedScoring):
            stage, submission = _improve_until_the_deadline(scoring, test, saved.metrics(), write)
        else:
            submission = write(stage)
        finished = [name for name in cache.seconds() if scoring.has(name, test)]
        reranked = {name: _rescored(scoring, name, test) for name in finished if graph.stages[name].reranks}
    return Prediction(path, submission, cache.seconds(), reranked, len(test.data.queries), stage)


def _improve_until_the_deadline(
    scoring: PacedScoring, test: Part, metrics: dict[str, Any], write: Callable[[str], pd.DataFrame]
) -> tuple[str, pd.DataFrame]:
    """The last stage replaces the file, and so does an earlier one that validated at least as well as it holds."""
    graph, best, submission = scoring.graph, float("-inf"), None
    for name in scoring.order:
        try:
            scoring.folder(name, test)
        except OutOfTimeError:
            say(f"{name}: the time budget ran out")
            break
        except Exception:
            if scoring.submitted:
                say(f"STAGE '{name}' FAILED. The submission from '{scoring.submitted}' stays in place.")
            raise
        stage, metric = graph.stages[name], metrics["stages"][name].get("metric")
        idle = stage.reranks and len(scoring.missed[name]) > 0 and not _rescored(scoring, name, test)
        if metric is not None and not idle and (metric >= best or name == graph.predictors[-1]):
            began = time.monotonic()
            submission, scoring.submitted, best = write(name), name, metric
            scoring.writing_seconds = time.monotonic() - began
            say(f"{name}: wrote the submission, with {display.duration(max(scoring.end - began, 0))} to spare")
    assert scoring.submitted, "the first ranking has no deadline"
    return scoring.submitted, submission


def _rescored(scoring: Scoring, name: str, test: Part) -> int:
    if scoring.graph.stages[name].fuses:  # it may move a query's position, and rescore no item
        return len(test.data.queries) - (len(scoring.missed[name]) if isinstance(scoring, PacedScoring) else 0)
    pairs = (scores.pairs for _, scores in scoring.scores(name, test))
    return sum(table["query"][table["rescored"]].nunique() for table in pairs)


def _output(named: str | Path | None, saved: SavedRun, recipe: Recipe, rehearsing: bool) -> Path:
    """The file to write, checked now and not after hours of scoring."""
    task, source = recipe.plugin, recipe.data_path
    path = Path(named or (f"rehearsal-{task.submission_name}" if rehearsing else task.submission_name)).expanduser()
    task.check_output(source, path.name)
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a folder or a device. Name the file to write.")
    if path.exists():
        if belongs_to_a_run(path):
            raise UserError(f"{path} is part of a saved run, which predict never overwrites. Name another file.")
        if _is_input(path, saved, recipe):
            raise UserError(f"{path} is part of the input, which is never overwritten. Name another file.")
        if not named:
            raise UserError(f"{path} exists. To replace it, name it with -o.")
    check_writable(path.parent, "output")
    return path


def _is_input(path: Path, saved: SavedRun, recipe: Recipe) -> bool:
    """Of this prediction, or of the run's training."""
    name, source = recipe.plugin.submission_name, recipe.data_path
    places = [source, *listing(source, name), *inputs_of(recipe.values(), name), *saved.inputs(name)]
    if recipe.plugin.sample:
        places.append(recipe.plugin.sample)
    is_recipe = path.resolve().suffix in (".yaml", ".yml")  # a run doesn't record its recipe's parents or profile
    return is_recipe or bool(first_among([path], places, name))
