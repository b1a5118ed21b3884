"""The comparison table for people to read, and as files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from rankstack.core.errors import UserError
from rankstack.core.files import check_writable, replacing
from rankstack.core.significance import FEWEST_GROUPS
from rankstack.core.spreadsheets import write_csv
from rankstack.core.units import human_duration, human_size
from rankstack.reports.comparison import System
from rankstack.reports.statistics import CONFIDENCE

# How rankstack's own files of each kind open. No other file is overwritten.
OPENINGS = {
    ".csv": b"task,system,stage,metric,",
    ".md": b"| task | system |",
    ".html": b"<!doctype html><!-- rankstack",
}


def readable(table: pd.DataFrame) -> list[dict[str, str]]:
    rows = []
    for row in table.itertuples():
        rows.append(
            {
                "task": row.task,
                "system": row.system,
                "metric": row.metric,
                "value": f"{row.value:.4f}" + (f" ± {row.seed_deviation:.4f}" if row.seeds > 1 else ""),
                "difference": difference(row.difference, row.low, row.high),
                "interval": row.note if pd.notna(row.note) else bounds(row.low, row.high),
                "training": human_duration(row.training_seconds),
                "queries/s": f"{row.queries_per_second:,.{0 if row.queries_per_second >= 100 else 1}f}",
                "parameters": f"{row.parameters / 1e6:,.1f} M" if row.parameters else "",
                "peak memory": human_size(row.peak_bytes),
            }
        )
    return rows


def difference(value: float, low: float, high: float) -> str:
    return "baseline" if pd.isna(value) else f"{'* ' if low > 0 or high < 0 else ''}{value:+.4f}"


def bounds(low: float, high: float) -> str:
    return "" if pd.isna(low) else f"{low:+.4f} to {high:+.4f}"


def confidence(table: pd.DataFrame) -> str | None:
    if not (count := table["low"].notna().sum()):
        return None
    holding = f"The {count} intervals hold together" if count > 1 else "The interval holds"
    return f"{holding} with {CONFIDENCE:.0%} confidence, by a paired bootstrap over groups; * leaves out zero."


def notes(table: pd.DataFrame) -> list[str]:
    found = list(filter(None, [confidence(table)]))
    for row in table[table["note"].notna()].drop_duplicates("task").itertuples():
        found.append(
            f"{row.task} has too few groups for an interval: by weight, those validated count as "
            f"{row.effective_groups:g}, and it takes {FEWEST_GROUPS}. Validate on more folds or more data."
        )
    if table["seeds"].max() > 1:
        found.append("± is the standard deviation over seeds.")
    return found


def check_output(path: Path, openings: Mapping[str, bytes] = OPENINGS) -> None:
    if (opening := openings.get(path.suffix.lower())) is None:
        raise UserError(f"{path}: name a file that ends in {', '.join(openings)}.")
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(opening)) != opening:
                raise UserError(f"{path} wasn't written by rankstack. Move it, or name another file.")
    check_writable(path.parent, "output")


def write(path: Path, table: pd.DataFrame, systems: Sequence[System], failures: Mapping[str, str]) -> None:
    match path.suffix.lower():
        case ".csv":
            save_csv(table, path)
            return
        case ".md":
            rows = readable(table)
            cells = [list(rows[0]), ["---"] * len(rows[0]), *(map(_not_markup, row.values()) for row in rows)]
            text = "\n\n".join(["\n".join(f"| {' | '.join(line)} |" for line in cells), *notes(table)]) + "\n"
        case _:
            from rankstack.reports.html import render  # matplotlib takes a second to import

            text = render(readable(table), notes(table), systems, failures)
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def save_csv(table: pd.DataFrame, path: Path) -> None:
    with replacing(path) as temporary:
        write_csv(table, temporary)


def _not_markup(cell: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(cell.split()))
