"""Notebooks from cells that a user passes in Python."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.tables import as_ids, as_text
from rankstack.tasks.ai4code.notebook import END, Notebook


def to_set(queries: pd.DataFrame, items: pd.DataFrame, convert: Callable[[list[Notebook]], RankingSet]) -> RankingSet:
    """The cells keep the user's ids, and the last gap's is empty."""
    if "markdown" not in queries or "code" not in items or ("pool" in queries) != ("pool" in items):
        raise UserError("give the queries a markdown column and the items a code column, and both or neither a pool.")
    markdown, code = _cells(queries, "markdown"), _cells(items, "code")
    code_by_pool = {name: cells["text"].to_dict() for name, cells in code.groupby("pool")}
    notebooks = [
        Notebook(name, code_by_pool.get(name, {}), cells["text"].to_dict()) for name, cells in markdown.groupby("pool")
    ]
    data = convert(notebooks)
    return replace(
        data,
        queries=data.queries.assign(id=data.queries["cell"], row=markdown.index.get_indexer(data.queries["cell"])),
        items=data.items.assign(id=data.items["cell"]).drop(columns="cell"),
    )


def _cells(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    cells = pd.DataFrame({"id": rows.get("id", rows.index), "pool": rows.get("pool", ""), "text": rows[column]})
    cells = cells.assign(id=as_ids(cells["id"]), pool=as_ids(cells["pool"]), text=as_text(cells["text"])).set_index(
        "id"
    )
    if cells.index.has_duplicates or END in cells.index:
        raise UserError(f"each {column} cell needs an id of its own.")
    return cells
