"""`ScoreMatrix`: sibling queries against one list of items, for heads in which queries see each other."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rankstack.backbones.devices import to_device
from rankstack.core.arrays import Array, Segments, stack_padded
from rankstack.core.data import RankingSet
from rankstack.heads.base import Slate, columns_of, labels_of
from rankstack.heads.losses import Labels, RankingLoss

PADDING_LOGIT = -1e9  # finite, since a learnt weight times infinity has no gradient


def sibling_groups(data: RankingSet, slates: Sequence[Slate]) -> list[Sequence[Slate]]:
    siblings = data.column("query", "siblings", [slate.query for slate in slates])
    return [slates[rows] for rows in Segments(siblings).slices()]


@dataclass(frozen=True)
class ScoreMatrix:
    slates: Sequence[Slate]
    queries: Array  # ascending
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

    def split(self, most_pairs: int) -> Iterator[Self]:
        """Into matrices with at most so many pairs of a query with an item, or with a query, but no less than a row.

        Each has all the items, and queries that favour nearby ones.
        """
        most_queries = max(min(most_pairs // len(self.items), math.isqrt(most_pairs)), 1)
        count = math.ceil(len(self.queries) / most_queries)
        for rows in map(np.sort, np.array_split(np.argsort(self.prior.argmax(1), kind="stable"), count)):
            yield type(self)([self.slates[row] for row in rows], self.queries[rows], self.items, self.prior[rows])

    def sampled(self, most_items: int, rng: np.random.Generator) -> Self:
        """With no more items than that: its queries' positives, and others at random."""
        if len(self.items) <= most_items:
            return self
        is_positive = np.isin(self.items, np.concatenate([slate.positives for slate in self.slates]))
        return self.select(np.sort(np.argsort(rng.random(len(self.items)) - is_positive)[:most_items]))

    def pairs(self, **padded: Array) -> pd.DataFrame:
        """A row for each query and item, with a column for each of these matrices, whose padding is dropped."""
        queries, items = self.prior.shape
        keys = {"query": self.queries.repeat(items), "item": np.tile(self.items, queries)}
        return pd.DataFrame(keys | {name: matrix[:queries, :items].ravel() for name, matrix in padded.items()})

    def dense(self, pairs: pd.DataFrame, *names: str) -> Array:
        """These columns of a table of pairs, which is sorted by query: [names, queries, items], 0 where unlisted."""
        listed = pairs["query"].to_numpy()
        starts, ends = listed.searchsorted(np.array([self.queries, self.queries + 1], listed.dtype))
        rows = np.arange(len(starts)).repeat(ends - starts)
        own = np.arange(len(rows)) + (ends - (ends - starts).cumsum())[rows]
        columns = columns_of(pairs["item"].to_numpy()[own], self.items)
        shown = columns >= 0
        matrices = np.zeros((len(names), *self.prior.shape), np.float32)
        matrices[:, rows[shown], columns[shown]] = [pairs[name].to_numpy()[own[shown]] for name in names]
        return matrices

    def positions(self, data: RankingSet) -> Array:
        """Each query's true position, from 0 to 1."""
        labelled = data.labels["query"].to_numpy()
        rows = labelled.searchsorted(self.queries.astype(labelled.dtype))
        return np.asarray(data.labels["position"].to_numpy()[rows])


class Targets(NamedTuple):
    """What a padded batch of matrices is to learn: their slates' labels, and where each slate lies in the batch."""

    loss: RankingLoss
    labels: Labels  # [slates, items]
    rows: Any  # [slates]: among the batch's rows, padding included
    positions: Any  # [batch, queries]: the true ones, in an ordered pool

    @classmethod
    def of(cls, data: RankingSet, matrices: Sequence[ScoreMatrix]) -> Self:
        slates = [slate for matrix in matrices for slate in matrix.slates]
        columns = [columns_of(slate.items, matrix.items) for matrix in matrices for slate in matrix.slates]
        is_pair = stack_padded([np.ones(matrix.prior.shape, bool) for matrix in matrices])  # [batch, queries, items]
        is_query = is_pair[:, :, 0]
        positions = stack_padded([each.positions(data) for each in matrices]) if data.ordered else np.empty(0)
        labels = labels_of(slates, columns, is_pair[is_query])
        return cls(slates[0].loss, labels, np.flatnonzero(is_query), positions.astype(np.float32))

    def to(self, device: torch.device) -> Self:
        return type(self)(
            self.loss, self.labels.to(device), to_device(self.rows, device), to_device(self.positions, device)
        )

    def real(self, padded: Tensor) -> Tensor:
        """[batch, queries, …] without its padded queries: [slates, …]."""
        return padded.flatten(0, 1).index_select(0, self.rows)

    def ranking_loss(self, logits: Tensor) -> Tensor:
        """The stage's loss, summed over the slates, from [batch, queries, items]."""
        return self.loss.summed(self.real(logits), self.labels)


def masked(logits: Tensor, is_real: Tensor) -> Tensor:
    """So that padding gets no share of a softmax."""
    return logits.masked_fill(~is_real, PADDING_LOGIT)
