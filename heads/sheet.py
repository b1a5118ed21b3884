"""`Sheet`: sibling queries against one list of items, for heads in which queries see each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array, Runs
from rankstack.core.data import RankingSet
from rankstack.heads.base import Slate


def families(data: RankingSet, slates: Sequence[Slate]) -> list[Sequence[Slate]]:
    siblings = data.column("query", "siblings", [slate.query for slate in slates])
    return [slates[rows] for rows in Runs(siblings).slices()]


@dataclass(frozen=True)
class Sheet:
    queries: Array
    items: Array  # ascending, and so in the pool's order
    prior: Array  # queries by items, like the target
    target: Array  # a row adds up to 1, or to 0 where no answer is shown

    @classmethod
    def of(cls, slates: Sequence[Slate]) -> Self:
        items = np.unique(np.concatenate([slate.items for slate in slates]))
        prior, target = np.zeros((2, len(slates), len(items)), np.float32)
        for row, slate in enumerate(slates):
            columns = items.searchsorted(slate.items)
            prior[row, columns] = slate.prior
            target[row, columns[: len(slate.target)]] = slate.target
        return cls(np.array([slate.query for slate in slates]), items, prior, target)

    def showing(self, columns: Array) -> Self:
        target = self.target[:, columns]
        total = target.sum(1, keepdims=True)
        return type(self)(self.queries, self.items[columns], self.prior[:, columns], target / np.where(total, total, 1))

    def pairs(self, **tables: Array) -> pd.DataFrame:
        keys = {"query": self.queries.repeat(len(self.items)), "item": np.tile(self.items, len(self.queries))}
        return pd.DataFrame(keys | {name: table.ravel() for name, table in tables.items()})

    def spread(self, queries: Array, items: Array, values: Array) -> Array:
        """A queries-by-items table of values that are listed by pair, in ascending order of query."""
        rows = slice(*queries.searchsorted(np.array([self.queries[0], self.queries[-1] + 1], queries.dtype)))
        queries, items, values = queries[rows], items[rows], values[rows]
        row, column = self.queries.searchsorted(queries), self.items.searchsorted(items).clip(max=len(self.items) - 1)
        inside = (self.queries[row] == queries) & (self.items[column] == items)
        table = np.zeros(self.prior.shape, np.float32)
        table[row[inside], column[inside]] = values[inside]
        return table

    def relevance(self, data: RankingSet) -> Array:
        queries, items, relevance = (data.labels[name].to_numpy() for name in ("query", "item", "relevance"))
        return self.spread(queries, items, relevance)

    def positions(self, data: RankingSet) -> Array:
        queries = data.labels["query"].to_numpy()
        return np.asarray(data.labels["position"].to_numpy()[queries.searchsorted(self.queries.astype(queries.dtype))])
