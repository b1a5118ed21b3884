"""Finds a folder's queries, items and labels: as three tables, or as BEIR, MS MARCO or TREC lay them out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, NoReturn

import pandas as pd
from pydantic import Field

from rankstack.core.compressed import inner_name
from rankstack.core.data import BOOKKEEPING
from rankstack.core.errors import UserError
from rankstack.core.progress import say
from rankstack.core.settings import Affects, Settings
from rankstack.core.tables import Table
from rankstack.core.trec import is_qrels
from rankstack.tasks.finding import SUFFIXES, TEST, entries, find_table, has_word, refuse_lookalikes
from rankstack.tasks.retrieval.grades import graded_pairs, read_judgments
from rankstack.tasks.retrieval.texts import DOCUMENT, TOPIC, read_texts, sgml_tag

QRELS = r"qrels?"
LABELS = rf"labels?|{QRELS}|judge?ments?|relevance"
ITEMS = ("items", "corpus", "collection")
TREC_SUFFIXES = ("", ".txt", ".trec", ".sgml", ".xml")
SAVE_AS = "Save it as {}.csv, .tsv, .parquet or .jsonl"


class Layout(Settings):
    query_fields: list[str] = Field(default_factory=list)
    """Columns that templates may read, besides `text`."""
    item_fields: list[str] = Field(default_factory=list)
    """The same, besides `title` and `text`."""
    train_split: str | None = "train"
    """In BEIR's or MS MARCO's layout, the split to train and validate on. `null` reads no labels, in any layout."""
    test_split: Annotated[str, Affects.NOTHING] = "test"
    """The one whose queries are predicted. Its labels are never used."""
    queries_file: Annotated[Path | None, Affects.NOTHING] = None
    """The queries' file, from the data folder, if it isn't [found by its name](retrieval.md#layouts)."""
    items_file: Annotated[Path | None, Affects.NOTHING] = None
    """The same for the items. It may be a folder of TREC documents."""
    labels_file: Annotated[Path | None, Affects.NOTHING] = None
    """The same for the labels to train and validate on."""
    test_file: Annotated[Path | None, Affects.NOTHING] = None
    """The same for the test queries."""


@dataclass(frozen=True)
class Folder:
    path: Path
    layout: Layout

    def queries(self) -> pd.DataFrame:
        return self._grouped(self._queries)

    def items(self) -> pd.DataFrame:
        table = _rows(self._items, ["text", *self.layout.item_fields, "title"])
        if table.empty:
            raise UserError(f"{self.path}: there are no items to rank.")
        return table

    def labels(self) -> pd.DataFrame | None:
        """Those to train and validate on, if there are any."""
        if (path := self._labels_file) is None:
            self._explain_no_labels()
            return None
        queries, items = self._queries.spellings("id"), self._items.spellings("id")
        table = read_judgments(path)
        labels = graded_pairs(table, queries, items)
        unknown = ~labels["query"].isin(queries.values())
        table.refuse(unknown, "query_id", "is not among the queries. Add it, or remove the row.")
        lost = ~labels["item"].isin(items.values())
        if lost.any() and not lost.all() and (path.parent == self._qrels or is_qrels(path)):  # as some are published
            say(f"{path}: left out {lost.sum():,} labels of documents that the corpus lacks")
        else:
            table.refuse(lost, "item_id", "is not among the items. Add it, or remove the row.")
        return labels[~lost]

    def test_queries(self) -> pd.DataFrame:
        """Those of the test table or the test split. Failing both, those that have no row among the labels."""
        if self._test_file:
            return self._grouped(_read(self._test_file, self.layout.query_fields, "group"))
        known = [self._queries_file, self._items_file, self._labels_file, *self._held_out]
        refuse_lookalikes(self.path, TEST, "the test queries", SAVE_AS.format("test"), but=known)
        name, is_apart = self.layout.test_split, self.layout.test_split != self.layout.train_split
        if is_apart and (split := self._split(name)):
            queries, (table, listed) = self.queries(), self._judged(split)
            table.refuse(~listed.isin(queries["id"]), "query_id", "is not among the queries.")
            return queries[queries["id"].isin(listed)]
        if is_apart and (name != "test" or self._has_queries_by_split):
            raise self._no_split("test_split", name)
        queries = self.queries()
        return queries[~queries["id"].isin(self._judged(self._labels_file)[1])] if self._labels_file else queries

    @cached_property
    def _queries(self) -> Table:
        path = self._queries_file or (None if self._labels_file else self._test_file)
        if path is None and self._has_queries_by_split and not self._labels_file:
            raise self._no_split("test_split", self.layout.test_split)
        return _read(path or self._missing("queries"), self.layout.query_fields, "group")

    @cached_property
    def _items(self) -> Table:
        return _read(self._items_file or self._missing(*ITEMS), self.layout.item_fields, "title")

    @cached_property
    def _queries_file(self) -> Path | None:
        names = ["queries", f"queries.{self.layout.train_split}"]
        return self._named("queries_file") or find_table(self.path, *names) or self._sgml(TOPIC, "queries_file")

    @cached_property
    def _items_file(self) -> Path | None:
        return self._named("items_file") or find_table(self.path, *ITEMS) or self._sgml(DOCUMENT, "items_file")

    @cached_property
    def _test_file(self) -> Path | None:
        split = [f"queries.{self.layout.test_split}"] if self.layout.test_split != self.layout.train_split else []
        return self._named("test_file") or find_table(self.path, "test", *split)

    @cached_property
    def _labels_file(self) -> Path | None:
        """None if they are absent, even where settings name them, since predicting doesn't need them."""
        if (name := self.layout.train_split) is None:
            return None
        if self.layout.labels_file:
            return path if (path := self.path / self.layout.labels_file.expanduser()).exists() else None
        table, split = find_table(self.path, "labels"), self._split(name)
        if table and split:
            raise UserError(f"{self.path} has both a labels table and {split.relative_to(self.path)}. Keep one.")
        if not (table or split):
            refuse_lookalikes(self.path, LABELS, "the labels", SAVE_AS.format("labels"), but=self._held_out)
        return table or split

    @cached_property
    def _qrels(self) -> Path:
        return next((path for path in entries(self.path) if path.name.lower() == "qrels"), self.path / "qrels")

    @cached_property
    def _held_out(self) -> list[Path]:
        """Labels that are the test's unless a setting says otherwise, as a TREC collection's one qrels file is."""
        labels = [path for path in entries(self.path) if has_word(path, LABELS)]
        return [path for path in labels if has_word(path, f"{QRELS}|{TEST}")]

    @property
    def _has_queries_by_split(self) -> bool:
        is_in_one_file = self.layout.queries_file or find_table(self.path, "queries")
        return not is_in_one_file and bool(self._splits_of("queries") - {self.layout.train_split})

    def _grouped(self, queries: Table) -> pd.DataFrame:
        """Queries with one text, or in one `group`, stay in one fold."""
        table = _rows(queries, ["text", *self.layout.query_fields, "group"])
        same_text = table["text"].str.casefold().str.split().str.join(" ")
        return table.assign(group=table["group"].mask(table["group"] == "", same_text))

    def _judged(self, labels: Path) -> tuple[Table, pd.Series]:
        """Only which queries it names."""
        table = read_judgments(labels, ["query_id"])
        return table, table.ids("query_id", among=self._queries.spellings("id"))

    def _explain_no_labels(self) -> None:
        """Refuse settings that name absent ones, and mention any files that were passed over."""
        if (name := self.layout.train_split) is None:
            return
        self._named("labels_file")
        if name != "train":
            raise self._no_split("train_split", name)
        files = [file for path in self._held_out for file in (entries(path) if path.is_dir() else [path])]
        if files:
            names = ", ".join(file.relative_to(self.path).as_posix() for file in files)
            say(f"left for `rankstack evaluate`: {names}. To train on such a file, name it as task.labels_file")

    def _named(self, setting: str) -> Path | None:
        if (name := getattr(self.layout, setting)) is None:
            return None
        path: Path = self.path / name.expanduser()
        if not path.exists():
            raise UserError(f"task.{setting}: {path} doesn't exist.")
        return path

    def _sgml(self, tag: str, setting: str) -> Path | None:
        """TREC's files have no usual names, so they are known by their first tag."""
        folders = [path for path in entries(self.path) if path.name.lower() in (*ITEMS, "docs", "documents")]
        files = [path for path in entries(self.path) if path.is_file() and inner_name(path).suffix not in SUFFIXES]
        files = [path for path in files if path.suffix.lower() != ".zip"]  # a download, left beside its contents
        found = [path for path in dict.fromkeys([*files, *folders]) if sgml_tag(path) == tag]
        if len(found) > 1:
            fix = f"Name one as task.{setting}" + (", or move them all into docs/." if tag == DOCUMENT else ".")
            raise UserError(f"{self.path}: both {found[0].name} and {found[1].name} hold <{tag}> records. {fix}")
        return found[0] if found else None

    def _split(self, name: str) -> Path | None:
        found = find_table(self._qrels, name)
        if not (found := found or find_table(self.path, f"qrels.{name}", suffixes=(*SUFFIXES, *TREC_SUFFIXES))):
            words = TEST if name == "test" else re.escape(name)
            refuse_lookalikes(self._qrels, words, f"the {name} split", SAVE_AS.format(name))
        return found

    def _splits_of(self, kind: str) -> set[str]:
        """From names such as `queries.dev.small.tsv`."""
        stems = (inner_name(path).stem for path in entries(self.path))
        return {stem.removeprefix(f"{kind}.") for stem in stems if stem.startswith(f"{kind}.")}

    def _no_split(self, setting: str, name: str) -> UserError:
        splits = {inner_name(path).stem for path in entries(self._qrels)} | self._splits_of("queries")
        choices = ", ".join(sorted(splits | self._splits_of("qrels"))) or "none"
        return UserError(f"{self.path} has no {name} split. Set task.{setting} to one of: {choices}.")

    def _missing(self, *names: str) -> NoReturn:
        fix = f"name it as task.{names[0]}_file"
        refuse_lookalikes(self.path, "|".join(names), f"the {names[0]}", f"{SAVE_AS.format(names[0])}, {fix}")
        raise UserError(f"{self.path} has no {names[0]} table. Add {names[0]}.csv, .parquet or .jsonl, or {fix}.")


def _read(path: Path, fields: Sequence[str], optional: str) -> Table:
    if reserved := set(fields) & set(BOOKKEEPING):
        raise UserError(f"a field can't be called {min(reserved)}. Rename the column.")
    return read_texts(path, ["id", "text", *fields], [optional])


def _rows(table: Table, fields: Sequence[str]) -> pd.DataFrame:
    ids = table.ids("id", unique=True)
    table.refuse(ids.str.contains(r"\s"), "id", "holds a space, which a TREC run file can't.")
    texts = {name: table.rows[name].str.strip() if name in table.rows else "" for name in fields}
    return pd.DataFrame({"id": ids, **texts}).astype(str)
