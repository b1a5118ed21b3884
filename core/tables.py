"""The one reader for users' tables: CSV as people save it, Parquet and JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

from rankstack.core.errors import UserError
from rankstack.core.files import read_text

MAX_CELL_CHARACTERS = 10_000_000
DELIMITERS = ",;\t"
MAX_TITLE_ROWS = 30


@dataclass(frozen=True)
class Table:
    """Rows indexed by their row number in the file. Cells are text, empty where missing: `NA` stays `NA`."""

    path: Path
    rows: pd.DataFrame

    def fail(self, row: int, problem: str) -> NoReturn:
        raise UserError(f"{self.path}, row {row}: {problem}")

    def refuse(self, bad: pd.Series, column: str, problem: str) -> None:
        """Stop at the first row where `bad` holds, quoting its cell in `column`."""
        if bad.any():
            row = bad.idxmax()
            self.fail(row, f"{column} {str(self.rows.at[row, column])[:60]!r} {problem}")

    def ids(self, column: str, *, unique: bool = False, optional: bool = False) -> pd.Series:
        """A column of identifiers. Spreadsheets and pandas write 12 as 12.0, so both read as `12`."""
        ids = self.rows[column].astype(str).str.strip().str.replace(r"^(\d+)(?:\.0+|,00?)$", r"\1", regex=True)
        if not optional:
            self.refuse(ids == "", column, "is empty. Fill it in or remove the row.")
        if unique:
            self.refuse(ids.duplicated(), column, "appears twice. Remove or renumber one of the rows.")
        return ids

    def numbers(self, column: str, *, optional: bool = False) -> pd.Series:
        values = pd.to_numeric(self.rows[column], errors="coerce").astype(float)
        blank = self.rows[column] == ""
        self.refuse(~np.isfinite(values) & ~(blank & optional), column, "is not a number. Write numbers as in 1234.5.")
        return values


def read_table(path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """Read the named columns, whatever their order, case and spacing in the file."""
    if path.suffix.lower() == ".parquet" or path.is_dir():
        found = _read_parquet(path)
    elif path.suffix.lower() in (".jsonl", ".ndjson"):
        found = _read_json_lines(path)
    else:
        found = _read_csv(path, columns)
    return table_of(found, path, columns, optional)


def table_of(found: pd.DataFrame, path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """The same for rows that are in memory. `path` names them in messages."""
    header = [_plain(name) for name in found.columns]
    selected = {}
    for name in (*columns, *optional):
        if header.count(_plain(name)) > 1:
            raise UserError(f"{path}: more than one column is called {name}. Remove or rename the others.")
        if _plain(name) in header:
            selected[name] = as_text(found.iloc[:, header.index(_plain(name))])
        elif name in columns:
            raise UserError(
                f"{path}: no column is called {name}. It has: {', '.join(map(str, found.columns))[:300] or 'none'}."
            )
    table = Table(path, pd.DataFrame(selected, index=found.index))
    for name, cells in selected.items():
        table.refuse(
            cells.str.len() > MAX_CELL_CHARACTERS, name, f"is over the limit of {MAX_CELL_CHARACTERS:,} characters."
        )
    return table


def as_text(cells: pd.Series) -> pd.Series:
    values = cells.to_numpy(object)
    return pd.Series(np.where(pd.isna(values), "", values), cells.index, str).str.normalize("NFC")


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "", str(name)).casefold()


def _read_parquet(path: Path) -> pd.DataFrame:
    if not path.exists():
        raise UserError(f"{path}: no such file.")
    try:
        rows = pd.read_parquet(path, dtype_backend="pyarrow")  # keeps integer ids whole beside missing ones
    except (ValueError, OSError) as error:
        raise UserError(f"{path}: not readable as Parquet ({error}).") from None
    return rows.reset_index(drop=not any(rows.index.names)).set_axis(pd.RangeIndex(1, len(rows) + 1))


def _read_json_lines(path: Path) -> pd.DataFrame:
    records = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                records[number] = json.loads(line, parse_float=str, parse_int=str)
            except json.JSONDecodeError as error:
                raise UserError(f"{path}, row {number}: broken JSON ({error.msg}).") from None
            if not isinstance(records[number], dict):
                raise UserError(f"{path}, row {number}: expected one JSON object a line.")
            records[number] = {name: _whole_characters(value) for name, value in records[number].items()}
    return pd.DataFrame(list(records.values()), index=list(records), dtype=object)


def _whole_characters(value: object) -> object:
    """JSON can hold half an emoji, which UTF-8 can't."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _read_csv(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    text = read_text(path)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = io.StringIO(text)
    delimiter, titles = _find_header(list(islice(lines, MAX_TITLE_ROWS)), columns)
    lines.seek(0)
    reader = csv.reader(islice(lines, titles, None), delimiter=delimiter, strict=True)

    header: list[str] = []
    records = {}
    number = titles
    try:
        for number, cells in enumerate(reader, titles + 1):
            if not header:
                header = cells
            elif any(map(str.strip, cells)):
                if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                    raise UserError(
                        f"{path}, row {number}: {len(cells)} cells under a header of {len(header)}. "
                        "Look for a missing quote, a note among the rows, or a file that was cut short."
                    )
                records[number] = cells[: len(header)]
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: not readable as CSV ({error}). Check its quotes.") from None
    return pd.DataFrame(list(records.values()), index=list(records), columns=header, dtype=object)


def _find_header(lines: list[str], columns: Sequence[str]) -> tuple[str, int]:
    """The delimiter and the line number under which most of the wanted columns appear."""
    wanted = set(map(_plain, columns))

    def matches(choice: tuple[str, int]) -> int:
        delimiter, line = choice
        return len(wanted.intersection(_plain(name.strip(' "\n')) for name in lines[line].split(delimiter)))

    choices = [(delimiter, line) for line in range(len(lines)) for delimiter in DELIMITERS]
    return max(choices, key=matches, default=(",", 0))
