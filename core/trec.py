"""Runs and qrels: TREC's and MS MARCO's, which have no header, or any table with the same columns."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from rankstack.core.compressed import read_opening, read_unpacked
from rankstack.core.errors import UserError
from rankstack.core.tables import Table, has_column, is_typed, read_table, table_of

ID_COLUMNS = ("query_id", "item_id")
ALIASES = {"query_id": ("qid",), "item_id": ("corpus-id", "doc_id", "docno")}  # BEIR's, ir_measures' and PyTerrier's

QRELS = ("query_id", "iteration", "item_id", "relevance")
TREC_RUN = ("query_id", "iteration", "item_id", "rank", "score", "tag")
MS_MARCO_RUN = ("query_id", "item_id", "rank")
NUMERIC = {"relevance", "rank"}
NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")


def names_queries(path: Path) -> bool:
    return has_column(path, "query_id", *ALIASES["query_id"])


def is_qrels(path: Path) -> bool:
    """Whether its lines are `query iteration item relevance`, with no header."""
    return _layout(path, [QRELS]) is not None


def read_qrels(path: Path) -> Table:
    return _read_fields(path, QRELS)


def read_run(path: Path, columns: Sequence[str] = (), optional: Sequence[str] = ()) -> Table:
    """The ids of each pair and these columns. A file with no header gives a `score` and a `rank` that agree."""
    layout = _layout(path, [TREC_RUN, MS_MARCO_RUN])
    if layout is None:
        return read_table(path, [*ID_COLUMNS, *columns], optional, aliases=ALIASES)
    table = _read_fields(path, layout)
    rows = table.rows[list(ID_COLUMNS)]
    if layout == TREC_RUN:
        scores = table.numbers("score")
        ranks = ranks_by_score(rows.assign(score=scores))
    else:
        ranks = table.numbers("rank")
        is_unordered = ranks.groupby(rows["query_id"]).diff() <= 0
        table.refuse(
            is_unordered, "rank", "doesn't count up. If these are scores, add a header: query_id item_id score."
        )
        scores = -ranks
    return Table(path, rows.assign(score=scores.astype(str), rank=ranks.astype(str)), table.cells)


def ranks_by_score(pairs: pd.DataFrame) -> pd.Series:
    """As trec_eval ranks them: it ignores a run's own ranks, and gives a tie to the later id."""
    ordered = pairs.sort_values(["score", "item_id"], ascending=False)
    return (ordered.groupby("query_id").cumcount() + 1).reindex(pairs.index)


def _layout(path: Path, layouts: Sequence[Sequence[str]]) -> Sequence[str] | None:
    """The one that the first such line has. Any line that doesn't is then reported by its number."""
    if is_typed(path) or names_queries(path):
        return None
    for fields in map(str.split, read_opening(path).splitlines()):
        for names in layouts:
            if len(fields) == len(names) and _has_numbers(dict(zip(names, fields, strict=True))):
                return names
    return None


def _has_numbers(fields: Mapping[str, str]) -> bool:
    return all(NUMBER.fullmatch(fields[name]) for name in NUMERIC & fields.keys())


def _read_fields(path: Path, names: Sequence[str]) -> Table:
    lines = enumerate(map(str.split, read_unpacked(path).split("\n")), 1)
    records = {number: fields for number, fields in lines if fields}
    for number, fields in records.items():
        if len(fields) != len(names):
            raise UserError(f"{path}, row {number}: {len(fields)} fields, where a line has: {' '.join(names)}.")
    found = pd.DataFrame(list(records.values()), list(records), list(names), dtype=object)
    return table_of(found, path, [name for name in names if name not in ("iteration", "tag")])
