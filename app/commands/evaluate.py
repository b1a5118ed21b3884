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
    units: str  # what those are, such as queries
    submitted: list[str]  # the rows that the runs submitted
    written: list[Path]

    def blocks(self) -> list[Block]:
        notes = [f"Measured on {self.per_query['id'].nunique():,} labelled {self.units}."]
        notes += evaluation.notes(self.table, self.metrics[0])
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
    paths = [Path(path).expanduser() if path else None for path in (output, per_query)]
    if output and per_query and Path(output).resolve() == Path(per_query).resolve():
        raise UserError(f"{output} can't hold both tables. Name two files.")
    for path, opening in zip(paths, (TABLE_OPENING, PER_QUERY_OPENING), strict=True):
        if path:
            tables.check_output(path, opening)

    runs = {path: SavedRun(path, trusted=config.trust_remote_code) for path in sources if path.is_dir()}
    wanted, systems, submitted = [metrics] if isinstance(metrics, str) else metrics, {}, []
    with _as_file(labels) as file:
        task = _task_of(list(runs.values()), file, config.task)
        for source, name in zip(sources, short_names(sources), strict=True):
            if run := runs.get(source):
                prefix = f"{name}:" if len(sources) > 1 else ""
                for stage, rows in stage_submissions(run, run.task(config.task), config.data):
                    systems[prefix + stage] = _measure(task, source, rows, file, wanted)
                submitted.append(prefix + run.manifest["submitted"])
            else:
                systems[name] = _measure(task, source, task.read_submission(source), file, wanted)

    baseline = config.baseline or next(iter(systems))
    if baseline not in systems:
        raise unknown("baseline", baseline, systems)
    names = evaluation.metrics_of(systems[baseline])
    table = evaluation.tabulate(systems, baseline)
    units = pd.concat(systems, names=["system"])[[*names, "weight"]].reset_index()
    for path, rows in zip(paths, (table, units), strict=True):
        if path:
            tables.save_csv(rows, path)
    return Evaluation(table, units, names, task.units, submitted, [path for path in paths if path])


def _measure(task: Task[Any], source: Path, rows: pd.DataFrame, labels: Path, metrics: Sequence[str]) -> pd.DataFrame:
    with error_context(str(source)):
        units = evaluation.completed(task.evaluate(rows, labels, metrics))
        if units.empty:
            raise UserError(f"{labels} holds no labels.")
        if units["missing"].all():
            raise UserError(f"it ranks none of the queries that {labels} labels. Are these the test's labels?")
    return units


def _task_of(runs: list[SavedRun], labels: Path, settings: dict[str, Any]) -> Task[Any]:
    """That of the runs, or else the one that is named, or else the one whose labels these are."""
    if tasks := [run.task(settings) for run in runs]:
        if len(set(map(type, tasks))) > 1:
            raise UserError("the runs are of different tasks, and one file of labels serves one.")
        return tasks[0]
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
