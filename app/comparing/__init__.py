"""`compare`: one table for finished runs, or for all the cells of a study, and a report on them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack import display, layering
from rankstack.comparing import formats
from rankstack.comparing.study import Study
from rankstack.comparing.systems import System, of_runs, tabulate
from rankstack.core.errors import UserError, unknown
from rankstack.core.files import StrPath


@dataclass(frozen=True)
class Comparison:
    table: pd.DataFrame  # a row for each system on each task
    systems: list[System]
    failures: dict[str, str]  # why, by cell
    written: list[Path]

    def __str__(self) -> str:
        failures = [f"FAILED {cell}: {cause}" for cell, cause in self.failures.items()]
        written = [f"Wrote {', '.join(map(str, self.written))}"] if self.written else []
        return "\n\n".join(
            [display.table(formats.readable(self.table)), *formats.notes(self.table), *failures, *written]
        )


def compare(
    *arguments: StrPath,
    output: str | Path | Sequence[str | Path] = (),
    folder: str | Path | None = None,
    **settings: Any,
) -> Comparison:
    """Compare runs' folders, or run what one study lacks. Arguments with `=` are overrides, as are `settings`.

    `output` names files to write: .html, .csv or .md. A study keeps its runs and its table in `folder`.
    """
    overrides = [each for each in arguments if isinstance(each, str) and "=" in each and not os.path.lexists(each)]
    sources = [Path(each).expanduser() for each in arguments if each not in overrides]
    values = layering.read_overrides(overrides, settings)
    outputs = [Path(each).expanduser() for each in ([output] if isinstance(output, str | Path) else output)]
    for path in outputs:
        formats.check_output(path)
    if not sources:
        raise UserError("name a study, or the folders of some runs.")

    failures: dict[str, str] = {}
    if len(sources) == 1 and not sources[0].is_dir():
        study = Study.load(sources[0], values | ({"output": str(folder)} if folder else {}))
        tables = [study.folder / "comparison.csv", study.folder / "comparison.md"]
        for path in tables:
            formats.check_output(path)
        (systems, failures), baseline = study.run(), study.config.baseline
        outputs += tables
    else:
        baseline = values.pop("baseline", None)
        if values:
            raise UserError(f"{min(values)}: finished runs take only baseline=NAME.")
        systems = of_runs(sources)
        if baseline is not None and str(baseline) not in (names := [each.name for each in systems]):
            raise unknown("baseline", str(baseline), names)
    table = tabulate(systems, None if baseline is None else str(baseline))
    for path in outputs:
        formats.write(path, table, systems, failures)
    return Comparison(table, systems, failures, outputs)
