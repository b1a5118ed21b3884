"""`evaluate`: measure runs and submissions against the test's labels. No other command reads those."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack.artifacts.saved_run import SavedRun
from rankstack.artifacts.stage_submissions import stage_submissions
from rankstack.core.errors import UserError, unknown
from rankstack.core.files import StrPath, short_names
from rankstack.core.settings import Location, Settings, parse
from rankstack.core.tables import as_storable
from rankstack.core.task import Task
from rankstack.recipes import loader, registry
from rankstack.recipes.schema import build_task, error_context
from rankstack.reports import evaluation, tables
from rankstack.reports.display import Block, Displayed

TABLE_OPENING, PER_QUERY_OPENING = {".csv": b"system,baseline,"}, {".csv": b"system,id,"}


class EvaluateConfig(Settings):
    baseline: str | None = None
    """The row that the others are compared with, if not the first."""
    task: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    """The task's name, if no run gives it and the labels don't show it; or changes to its settings."""
    data: Location | None = None
    """Where a run's test data has moved to. Only a task with no shared catalogue needs it."""
    trust_remote_code: bool = False
    """Run the Python file of a run's own task."""


@dataclass(frozen=True, repr=False)
class Evaluation(Displayed):
    table: pd.DataFrame  # a row for each submission, and for each stage of each run
    per_query: pd.DataFrame  # a row for each of those and each labelled query, or other unit of the metric
    metrics: list[str]  # columns of both. Rows are compared by the first
    submitted: list[str]  # the rows that the runs submitted
    written: list[Path]

    def blocks(self) -> list[Block]:
        notes = evaluation.notes(self.table, self.metrics[0], self.per_query["id"].nunique())
        notes += [f"Submitted: {', '.join(self.submitted)}."] if self.submitted else []
        notes += [f"Wrote {', '.join(map(str, self.written))}"] if self.written else []
        return [evaluation.readable(self.table, self.metrics), "\n".join(notes)]


def evaluate(
    *arguments: StrPath,
    labels: StrPath | pd.DataFrame,
    metrics: str | Sequence[str] = (),
    output: StrPath | None = None,
    per_query: StrPath | None = None,
    **settings: Any,
) -> Evaluation:
    """Measure each stage of some runs, or submissions from anywhere, on labelled test data.

    Args:
        arguments: Runs' folders and submissions' files. Those with `=` are settings.
        labels: The test's qrels or labels; for a competition, a submission with the right answers.
        metrics: Such as `MAP@1000`, in place of the task's. Rows are compared by the first.
        output: A .csv file for the table.
        per_query: A .csv file for each query's values.
        settings: Any of `EvaluateConfig`, such as `baseline="lexical"`.
    """
    sources, values = loader.split_arguments(arguments, settings)
    config = parse(EvaluateConfig, values)
    if not sources:
        raise UserError("name the folder of a run, or a submission's file.")
    paths = [path and Path(path).expanduser() for path in (output, per_query)]
    if output and per_query and Path(output).resolve() == Path(per_query).resolve():
        raise UserError(f"{output} can't hold both tables. Name two files.")
    for path, opening in zip(paths, (TABLE_OPENING, PER_QUERY_OPENING), strict=True):
        if path:
            tables.check_output(path, opening)

    with _as_file(labels) as file:
        systems, submitted = _measure(sources, file, [metrics] if isinstance(metrics, str) else metrics, config)
    baseline = config.baseline or next(iter(systems))
    if baseline not in systems:
        raise unknown("baseline", baseline, systems)
    names = evaluation.metrics_of(systems[baseline])
    table = evaluation.tabulate(systems, baseline)
    units = pd.concat(systems, names=["system"])[[*names, "weight"]].reset_index()
    for path, rows in zip(paths, (table, units), strict=True):
        if path:
            tables.save_csv(rows, path)
    return Evaluation(table, units, names, submitted, [path for path in paths if path])


def _measure(
    sources: list[Path], labels: Path, metrics: Sequence[str], config: EvaluateConfig
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Each system's units by its name, and the names of the stages that were submitted."""
    runs = {path: SavedRun(path, trusted=config.trust_remote_code) for path in sources if path.is_dir()}
    tasks = {path: run.task(config.task) for path, run in runs.items()}
    if len({type(task) for task in tasks.values()}) > 1:
        raise UserError("the runs are of different tasks, and one file of labels serves one.")
    judge = next(iter(tasks.values()), None) or _task_of(labels, config.task)

    systems, submitted = {}, []
    for path, name in zip(sources, short_names(sources), strict=True):
        if run := runs.get(path):
            prefix = f"{name}:" if len(sources) > 1 else ""
            submissions = ((prefix + stage, rows) for stage, rows in stage_submissions(run, tasks[path], config.data))
            submitted.append(prefix + run.manifest["submitted"])
        else:
            submissions = ((name, judge.read_submission(file)) for file in [path])
        for system, rows in submissions:
            with error_context(str(path)):
                systems[system] = units = evaluation.completed(judge.evaluate(rows, labels, metrics))
                if units.empty:
                    raise UserError(f"{labels} holds no labels.")
                if units["missing"].all():
                    raise UserError(f"it ranks none of the queries that {labels} labels. Are these the test's labels?")
    return systems, submitted


def _task_of(labels: Path, settings: dict[str, Any]) -> Task[Any]:
    if "name" in settings:
        return build_task(settings)
    names = sorted(registry.names("tasks"))
    found = [name for name in names if registry.task_class(name).recognises(labels)]
    if len(found) != 1:
        raise UserError(f"{labels} doesn't show its task. Add task=NAME, which is one of: {', '.join(found or names)}.")
    return build_task(settings | {"name": found[0]})


@contextmanager
def _as_file(labels: StrPath | pd.DataFrame) -> Iterator[Path]:
    if not isinstance(labels, pd.DataFrame):
        if not (path := Path(labels).expanduser()).exists():
            raise UserError(f"{path}: no such file.")
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="rankstack-") as folder:
        as_storable(labels, "labels").to_parquet(path := Path(folder, "labels.parquet"))
        yield path
