"""`RankingSet`: the queries, items and labels of any task."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array, Segments, chunks, pair_keys
from rankstack.core.errors import UserError
from rankstack.core.files import digest

Side = Literal["query", "item"]

SIDES: tuple[Side, ...] = ("query", "item")
BOOKKEEPING = ("id", "pool", "pool_id", "group", "siblings", "siblings_id", "weight", "sources", "source_folds", "row")
QUERIES_A_SHARD = 2048
PAIRS_A_SHARD = 500_000


@dataclass(frozen=True, eq=False)
class RankingSet:
    """Three tables. `queries` and `items` are indexed by ascending int32 keys, which subsets keep.

    queries: id, pool, group (for folds), siblings (queries that belong together), weight, then the fields
    items:   id, pool, then the fields. A pool's keys are consecutive, and in its order if it has one
    labels:  query, item, relevance (above 0) and, in ordered pools, the query's position from 0 to 1
    """

    queries: pd.DataFrame
    items: pd.DataFrame
    labels: pd.DataFrame
    ordered: bool
    shared: bool

    @classmethod
    def build(
        cls,
        queries: pd.DataFrame,
        items: pd.DataFrame,
        labels: pd.DataFrame | None = None,
        *,
        ordered: bool = False,
    ) -> Self:
        """Make a set from tables that refer to each other by text ids.

        Only `id` is required of queries and items, and `query` and `item` of labels. Without a `pool` column,
        all queries share one catalogue. Rows are put in an order that depends on a hash of their ids alone,
        so the order in which they came can reach no score, batch or tie.
        """
        shared = "pool" not in items
        if ordered and (shared or (labels is not None and "position" not in labels)):
            raise UserError(
                "an ordered set needs a pool column on its queries and items, and a position on its labels."
            )
        asked, listed = _columns(queries, "query"), _columns(items, "item")
        pools = pd.Index(listed["pool_id"].unique()).sort_values()
        for columns in (listed, asked):
            columns["pool"] = pools.get_indexer(columns["pool_id"]).astype(np.int32)
        if (homeless := asked["pool"] < 0).any():
            raise UserError(f"query {asked['id'][homeless].iloc[0]!r} has no items to rank.")

        own_pools = asked.pop("pool_id")
        siblings = asked.get("siblings", asked["id"] if shared else own_pools).astype(str)
        asked["group"] = asked.get("group", siblings).astype(str)
        asked["weight"] = np.asarray(asked.get("weight", np.ones(len(queries))), np.float32)
        asked["siblings_id"] = siblings
        asked["siblings"] = pd.factorize(stable_hash(siblings), sort=True)[0].astype(np.int32)
        if not shared:
            for columns in (asked, listed):
                columns["query_count"] = np.bincount(asked["pool"], minlength=len(pools))[columns["pool"]]
                columns["item_count"] = np.bincount(listed["pool"])[columns["pool"]]
        queries = _keyed(asked, "query", stable_hash(asked["id"]), asked["siblings"])
        items = _keyed(listed, "item", np.arange(len(items)) if ordered else stable_hash(listed["id"]))
        if ordered:
            items["place"] = Segments(items["pool"].to_numpy()).places()
        return cls(queries, items, _keyed_labels(labels, queries, items), ordered, shared)

    @classmethod
    def concat(cls, sets: Sequence[Self]) -> Self:
        """Join sets whose keys don't clash: subsets of one set, or sets that were `shifted` apart."""
        if len(sets) == 1:
            return sets[0]
        items = list({id(part.items): part.items for part in sets}.values())
        return replace(
            sets[0],
            queries=joined([part.queries for part in sets]),
            items=items[0] if len(items) == 1 else joined(items),
            labels=pd.concat([part.labels for part in sets]).sort_values(["query", "item"], ignore_index=True),
        )

    def shifted(self, offset: int, beside: Self) -> Self:
        """This set with its keys moved clear of `beside`'s. Items of a catalogue that both have share keys."""
        shift = np.int32(offset)
        keys = self.items.index.to_numpy() + shift
        pool_shift = np.int32(0) if self.shared else shift
        if self.shared:
            common = pd.Index(beside.items["id"]).get_indexer(self.items["id"])
            keys = np.where(common < 0, keys, beside.items.index.to_numpy()[common])
        queries = self.queries.assign(pool=self.queries["pool"] + pool_shift, siblings=self.queries["siblings"] + shift)
        items = self.items.assign(pool=self.items["pool"] + pool_shift)
        labels = self.labels.assign(
            query=self.labels["query"] + shift, item=keys[self.rows("item", self.labels["item"])]
        )
        return replace(
            self,
            queries=queries.set_axis(queries.index + shift),
            items=items.set_axis(pd.Index(keys, name="item")).sort_index(),
            labels=labels.sort_values(["query", "item"], ignore_index=True),
        )

    def table(self, side: Side) -> pd.DataFrame:
        return self.queries if side == "query" else self.items

    def fields(self, side: Side) -> list[str]:
        return [name for name in self.table(side) if name not in BOOKKEEPING]

    def numbers(self, side: Side) -> pd.DataFrame:
        """The numeric fields, which stages that take features use as they are."""
        return self._numbers[side]

    @cached_property
    def _numbers(self) -> dict[Side, pd.DataFrame]:
        tables = {side: self.table(side)[self.fields(side)].select_dtypes(["number", "bool"]) for side in SIDES}
        return {
            side: pd.DataFrame(table.to_numpy(np.float32), table.index, table.columns) for side, table in tables.items()
        }

    def rows(self, side: Side, keys: Any) -> Array:
        """The row numbers of these keys."""
        index = self.table(side).index.to_numpy()
        return np.asarray(np.searchsorted(index, np.asarray(keys, index.dtype)))

    def column(self, side: Side, name: str, keys: Any) -> Array:
        return np.asarray(self.table(side)[name].array.take(self.rows(side, keys)))

    def places(self, items: Any) -> tuple[Array, Array]:
        """Each of these items' place in its ordered pool, and the pool's size."""
        return self.column("item", "place", items), self.column("item", "item_count", items)

    def select(self, keep: Any) -> Self:
        """The queries where the mask `keep` holds, with their pools and labels."""
        queries = self.queries[np.asarray(keep)]
        items = self.items if self.shared else self.items[self.items["pool"].isin(queries["pool"])]
        labels = self.labels[self.labels["query"].isin(queries.index)].reset_index(drop=True)
        return replace(self, queries=queries, items=items, labels=labels)

    def labelled(self) -> Self:
        return self.select(self.queries.index.isin(self.labels["query"]))

    def without_labels(self) -> Self:
        return replace(self, labels=self.labels.iloc[:0])

    def sample(self, count: int) -> Array:
        """A mask of about `count` queries, always the same ones, that keeps siblings together."""
        order = np.argsort(stable_hash(self.queries["siblings_id"]), kind="stable")
        siblings = self.queries["siblings"].to_numpy()
        return np.isin(siblings, siblings[order[:count]])

    def thinned(self, share: float) -> Array:
        """A mask of about this share of the queries, with their siblings, however the set was sharded."""
        return fixed_share(self.queries["siblings_id"], share)

    def targets(self, pairs: pd.DataFrame) -> Array:
        """The grades of these pairs as a distribution for each query, or NaN where none of its pairs is a positive."""
        relevance = self.labels["relevance"].set_axis(pair_keys(self.labels["query"], self.labels["item"]))
        grades = relevance.reindex(pair_keys(pairs["query"], pairs["item"]), fill_value=0)
        return np.asarray(grades / grades.groupby(pairs["query"].to_numpy()).transform("sum"))

    def pools(self) -> Iterator[tuple[slice, slice]]:
        """The query rows and the item rows of each pool that has queries."""
        segments = Segments(self.queries["pool"].to_numpy())
        pools = self.items["pool"].to_numpy()
        item_rows = map(slice, pools.searchsorted(segments.keys), pools.searchsorted(segments.keys, side="right"))
        return zip(segments.slices(), item_rows, strict=True)

    def shards(self) -> list[Self]:
        """Consecutive subsets small enough to score in memory. None splits siblings or a pool of its own."""
        if self.shared and 0 < len(self.queries) <= QUERIES_A_SHARD:
            return [self]
        if self.shared:
            segments = Segments(self.queries["siblings"].to_numpy())
            bounds = segments.bounds
            cuts = chunks(segments.sizes, QUERIES_A_SHARD)
            return [self._slice(slice(bounds[cut.start], bounds[cut.stop]), self.items) for cut in cuts]
        segments = Segments(self.items["pool"].to_numpy())
        bounds = np.r_[self.queries["pool"].to_numpy().searchsorted(segments.keys), len(self.queries)]
        return [
            self._slice(
                slice(bounds[cut.start], bounds[cut.stop]),
                self.items.iloc[segments.bounds[cut.start] : segments.bounds[cut.stop]],
            )
            for cut in chunks(np.diff(bounds) * segments.sizes, PAIRS_A_SHARD)
        ]

    def _slice(self, query_rows: slice, items: pd.DataFrame) -> Self:
        queries = self.queries.iloc[query_rows]
        inside = self.labels["query"].between(queries.index.min(), queries.index.max())
        return replace(self, queries=queries, items=items, labels=self.labels[inside].reset_index(drop=True))

    @cached_property
    def digest(self) -> str:
        """Names everything that a model can see, which leaves out the labels."""
        return digest(table_digest(self.queries), table_digest(self.items), self.ordered, self.shared)


def stable_hash(ids: Any) -> Array:
    """Numbers that put text ids in an order that is fixed, yet says nothing about them."""
    return np.asarray(pd.util.hash_array(np.asarray(ids, object), categorize=False))


def fixed_share(ids: Any, share: float) -> Array:
    """A mask of about this share of the ids. Whether one is in it doesn't depend on the others."""
    return np.asarray(stable_hash(ids) / 2**64 <= share)


def joined(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One row for each key, ascending, with each column in one piece: Arrow copies a split one on every look-up."""
    table = pd.concat(tables)
    keys, rows = np.unique(table.index, return_index=True)
    columns = {name: column.array.take(rows) for name, column in table.items()}
    return pd.DataFrame(columns, index=pd.Index(keys, name=table.index.name), copy=False)


def table_digest(table: pd.DataFrame) -> str:
    hasher = hashlib.sha256()
    for start in range(0, len(table), 100_000):  # hashing copies the text, so a piece at a time
        hasher.update(pd.util.hash_pandas_object(table.iloc[start : start + 100_000]).to_numpy().tobytes())
    return digest(hasher.hexdigest(), list(table))


def _columns(table: pd.DataFrame, side: Side) -> dict[str, Any]:
    """As a dict, since changes to a DataFrame are slow enough to show when one query is ranked."""
    if "id" not in table:
        raise UserError(f"the {side} table needs a column called id.")
    columns = dict(table.items())
    ids = columns["id"].astype(str)
    if not ids.is_unique:
        raise UserError(f"{side} id {ids[ids.duplicated()].iloc[0]!r} appears twice. Ids must be unique.")
    pools = columns["pool"].astype(str) if "pool" in columns else pd.Series("", table.index, str)
    return columns | {"id": ids, "pool_id": pools}


def _keyed(columns: dict[str, Any], side: Side, *minor_orders: Any) -> pd.DataFrame:
    order = np.lexsort((*minor_orders, columns["pool"]))
    in_order = {name: getattr(column, "array", column).take(order) for name, column in columns.items()}
    return pd.DataFrame(in_order, pd.Index(np.arange(len(order), dtype=np.int32), name=side), copy=False)


def _keyed_labels(labels: pd.DataFrame | None, queries: pd.DataFrame, items: pd.DataFrame) -> pd.DataFrame:
    if labels is None:
        return pd.DataFrame({side: np.empty(0, np.int32) for side in SIDES} | {"relevance": np.empty(0, np.float32)})
    labels = labels.assign(relevance=labels.get("relevance", 1.0)).astype({"relevance": np.float32})
    for side, table in (("query", queries), ("item", items)):
        keys = pd.Index(table["id"]).get_indexer(labels[side].astype(str))
        if (keys < 0).any():
            raise UserError(f"a label names the {side} {labels[side][keys < 0].iloc[0]!r}, which doesn't exist.")
        labels[side] = keys.astype(np.int32)
    if (queries["pool"].to_numpy()[labels["query"]] != items["pool"].to_numpy()[labels["item"]]).any():
        raise UserError("a label joins a query to an item of another pool.")
    labels = labels[labels["relevance"] > 0].sort_values(["query", "item", "relevance"])
    return labels.drop_duplicates(["query", "item"], keep="last", ignore_index=True)
