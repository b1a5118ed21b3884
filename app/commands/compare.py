"""`compare`: one table for finished runs, or for all the cells of a study, and a report on them."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack.artifacts.saved_run import SavedRun
from rankstack.commands.run import run_recipe
from rankstack.core.errors import UserError, unknown
from rankstack.core.files import StrPath, as_paths, digest
from rankstack.core.progress import say
from rankstack.distributed.child import Child
from rankstack.recipes import loader
from rankstack.recipes.graph import Graph
from rankstack.recipes.loader import Values
from rankstack.recipes.schema import Recipe
from rankstack.recipes.study import Study
from rankstack.reports import tables
from rankstack.reports.comparison import System, check_comparable, of_runs, tabulate
from rankstack.reports.display import Block, Displayed


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    table: pd.DataFrame  # a row for each system on each task
    stages: pd.DataFrame | None  # for one run alone, a row for each stage, which is then what is shown and written
    systems: list[System]
    failures: dict[str, str]  # why, by cell
    written: list[Path]

    @property
    def shown(self) -> pd.DataFrame:
        return self.table if self.stages is None else self.stages

    def blocks(self) -> list[Block]:
        failures = [f"FAILED {cell}: {cause}" for cell, cause in self.failures.items()]
        written = [f"Wrote {', '.join(map(str, self.written))}"] if self.written else []
        return [tables.readable(self.shown), *tables.notes(self.shown), *failures, *written]


def compare(
    *arguments: StrPath,
    output: str | Path | Sequence[str | Path] = (),
    folder: str | Path | None = None,
    **settings: Any,
) -> Comparison:
    """Set finished runs, or the stages of one, against each other; or run what one study lacks.

    Args:
        arguments: Runs' folders, or one study. Those with `=` are overrides, as are `settings`.
        output: Files to write: .html, .csv or .md.
        folder: Where a study keeps its runs and its table.
    """
    sources, values = loader.split_arguments(arguments, settings)
    outputs = as_paths(output)
    for path in outputs:
        tables.check_output(path)
    if not sources:
        raise UserError("name a study, or the folders of some runs.")

    failures: dict[str, str] = {}
    by_stage: list[System] = []
    if len(sources) == 1 and not sources[0].is_dir():
        study = Study.load(sources[0], values | ({"output": str(folder)} if folder else {}))
        own = [study.folder / "comparison.csv", study.folder / "comparison.md"]
        for path in own:
            tables.check_output(path)
        (systems, failures), baseline = _run_study(study), study.config.baseline
        outputs += own
    else:
        baseline = values.pop("baseline", None)
        if values:
            raise UserError(f"{min(values)}: finished runs take only baseline=NAME.")
        systems = of_runs(sources)
        by_stage = systems[0].by_stage() if len(systems) == 1 else []
        if baseline is not None and str(baseline) not in (names := [each.name for each in by_stage or systems]):
            raise unknown("baseline", str(baseline), names)
    baseline = None if baseline is None else str(baseline)
    table, stages = tabulate(systems, baseline), tabulate(by_stage, baseline) if by_stage else None
    comparison = Comparison(table, stages, systems, failures, outputs)
    for path in outputs:
        tables.write(path, comparison.shown, systems, failures)
    return comparison


def _run_study(study: Study) -> tuple[list[System], dict[str, str]]:
    """Each cell gets a process of its own, so that its peak memory is its own, and so is any crash."""
    runs: dict[tuple[str, str], list[SavedRun]] = {}
    cells, failures = list(study.cells()), {}
    for number, cell in enumerate(cells, 1):
        say(f"[{number}/{len(cells)}] {cell.title}")
        folder = study.folder.joinpath(*map(_folder_name, (cell.task, cell.system, f"seed {cell.seed}")))
        try:
            Graph(Recipe.layered(cell.values, study.overriding))
            with closing(Child()) as child:
                child.start(_run_cell, cell.values, study.overriding, folder, study.path)
                child.result()
            earlier = [System(*names, seeds) for names, seeds in runs.items() if names[0] == cell.task]
            check_comparable([*earlier, System(cell.task, cell.system, [SavedRun(folder)])])
            runs.setdefault((cell.task, cell.system), []).append(SavedRun(folder))
        except (UserError, RuntimeError, OSError) as error:
            failures[cell.title] = str(error)
            say(f"FAILED {cell.title}: {error}")
    if not runs:
        raise UserError(f"every cell failed. The first, {cells[0].title}: {failures[cells[0].title]}")
    return [System(task, name, seeds) for (task, name), seeds in runs.items()], failures


def _run_cell(values: Values, overrides: Values, folder: Path, source: Path) -> None:
    run_recipe(Recipe.layered(values, overrides), folder, source)


def _folder_name(name: str) -> str:
    plain = name.replace(" / ", "--").replace("seed ", "seed-")
    return plain if re.fullmatch(r"\w[\w.-]*", plain) else re.sub(r"\W+", "-", f"{plain} {digest(name)[:6]}")
