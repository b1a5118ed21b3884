"""Tables for the terminal."""

import io
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Table


def cells(rows: Iterable[Mapping[str, object]]) -> list[list[str]]:
    """The header, then the rows. Columns that no row fills are left out, and numbers get four decimals."""
    rows = list(rows)
    names = [
        name for name in dict.fromkeys(key for row in rows for key in row) if any(_cell(row.get(name)) for row in rows)
    ]
    return [names, *([_cell(row.get(name)) for name in names] for row in rows)]


def table(rows: Iterable[Mapping[str, object]]) -> str:
    header, *body = cells(rows)
    grid = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in body:
        grid.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=240, markup=False, emoji=False, force_terminal=False, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
