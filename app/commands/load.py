"""`load`: rank queries from Python, with no files and with the models kept in memory."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like, is_numeric_dtype

from rankstack.artifacts.saved_run import SavedRun
from rankstack.artifacts.submission import id_columns
from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError
from rankstack.core.files import StrPath
from rankstack.core.ordered import positions
from rankstack.core.tables import as_text
from rankstack.pipeline.cascade import ResidentCascade
from rankstack.recipes import external_sets, loader

type Rows = pd.DataFrame | str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]]

SHOWN = ("query_id", "rank", "item_id", "score", "probability", "position")


class Ranker:
    """Every model of the cascade is loaded at once, in this process."""

    def __init__(self, saved: SavedRun, overrides: loader.Values) -> None:
        self._graph = graph = saved.open(overrides)
        self._task, self._item_text = graph.recipe.plugin, saved.item_text()
        self._cascade: ResidentCascade | None = ResidentCascade(graph, saved)
        self._catalogue, self._numbers = saved.catalogue(), saved.manifest["numbers"]
        self._keyed: tuple[pd.DataFrame, pd.DataFrame] | None = None

    @property
    def catalogue(self) -> pd.DataFrame:
        if self._catalogue is None:
            raise UserError("this run has no catalogue that all queries share. Pass the items with the queries.")
        return self._catalogue.copy()

    def add(self, items: Rows) -> None:
        """Add `items` to the catalogue, or replace those with the same id. Only these are then encoded."""
        table = self._table(items, "item")
        if "id" not in table:
            raise UserError("each new item needs an id.")
        data = self._build(pd.DataFrame(0, [0], ["id", *self._numbers["query"]]), table)
        self._graph.check_fields(data, "item")
        joined = pd.concat([self.catalogue, data.items.filter(self.catalogue.columns)])
        text = joined.select_dtypes(exclude="number").columns
        joined = joined.fillna(dict.fromkeys(text, "")).astype(dict.fromkeys(text, str))
        self._catalogue, self._keyed = joined.drop_duplicates("id", keep="last", ignore_index=True), None

    def rank(self, queries: Rows, items: Rows | None = None, *, top: int | None = 10) -> pd.DataFrame:
        """Each query's best items, with their fields and scores.

        Args:
            queries: A DataFrame or dicts with the task's fields, or strings where one field is enough. Without an
                `id`, rows are numbered from 0.
            items: The same, to rank in place of the catalogue.
            top: How many items to list for a query; None for all.
        """
        if top is not None and top < 1:
            raise UserError(f"top must be at least 1, or None for all, not {top}.")
        asked = self._table(queries, "query")
        data = self._in_catalogue(asked) if items is None else self._build(asked, self._table(items, "item"))
        self._graph.check_fields(data)
        ranked = [self._rank_shard(shard, top) for shard in data.shards() if len(shard.queries)]
        if len(ranked) == 1:
            return ranked[0].reset_index(drop=True)
        return pd.concat(ranked).sort_index(kind="stable", ignore_index=True)

    def close(self) -> None:
        """Free the models' memory."""
        if self._cascade:
            self._cascade.close()
        self._cascade = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _table(self, rows: Rows, side: Side) -> pd.DataFrame:
        field = self._task.text_fields.get(side)
        if isinstance(rows, str) or (isinstance(rows, Mapping) and not any(map(is_list_like, rows.values()))):
            rows = [rows]
        if not isinstance(rows, pd.DataFrame | Mapping):
            rows = [{field: row} if isinstance(row, str) else row for row in rows]
        is_a_table = not isinstance(rows, list) or all(map(is_list_like, rows))
        table = pd.DataFrame(rows if is_a_table else None)
        if table.empty or not all(isinstance(name, str) for name in table):
            forms = f"{'as strings, ' if field else ''}as a DataFrame or as dicts from field names to text"
            raise UserError(f"expected at least one {side}, {forms}.")
        return table.reset_index(drop=True)

    def _build(self, queries: pd.DataFrame, items: pd.DataFrame) -> RankingSet:
        if self._catalogue is None and "pool" not in queries and "pool" not in items:  # then they form one
            queries, items = queries.assign(pool=""), items.assign(pool="")
        data = external_sets.with_item_text(self._task.from_tables(queries, items), self._item_text, keep_given=True)
        return replace(data, queries=self._as_in_training(data, "query"), items=self._as_in_training(data, "item"))

    def _as_in_training(self, data: RankingSet, side: Side) -> pd.DataFrame:
        """Stages take every numeric field as a feature, so any other is made text."""
        columns, numbers = dict(data.table(side).items()), self._numbers[side]
        if lacking := [name for name in numbers if not is_numeric_dtype(columns.get(name))]:
            raise UserError(f"each {side} needs a number as its {lacking[0]}.")
        texts = {name: as_text(columns[name]) for name in data.fields(side) if name not in numbers}
        last = {name: columns.pop(name) for name in numbers}
        return pd.DataFrame(columns | texts | last)

    def _in_catalogue(self, queries: pd.DataFrame) -> RankingSet:
        """The catalogue is put in order once, however many calls use it. In each, one item stands in for it."""
        if self._keyed is None:
            items = self._build(queries, self.catalogue).items
            self._keyed = items, items[["id", *self._numbers["item"]]][:1]
        items, stand_in = self._keyed
        data = self._task.from_tables(queries, stand_in)
        dtypes = data.queries.dtypes.to_dict()
        if self._numbers["query"] or any(is_numeric_dtype(dtypes[name]) for name in data.fields("query")):
            return replace(data, queries=self._as_in_training(data, "query"), items=items)
        return replace(data, items=items)

    def _rank_shard(self, data: RankingSet, top: int | None) -> pd.DataFrame:
        """Indexed by the row in which each query came, and in that order."""
        if not self._cascade:
            raise UserError("this ranker has been closed.")
        scores = self._cascade.rank(data)
        if data.ordered:
            scores = scores.with_outputs(positions(data, scores).to_frame("position"))
        asked = data.column("query", "row", scores.pairs["query"])
        listed = np.flatnonzero(scores.ranks <= (top or np.inf))
        listed = listed[np.argsort(asked[listed], kind="stable")]
        everything, items = id_columns(data, scores), data.rows("item", scores.pairs["item"])[listed]
        shown = {name: everything[name][listed] for name in SHOWN if name in everything}
        texts = [name for name in data.fields("item") if name not in (*shown, *self._numbers["item"])]
        fields = {name: data.items[name].array.take(items) for name in texts}
        return pd.DataFrame(shown | fields, index=asked[listed], copy=False)


def load(run: StrPath, *overrides: str, **settings: Any) -> Ranker:
    """Load the folder of a `run` or a bundle, under `overrides` and `settings` as for `predict`."""
    return Ranker(SavedRun(run), loader.read_overrides(overrides, settings))
