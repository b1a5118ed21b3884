"""`predict`: write a submission for new data with a saved run."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import Field, PositiveInt

from rankstack.artifacts.protected_files import first_among, inputs_of, listing
from rankstack.artifacts.saved_run import TRUST, SavedRun, belongs_to_a_run
from rankstack.artifacts.submission import write_submission
from rankstack.core.errors import UserError
from rankstack.core.files import StrPath, check_writable
from rankstack.core.progress import say
from rankstack.core.settings import Duration, Settings
from rankstack.core.units import human_duration
from rankstack.distributed.child import OutOfTimeError
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.datasets import TEST, Part, read_test
from rankstack.pipeline.deadline import DeadlineScoring
from rankstack.pipeline.score import Scoring
from rankstack.recipes import external_sets, loader
from rankstack.recipes.schema import Recipe
from rankstack.reports.display import Block, Displayed


class PredictConfig(Settings):
    time_budget: Annotated[Duration, Field(gt=0)] | None = None
    """Such as `9h` or `40min`. Rerankers stop in time, and the file is replaced as each stage improves on it."""
    rehearse: PositiveInt | None = None
    """Score about this many training queries in place of the test set, to see how long a hidden one would take."""
    trust_remote_code: bool = False
    """Run the Python files that the run's recipe named, of which it holds copies. `load` and `export` take it too."""


@dataclass(frozen=True, repr=False)
class Prediction(Displayed):
    path: Path
    submission: pd.DataFrame
    seconds: dict[str, float]  # of each stage that ran
    reranked: dict[str, int]  # how many queries each reranker rescored
    queries: int
    stage: str  # whose ranking was written

    def blocks(self) -> list[Block]:
        shares = {name: f"{count:,} ({count / max(self.queries, 1):.0%})" for name, count in self.reranked.items()}
        rows = [
            {"stage": name, "time": human_duration(seconds), "reranked": shares.get(name)}
            for name, seconds in self.seconds.items()
        ]
        return [rows, f"Wrote {self.path} from '{self.stage}', for {self.queries:,} queries."]


def predict(
    run: StrPath, *overrides: str, output: str | Path | None = None, started: float | None = None, **settings: Any
) -> Prediction:
    """Write a submission for new data.

    Args:
        run: The folder of a run or a bundle.
        overrides, settings: `data`, any of `PredictConfig`, and any of the recipe's that need no training.
        output: The file to write, if not the task's usual one in the working folder.
        started: When a `time_budget` began, on the monotonic clock, if not at this call.
    """
    started = started or time.monotonic()
    config, others, settings = loader.take_own(PredictConfig, overrides, settings)
    saved, values = SavedRun(run), loader.read_overrides(others, settings)
    graph = saved.open(values | {TRUST: config.trust_remote_code})
    task, source = graph.recipe.plugin, graph.recipe.data_path
    path = _output(output or graph.recipe.output, saved, graph.recipe, rehearsing=bool(config.rehearse))
    if config.rehearse:
        rows = external_sets.with_item_text(task.read_train(source), saved.item_text()).without_labels()
        test = Part.of(TEST, rows.select(rows.sample(config.rehearse)))
    else:
        test = read_test(task, source, saved.item_text())

    budget, stage = config.time_budget, graph.predictors[-1]
    metrics = saved.metrics() if budget else {}
    with (
        Cache.temporary() as cache,
        DeadlineScoring(graph, cache, saved, metrics, started, budget)
        if budget
        else Scoring(graph, cache, saved) as scoring,
    ):

        def write(name: str) -> pd.DataFrame:
            return write_submission(task, scoring.scores(name, test), source, path)

        if isinstance(scoring, DeadlineScoring):
            stage, submission = _improve_until_the_deadline(scoring, test, metrics, write)
        else:
            submission = write(stage)
        finished = [name for name in cache.seconds() if scoring.has(name, test)]
        reranked = {name: _rescored(scoring, name, test) for name in finished if name in graph.rerankers}
    return Prediction(path, submission, cache.seconds(), reranked, len(test.data.queries), stage)


def _improve_until_the_deadline(
    scoring: DeadlineScoring, test: Part, metrics: dict[str, Any], write: Callable[[str], pd.DataFrame]
) -> tuple[str, pd.DataFrame]:
    """The last stage replaces the file, and so does an earlier one that validated at least as well as it holds.

    A stage that fails costs only those that depend on it. Its error is raised once the others have run.
    """
    graph, best, submission = scoring.graph, float("-inf"), None
    failures: dict[str, Exception] = {}
    for name in graph.soonest_first():
        if name not in scoring.order:  # a failure has cost it
            continue
        try:
            scoring.outputs(name, test)
        except OutOfTimeError:
            say(f"{name}: the time budget ran out")
            break
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which may hold its model, on a GPU that the next stage needs
            failures[name], lost = error, ", ".join(scoring.give_up(name))
            say(f"STAGE '{name}' FAILED: {error}" + (lost and f"\nSkipping what depends on it: {lost}."))
            continue
        metric = metrics["stages"][name].get("metric", 0)  # a run with no labels has none, so the later stage wins
        idle = name in graph.rerankers and len(scoring.missed[name]) > 0 and not _rescored(scoring, name, test)
        if name in graph.rankers and not idle and (metric >= best or name == graph.predictors[-1]):
            began = time.monotonic()
            submission, scoring.submitted, best = write(name), name, metric
            scoring.writing_seconds = time.monotonic() - began
            say(f"{name}: wrote the submission, with {human_duration(max(scoring.end - began, 0))} to spare")
    if failures:
        if scoring.submitted:
            say(f"{', '.join(failures)} failed. The submission from '{scoring.submitted}' stays in place.")
        raise next(iter(failures.values()))
    assert scoring.submitted, "the first ranking has no deadline"
    return scoring.submitted, submission


def _rescored(scoring: Scoring, name: str, test: Part) -> int:
    missed = len(scoring.missed[name]) if isinstance(scoring, DeadlineScoring) else 0
    scores = (each for _, each in scoring.scores(name, test))
    return scoring.graph.rerankers[name].count_reranked(scores, reached=len(test.data.queries) - missed)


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
