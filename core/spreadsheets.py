"""CSV for people to open in a spreadsheet, which would run a cell such as `=1+1` as a formula."""

import csv
import re
from pathlib import Path

import pandas as pd

# A signed number is no formula. Text that already looks escaped is escaped again, so that it can be undone.
FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)'*(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Text that would be run gets an apostrophe before it. The index is left out."""
    table = table.map(_escape).rename(columns=_escape)
    # Before Python 3.13, a carriage return is left unquoted, and the text after it would open a new row.
    has_returns = table.map(lambda cell: isinstance(cell, str) and "\r" in cell).any(axis=None)
    table.to_csv(path, index=False, lineterminator="\n", quoting=csv.QUOTE_ALL if has_returns else csv.QUOTE_MINIMAL)


def unescape(text: str) -> str:
    """A cell as it was before `write_csv`."""
    return text[1:] if text.startswith("'") and FORMULA.match(text[1:]) else text


def _escape(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell
