"""Reads labels and their grades. A row must never become relevant because its grade went unread."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from rankstack.core.errors import UserError
from rankstack.core.tables import Table, read_table
from rankstack.core.trec import ALIASES, ID_COLUMNS, is_qrels, read_qrels

GRADES = ("relevance", "grade", "label", "rel", "relevant", "is_relevant", "score")
TRUTH = dict.fromkeys(("true", "yes", "t", "y"), "1") | dict.fromkeys(("false", "no", "f", "n"), "0")
LAYOUT = ("id", "fold", "iteration", "q0")
ROW_NUMBER = re.compile(r"unnamed: \d+|index|")
# The last words of names that describe a row, unless the name also speaks of judging it.
REMARK = re.compile(
    r"(^|[\W_])(id|query|question|text|title|url|notes?|comments?|annotator|assessor|author|user|source|split"
    r"|date|time|timestamp|created|at|by)$"
)
JUDGING = re.compile(r"(relevan|label|grade|judg|rating|score)(?!.*[\W_](at|by|date)$)")


def read_judgments(path: Path, columns: Sequence[str] = ID_COLUMNS) -> Table:
    """Qrels, or a table with these columns, of which it keeps all."""
    return read_qrels(path) if is_qrels(path) else read_table(path, columns, GRADES, others=True, aliases=ALIASES)


def graded_pairs(table: Table, queries: Mapping[str, str], items: Mapping[str, str]) -> pd.DataFrame:
    """Each judged pair once: its query, item and relevance. The mappings give the known ids by their spellings."""
    ids = {"query": table.ids("query_id", among=queries), "item": table.ids("item_id", among=items)}
    pairs = pd.DataFrame(ids | {"relevance": _grades(table)}).drop_duplicates()
    table.refuse(pairs.duplicated(["query", "item"]), "item_id", "has two grades for this query. Remove one.")
    return pairs


def _grades(labels: Table) -> pd.Series:
    """Each row's grade, which is 1 in a plain list of relevant pairs. `labels` has all of the file's columns."""
    names = [name for name in GRADES if name in labels.rows]
    table = Table(labels.path, pd.DataFrame({name: _truth_as_numbers(labels.rows[name]) for name in names}))
    grades = table.numbers(names[0]) if names else pd.Series(1.0, labels.rows.index)
    for other in names[1:]:
        labels.refuse(table.numbers(other) != grades, other, f"disagrees with {names[0]}. Keep one column of grades.")
    if names in ([], ["score"]):  # a score may be a search engine's, beside the real grade
        for name, column in labels.rows.drop(columns=[*ID_COLUMNS, *names]).items():
            if _may_be_grades(name, column):
                raise UserError(
                    f"{labels.path}: the column {name!r} may hold grades. If it does, call it relevance, with 0 or no "
                    "for a pair that isn't relevant. If not, remove it."
                )
    return grades


def _truth_as_numbers(column: pd.Series) -> pd.Series:
    return column.str.strip().str.lower().map(TRUTH).fillna(column)


def _may_be_grades(name: str, column: pd.Series) -> bool:
    name, values = name.strip().lower(), _truth_as_numbers(column)
    numbers = pd.to_numeric(values, errors="coerce")
    if name in LAYOUT or (ROW_NUMBER.fullmatch(name) and column.is_unique):
        return False
    if REMARK.search(name) and not JUDGING.search(name) and not numbers.isin([0, 1]).all():
        return False
    return bool(values.nunique() > 1 or (numbers <= 0).any())
