"""The comparison table for people to read, and as files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from rankstack import display
from rankstack.comparing.statistics import CONFIDENCE
from rankstack.comparing.systems import System
from rankstack.core.errors import UserError
from rankstack.core.files import replacing

# How rankstack's own files of each kind open. No other file is overwritten.
OPENINGS = {
    ".csv": b"task,system,stage,metric,",
    ".md": b"| task | system |",
    ".html": b"<!doctype html><!-- rankstack",
}


def readable(table: pd.DataFrame) -> list[dict[str, str]]:
    rows = []
    for row in table.itertuples():
        star = "* " if row.low > 0 or row.high < 0 else ""
        rows.append(
            {
                "task": row.task,
                "system": row.system,
                "metric": row.metric,
                "value": f"{row.value:.4f}" + (f" ± {row.seed_deviation:.4f}" if row.seeds > 1 else ""),
                "difference": "baseline" if pd.isna(row.difference) else f"{star}{row.difference:+.4f}",
                "interval": "" if pd.isna(row.low) else f"{row.low:+.4f} to {row.high:+.4f}",
                "training": display.duration(row.training_seconds),
                "queries/s": f"{row.queries_per_second:,.{0 if row.queries_per_second >= 100 else 1}f}",
                "parameters": f"{row.parameters / 1e6:,.1f} M" if row.parameters else "",
                "peak memory": display.size(row.peak_bytes),
            }
        )
    return rows


def notes(table: pd.DataFrame) -> list[str]:
    found = []
    if count := table["difference"].notna().sum():
        holding = f"The {count} intervals hold together" if count > 1 else "The interval holds"
        method = "by a paired bootstrap over fold groups"
        found.append(f"{holding} with {CONFIDENCE:.0%} confidence, {method}; * leaves out zero.")
    if table["seeds"].max() > 1:
        found.append("± is the standard deviation over seeds.")
    return found


def check_output(path: Path) -> None:
    if (opening := OPENINGS.get(path.suffix.lower())) is None:
        raise UserError(f"{path}: name a file that ends in {', '.join(OPENINGS)}.")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(opening)) != opening:
                raise UserError(f"{path} wasn't written by rankstack. Move it, or name another file.")


def write(path: Path, table: pd.DataFrame, systems: Sequence[System], failures: Mapping[str, str]) -> None:
    match path.suffix.lower():
        case ".csv":
            text = table.map(_not_a_formula).to_csv(index=False, lineterminator="\n")
        case ".md":
            rows = readable(table)
            cells = [list(rows[0]), ["---"] * len(rows[0]), *(map(_not_markup, row.values()) for row in rows)]
            text = "\n\n".join(["\n".join(f"| {' | '.join(line)} |" for line in cells), *notes(table)]) + "\n"
        case _:
            from rankstack.comparing.report import render  # matplotlib takes a second to import

            text = render(readable(table), notes(table), systems, failures)
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _not_a_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def _not_markup(cell: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(cell.split()))
