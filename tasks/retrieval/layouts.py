"""Finds and reads a folder's queries, items and labels."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from rankstack.core.data import BOOKKEEPING
from rankstack.core.errors import UserError
from rankstack.core.progress import say
from rankstack.core.tables import Table, read_table

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson")
GRADES = ("relevance", "grade", "label", "rel", "score")  # the first that the table has


@dataclass(frozen=True)
class Folder:
    path: Path
    query_fields: Sequence[str]
    item_fields: Sequence[str]
    train_split: str
    test_split: str

    def queries(self, name: str = "queries") -> pd.DataFrame:
        """Queries with one text, or in one `group`, stay in one fold."""
        table = self._rows(self._required(name), ["text", *self.query_fields], ["group"])
        same_text = table["text"].str.casefold().str.split().str.join(" ")
        return table.assign(group=table["group"].mask(table["group"] == "", same_text))

    def items(self) -> pd.DataFrame:
        table = self._rows(self._required("items", "corpus"), ["text", *self.item_fields], ["title"])
        if table.empty:
            raise UserError(f"{self.path}: there are no items to rank.")
        return table

    def labels(self, queries: pd.Series, items: pd.Series) -> pd.DataFrame:
        path = self._labels_file()
        query, item = self._label_columns
        table = read_table(path, [query, item], GRADES)
        labels = pd.DataFrame({"query": table.ids(query), "item": table.ids(item)})
        labels["relevance"] = next((table.numbers(name) for name in GRADES if name in table.rows), 1.0)
        table.refuse(~labels["query"].isin(queries), query, "is not among the queries. Add it, or remove the row.")
        if (lost := ~labels["item"].isin(items)).any() and self._is_beir and not lost.all():  # as some are published
            say(f"{path}: left out {lost.sum():,} labels of documents that the corpus lacks")
        else:
            table.refuse(lost, item, "is not among the items. Add it, or remove the row.")
        labels = labels[~lost]
        labels = labels.drop_duplicates()
        table.refuse(labels.duplicated(["query", "item"]), item, "has two grades for this query. Remove one.")
        return labels

    def test_queries(self) -> pd.DataFrame:
        """Those of the test table or the test split. Failing both, those that have no row among the labels."""
        if self._find("test"):
            return self.queries("test")
        queries, column = self.queries(), self._label_columns[0]
        if self.test_split != self.train_split and (split := self._find(f"qrels/{self.test_split}")):
            table = read_table(split, [column])
            table.refuse(~table.ids(column).isin(queries["id"]), column, "is not among the queries.")
            return queries[queries["id"].isin(table.ids(column))]
        if self.test_split not in ("test", self.train_split):
            raise self._no_split("test_split", self.test_split)
        labels = self._find("labels", f"qrels/{self.train_split}")
        return queries[~queries["id"].isin(read_table(labels, [column]).ids(column))] if labels else queries

    @property
    def _is_beir(self) -> bool:
        return (self.path / "qrels").is_dir()

    @property
    def _label_columns(self) -> tuple[str, str]:
        return ("query-id", "corpus-id") if self._is_beir else ("query_id", "item_id")

    def _labels_file(self) -> Path:
        if not self._is_beir:
            return self._required("labels")
        if found := self._find(f"qrels/{self.train_split}"):
            return found
        raise self._no_split("train_split", self.train_split)

    def _no_split(self, setting: str, name: str) -> UserError:
        splits = ", ".join(sorted(path.stem for path in (self.path / "qrels").glob("*.*"))) or "none"
        return UserError(f"{self.path / 'qrels'} has no {name}.tsv. Set task.{setting} to one of: {splits}.")

    def _rows(self, path: Path, fields: Sequence[str], optional: Sequence[str]) -> pd.DataFrame:
        if reserved := set(fields) & set(BOOKKEEPING):
            raise UserError(f"a field can't be called {min(reserved)}. Rename the column.")
        table = read_table(path, ["id", *fields], optional)
        texts = {name: table.rows[name].str.strip() if name in table.rows else "" for name in (*fields, *optional)}
        return pd.DataFrame({"id": _ids(table), **texts}).astype(str)

    def _find(self, *names: str) -> Path | None:
        candidates = (path for name in names for path in sorted(self.path.glob(f"{glob.escape(name)}.*")))
        found = [path for path in candidates if path.suffix.lower() in SUFFIXES and "." not in path.stem]
        if len(found) > 1:
            raise UserError(f"{self.path} has both {found[0].name} and {found[1].name}. Keep one.")
        return found[0] if found else None

    def _required(self, *names: str) -> Path:
        if found := self._find(*names):
            return found
        raise UserError(f"{self.path} has no {names[0]} table. Add {names[0]}.csv, .parquet or .jsonl.")


def _ids(table: Table) -> pd.Series:
    ids = table.ids("id", unique=True)
    table.refuse(ids.str.contains(r"\s"), "id", "holds a space, which a TREC run file can't.")
    return ids
