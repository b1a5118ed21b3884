"""`ScoreMatrix`: sibling queries against one list of items, for heads in which queries see each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array, Segments
from rankstack.core.data import RankingSet
from rankstack.heads.base import Slate


def sibling_groups(data: RankingSet, slates: Sequence[Slate]) -> list[Sequence[Slate]]:
    siblings = data.column("query", "siblings", [slate.query for slate in slates])
    return [slates[rows] for rows in Segments(siblings).slices()]


@dataclass(frozen=True)
class ScoreMatrix:
    slates: Sequence[Slate]
    queries: Array
    items: Array  # ascending, and so in the pool's order
    prior: Array  # [queries, items]: the earlier stage's probabilities

    @classmethod
    def of(cls, slates: Sequence[Slate]) -> Self:
        items = np.unique(np.concatenate([slate.items for slate in slates]))
        prior = np.zeros((len(slates), len(items)), np.float32)
        for row, slate in enumerate(slates):
            prior[row, items.searchsorted(slate.items)] = slate.prior
        return cls(slates, np.array([slate.query for slate in slates]), items, prior)

    def select(self, columns: Array) -> Self:
        return replace(self, items=self.items[columns], prior=self.prior[:, columns])

    def pairs(self, **matrices: Array) -> pd.DataFrame:
        """A row for each query and item, with a column for each of these matrices."""
        keys = {"query": self.queries.repeat(len(self.items)), "item": np.tile(self.items, len(self.queries))}
        return pd.DataFrame(keys | {name: matrix.ravel() for name, matrix in matrices.items()})

    def dense(self, pairs: pd.DataFrame, *names: str) -> Array:
        """These columns of a table of pairs, which is sorted by query: [names, queries, items], 0 where unlisted."""
        queries = pairs["query"].to_numpy()
        own = slice(*queries.searchsorted(np.array([self.queries[0], self.queries[-1] + 1], queries.dtype)))
        queries, items = queries[own], pairs["item"].to_numpy()[own]
        rows = self.queries.searchsorted(queries)
        columns = self.items.searchsorted(items).clip(max=len(self.items) - 1)
        inside = (self.queries[rows] == queries) & (self.items[columns] == items)
        matrices = np.zeros((len(names), *self.prior.shape), np.float32)
        matrices[:, rows[inside], columns[inside]] = [pairs[name].to_numpy()[own][inside] for name in names]
        return matrices

    def positions(self, data: RankingSet) -> Array:
        """Each query's true position, from 0 to 1."""
        labelled = data.labels["query"].to_numpy()
        rows = labelled.searchsorted(self.queries.astype(labelled.dtype))
        return np.asarray(data.labels["position"].to_numpy()[rows])
