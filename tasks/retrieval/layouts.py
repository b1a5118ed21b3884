"""Finds and reads a folder's queries, items and labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from rankstack.core.compressed import inner_name
from rankstack.core.data import BOOKKEEPING
from rankstack.core.errors import UserError
from rankstack.core.progress import say
from rankstack.core.tables import Table, read_table
from rankstack.tasks.finding import TEST, entries, find_table, refuse_lookalikes
from rankstack.tasks.retrieval.grades import GRADES, read_grades

LABELS = r"labels?|qrels?|judge?ments?|relevance"
SAVE_AS = "Save it as {}.csv, .tsv, .parquet or .jsonl"


@dataclass(frozen=True)
class Folder:
    path: Path
    query_fields: Sequence[str]
    item_fields: Sequence[str]
    train_split: str
    test_split: str

    def queries(self) -> pd.DataFrame:
        return self._grouped(self._queries)

    def items(self) -> pd.DataFrame:
        table = _rows(self._items, ["text", *self.item_fields, "title"])
        if table.empty:
            raise UserError(f"{self.path}: there are no items to rank.")
        return table

    def labels(self) -> pd.DataFrame:
        path = self._labels_file()
        query, item = self._label_columns
        queries, items = self._queries.spellings("id"), self._items.spellings("id")
        table = read_table(path, [query, item], GRADES, others=True)
        labels = pd.DataFrame({"query": table.ids(query, among=queries), "item": table.ids(item, among=items)})
        labels["relevance"] = read_grades(table, [query, item])
        table.refuse(
            ~labels["query"].isin(queries.values()), query, "is not among the queries. Add it, or remove the row."
        )
        if (
            (lost := ~labels["item"].isin(items.values())).any() and self._is_beir and not lost.all()
        ):  # as some are published
            say(f"{path}: left out {lost.sum():,} labels of documents that the corpus lacks")
        else:
            table.refuse(lost, item, "is not among the items. Add it, or remove the row.")
        labels = labels[~lost]
        labels = labels.drop_duplicates()
        table.refuse(labels.duplicated(["query", "item"]), item, "has two grades for this query. Remove one.")
        return labels

    def test_queries(self) -> pd.DataFrame:
        """Those of the test table or the test split. Failing both, those that have no row among the labels."""
        if test := find_table(self.path, "test"):
            return self._grouped(_read(test, self.query_fields, "group"))
        refuse_lookalikes(self.path, TEST, "the test queries", SAVE_AS.format("test"))
        queries, column, known = self.queries(), self._label_columns[0], self._queries.spellings("id")
        if self.test_split != self.train_split and (split := self._split(self.test_split)):
            table = read_table(split, [column])
            listed = table.ids(column, among=known)
            table.refuse(~listed.isin(queries["id"]), column, "is not among the queries.")
            return queries[queries["id"].isin(listed)]
        if self.test_split not in ("test", self.train_split):
            raise self._no_split("test_split", self.test_split)
        if labels := self._split(self.train_split) or find_table(self.path, "labels"):
            return queries[~queries["id"].isin(read_table(labels, [column]).ids(column, among=known))]
        if not self._is_beir:
            refuse_lookalikes(self.path, LABELS, "the labels", SAVE_AS.format("labels"))
        return queries

    @cached_property
    def _queries(self) -> Table:
        return _read(self._required("queries"), self.query_fields, "group")

    @cached_property
    def _items(self) -> Table:
        return _read(self._required("items", "corpus"), self.item_fields, "title")

    @cached_property
    def _qrels(self) -> Path:
        return next((path for path in entries(self.path) if path.name.lower() == "qrels"), self.path / "qrels")

    @property
    def _is_beir(self) -> bool:
        return self._qrels.is_dir()

    @property
    def _label_columns(self) -> tuple[str, str]:
        return ("query-id", "corpus-id") if self._is_beir else ("query_id", "item_id")

    def _grouped(self, queries: Table) -> pd.DataFrame:
        """Queries with one text, or in one `group`, stay in one fold."""
        table = _rows(queries, ["text", *self.query_fields, "group"])
        same_text = table["text"].str.casefold().str.split().str.join(" ")
        return table.assign(group=table["group"].mask(table["group"] == "", same_text))

    def _labels_file(self) -> Path:
        if not self._is_beir:
            return self._required("labels")
        if find_table(self.path, "labels") and self._split(self.train_split):
            raise UserError(f"{self.path} has both a labels table and qrels/{self.train_split}. Keep one.")
        if found := self._split(self.train_split):
            return found
        raise self._no_split("train_split", self.train_split)

    def _split(self, name: str) -> Path | None:
        if not (found := find_table(self._qrels, name)):
            words = TEST if name == "test" else re.escape(name)
            refuse_lookalikes(self._qrels, words, f"the {name} split", SAVE_AS.format(name))
        return found

    def _no_split(self, setting: str, name: str) -> UserError:
        splits = ", ".join(inner_name(path).stem for path in entries(self._qrels)) or "none"
        return UserError(f"{self._qrels} has no {name}.tsv. Set task.{setting} to one of: {splits}.")

    def _required(self, *names: str) -> Path:
        if found := find_table(self.path, *names):
            return found
        refuse_lookalikes(self.path, "|".join(names), f"the {names[0]}", SAVE_AS.format(names[0]))
        raise UserError(f"{self.path} has no {names[0]} table. Add {names[0]}.csv, .parquet or .jsonl.")


def _read(path: Path, fields: Sequence[str], optional: str) -> Table:
    if reserved := set(fields) & set(BOOKKEEPING):
        raise UserError(f"a field can't be called {min(reserved)}. Rename the column.")
    return read_table(path, ["id", "text", *fields], [optional])


def _rows(table: Table, fields: Sequence[str]) -> pd.DataFrame:
    ids = table.ids("id", unique=True)
    table.refuse(ids.str.contains(r"\s"), "id", "holds a space, which a TREC run file can't.")
    texts = {name: table.rows[name].str.strip() if name in table.rows else "" for name in fields}
    return pd.DataFrame({"id": ids, **texts}).astype(str)
