"""The one reader for users' tables: CSV and TSV as people save them, Parquet and JSON Lines."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Final, NoReturn

import numpy as np
import pandas as pd

from rankstack.core.compressed import decompress, inner_name, is_compressed, read_opening, read_unpacked
from rankstack.core.errors import UserError
from rankstack.core.quoting import QUOTED_CELL, is_quoted

MAX_CELL_CHARACTERS = 10_000_000
DELIMITERS = ",;\t"
MAX_TITLE_ROWS = 30
WHOLE_NUMBER = re.compile(r"^(\d+)(?:\.0+|,00?)\Z", re.ASCII)
JSON_LINES = (".jsonl", ".ndjson")


class _Decimal(str):
    """A JSON number with a point, as it was written."""


@dataclass(frozen=True)
class Table:
    """Rows indexed by their row number in the file. Cells are text, empty where missing: `NA` stays `NA`."""

    path: Path
    rows: pd.DataFrame
    cells: Mapping[str, pd.Series] = field(default_factory=dict)  # the same columns, as the file gave them
    typed: bool = True  # whether the file tells strings from numbers, which a CSV doesn't

    def fail(self, row: int, problem: str) -> NoReturn:
        raise UserError(f"{self.path}, row {row}: {problem}")

    def refuse(self, bad: pd.Series, column: str, problem: str) -> None:
        """Stop at the first row where `bad` holds, quoting its cell in `column`."""
        if bad.any():
            row = bad.idxmax()
            self.fail(row, f"{column} {str(self.rows.at[row, column])[:60]!r} {problem}")

    def ids(
        self, column: str, *, unique: bool = False, optional: bool = False, among: Mapping[str, str] | None = None
    ) -> pd.Series:
        """A column of identifiers. A string of JSON, Parquet or a DataFrame stays exactly as it is.

        Spreadsheets and pandas write 12 as 12.0, so as a number or in a CSV that reads as `12`, unless this would
        merge two `unique` ids. `among` maps the spellings of known ids to those ids, and is looked at first.
        """
        written = self.written(column)
        ids = (
            as_ids(self._cells(column))
            if self.typed
            else written.str.strip().str.replace(WHOLE_NUMBER, r"\1", regex=True)
        )
        ids = ids.mask(written.str.strip() == "", "")
        if among is not None:
            pairs = zip(written.tolist(), ids.tolist(), strict=True)
            ids = pd.Series([among.get(exact) or among.get(read, read) for exact, read in pairs], ids.index, str)
        if not optional:
            self.refuse(ids == "", column, "is empty. Fill it in or remove the row.")
        if unique and not self.typed:
            ids = ids.mask(ids.duplicated(keep=False), written.str.strip())
        if unique:
            self.refuse(ids.duplicated(), column, "appears twice. Remove or renumber one of the rows.")
        return ids

    def written(self, column: str) -> pd.Series:
        """A column as text, with no change to any character."""
        return pd.Series(_texts(self._cells(column).tolist()), self.rows.index, str)

    def spellings(self, column: str) -> dict[str, str]:
        """The ways in which another table may write this column's unique ids, for `among`."""
        ids = self.ids(column, unique=True).tolist()
        forms = (self.written(column).tolist(), ids)  # the later one wins
        return {spelling: name for form in forms for spelling, name in zip(form, ids, strict=True)}

    def numbers(self, column: str, *, optional: bool = False) -> pd.Series:
        values = pd.to_numeric(self.rows[column], errors="coerce").astype(float)
        blank = self.rows[column] == ""
        self.refuse(~np.isfinite(values) & ~(blank & optional), column, "is not a number. Write numbers as in 1234.5.")
        return values

    def _cells(self, column: str) -> pd.Series:
        return self.cells.get(column, self.rows[column]).reindex(self.rows.index)


def read_table(
    path: Path,
    columns: Sequence[str],
    optional: Sequence[str] = (),
    *,
    others: bool = False,
    aliases: Mapping[str, Sequence[str]] | None = None,
    header: Sequence[str] = (),
) -> Table:
    """Read the named columns, whatever their order, case and spacing in the file.

    Args:
        others: Read the rest too.
        aliases: By column, other names to look for if the file lacks its own.
        header: The columns of a TSV that has no header.
    """
    aliases, typed = aliases or {}, is_typed(path)
    found = _read_typed(path) if typed else _read_csv(path, [*columns, *chain(*aliases.values())], header)
    for name, alternatives in aliases.items():
        given = {_plain(each): each for each in found.columns}
        if spelling := next(filter(None, map(given.get, map(_plain, (name, *alternatives)))), None):
            found = found.rename(columns={spelling: name})
    table = replace(table_of(found, path, columns, optional), typed=typed)
    if not others:
        return table
    named = set(map(_plain, table.rows))
    rest = [as_text(cells).rename(str(name)) for name, cells in found.items() if _plain(name) not in named]
    return replace(table, rows=pd.concat([table.rows, *rest], axis=1))


def is_typed(path: Path) -> bool:
    """Whether it is Parquet or JSON Lines."""
    return inner_name(path).suffix in (".parquet", *JSON_LINES) or path.is_dir()


def has_column(path: Path, *names: str) -> bool:
    """Whether the table's header has any of these."""
    if is_typed(path):
        cells = list(_read_typed(path).columns)
    else:
        lines = read_opening(path).split("\n")[:MAX_TITLE_ROWS]
        delimiter, titles = _find_header(path, lines, names)
        cells = _cells(lines[titles], delimiter)
    return not set(map(_plain, names)).isdisjoint(map(_plain, cells))


def table_of(found: pd.DataFrame, path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """The same for rows that are in memory. `path` names them in messages."""
    header = [_plain(name) for name in found.columns]
    selected = {}
    for name in (*columns, *optional):
        if header.count(_plain(name)) > 1:
            raise UserError(f"{path}: more than one column is called {name}. Remove or rename the others.")
        if _plain(name) in header:
            selected[name] = found.iloc[:, header.index(_plain(name))]
        elif name in columns:
            raise UserError(
                f"{path}: no column is called {name}. It has: {', '.join(map(str, found.columns))[:300] or 'none'}."
            )
    table = Table(path, pd.DataFrame({name: as_text(cells) for name, cells in selected.items()}, found.index), selected)
    for name, cells in table.rows.items():
        table.refuse(
            cells.str.len() > MAX_CELL_CHARACTERS, name, f"is over the limit of {MAX_CELL_CHARACTERS:,} characters."
        )
    return table


def as_text(cells: pd.Series) -> pd.Series:
    return pd.Series([unicodedata.normalize("NFC", text) for text in _texts(cells.tolist())], cells.index, str)


def as_ids(cells: pd.Series | pd.Index) -> pd.Series:
    """Strings exactly as they are, and the number 12.0 as `12`."""
    values = cells.tolist()
    ids = [
        text if isinstance(value, str) and not isinstance(value, _Decimal) else WHOLE_NUMBER.sub(r"\1", text)
        for value, text in zip(values, _texts(values), strict=True)
    ]
    return pd.Series(ids, cells if isinstance(cells, pd.Index) else cells.index, str)


def as_storable(table: pd.DataFrame, title: str) -> pd.DataFrame:
    """A user's DataFrame as Parquet can hold it, where a column may mix numbers and text. A named index is a column."""
    table = table.reset_index(drop=not any(table.index.names) or table.index.name in table).rename(columns=str)
    if table.columns.has_duplicates:
        raise UserError(f"{title}: more than one column is called {table.columns[table.columns.duplicated()][0]}.")
    mixed = [name for name, cells in table.items() if cells.dtype == object]
    return table.assign(**{name: as_ids(table[name]) for name in mixed})


def _texts(values: list[object]) -> list[str]:
    """In plain Python, since each of pandas' string operations takes long enough to show when one query is ranked."""
    return [value if isinstance(value, str) else _text(value) for value in values]


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return "" if pd.isna(value) is True else str(value)


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "", str(name)).casefold()


def _read_typed(path: Path) -> pd.DataFrame:
    return _read_json_lines(path) if inner_name(path).suffix in JSON_LINES else _read_parquet(path)


def _read_parquet(path: Path) -> pd.DataFrame:
    if not path.exists():
        raise UserError(f"{path}: no such file.")
    source = io.BytesIO(decompress(path)) if is_compressed(path) else path
    try:
        rows = pd.read_parquet(source, dtype_backend="pyarrow")  # keeps integer ids whole beside missing ones
    except (ValueError, OSError) as error:
        raise UserError(f"{path}: not readable as Parquet ({error}).") from None
    return rows.reset_index(drop=not any(rows.index.names)).set_axis(pd.RangeIndex(1, len(rows) + 1))


def _read_json_lines(path: Path) -> pd.DataFrame:
    records, decode = {}, json.JSONDecoder(parse_float=_Decimal, parse_int=str).decode
    for number, line in enumerate(read_unpacked(path).split("\n"), 1):
        if line.strip():
            try:
                records[number] = decode(line)
            except json.JSONDecodeError as error:
                raise UserError(f"{path}, row {number}: broken JSON ({error.msg}).") from None
            if not isinstance(records[number], dict):
                raise UserError(f"{path}, row {number}: expected one JSON object a line.")
            records[number] = {name: _whole_characters(value) for name, value in records[number].items()}
    return pd.DataFrame(list(records.values()), index=list(records), dtype=object)


def _whole_characters(value: object) -> object:
    """JSON can hold half an emoji, which UTF-8 can't."""
    return value.encode(errors="replace").decode() if type(value) is str and not value.isascii() else value


def _read_csv(path: Path, columns: Sequence[str], given_header: Sequence[str]) -> pd.DataFrame:
    text, first_line = read_unpacked(path), 1
    if given_header:
        text, first_line = "\t".join(given_header) + "\n" + text, 0
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = io.StringIO(text)
    delimiter, titles = _find_header(path, list(islice(lines, MAX_TITLE_ROWS)), columns)
    lines.seek(0)
    quoted = delimiter != "\t" or _tsv_is_quoted(path, text, titles, first_line)
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(islice(lines, titles, None), delimiter=delimiter, quoting=quoting, strict=True)

    header: list[str] = []
    records = {}
    number = titles
    try:
        for number, cells in enumerate(reader, titles + first_line):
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


def _tsv_is_quoted(path: Path, text: str, titles: int, first_line: int) -> bool:
    body = text.split("\n", titles)[-1]
    quoted = is_quoted(body)
    if quoted is None and inner_name(path).suffix != ".csv":  # that name settles it
        line = titles + first_line + body.count("\n", 0, next(QUOTED_CELL.finditer(body)).start())
        raise UserError(
            f"{path}, line {line}: the quotation marks here may be part of the text, or may enclose a cell. "
            "Save the table as CSV, Parquet or JSON Lines, which leave no doubt."
        )
    return quoted is not False


def _find_header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[str, int]:
    """The delimiter and the line number under which most of the wanted columns appear."""
    wanted = set(map(_plain, columns))

    def matches(choice: tuple[str, int]) -> int:
        delimiter, line = choice
        return len(wanted.intersection(map(_plain, _cells(lines[line], delimiter))))

    delimiters = DELIMITERS[::-1] if inner_name(path).suffix == ".tsv" else DELIMITERS  # the first wins a tie
    choices = [(delimiter, line) for line in range(len(lines)) for delimiter in delimiters]
    return max(choices, key=matches, default=(",", 0))


def _cells(line: str, delimiter: str) -> list[str]:
    return [name.strip(' "\n') for name in line.split(delimiter)]
