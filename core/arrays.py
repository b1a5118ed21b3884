"""Arithmetic on flat arrays whose consecutive segments are groups, such as the candidates of each query."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[Any]


class Segments:
    """The segments of equal values in `keys`."""

    def __init__(self, keys: Array) -> None:
        self.starts: Array = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]][: len(keys)])
        self.bounds: Array = np.r_[self.starts, len(keys)]
        self.sizes: Array = np.diff(self.bounds)
        self.keys: Array = keys[self.starts]

    def slices(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(self.bounds.tolist())]

    def spread(self, per_segment: Array) -> Array:
        """Repeat each segment's value on all of its rows."""
        return np.repeat(per_segment, self.sizes)

    def places(self) -> Array:
        """Each row's place in its segment, from 0."""
        return np.arange(self.sizes.sum()) - self.spread(self.starts)

    def sum(self, values: Array) -> Array:
        return np.asarray(np.add.reduceat(values, self.starts, dtype=np.float64))

    def max(self, values: Array) -> Array:
        return np.asarray(np.fmax.reduceat(values, self.starts))

    def cumsum(self, values: Array) -> Array:
        """Afresh in each segment, so that its rounding doesn't depend on which others are here."""
        segments = self.spread(np.arange(len(self.starts)))
        return np.asarray(pd.Series(values, dtype=np.float64).groupby(segments, sort=False).cumsum())

    def softmax(self, logits: Array) -> Array:
        weights = np.exp(logits.astype(np.float64) - self.spread(self.max(logits)))
        return np.asarray(weights / self.spread(self.sum(weights)))


def chunks(sizes: Array, limit: int) -> list[slice]:
    """Cut a sequence into slices whose sizes add up to at most `limit`. A larger element stands alone."""
    totals = np.r_[0, np.cumsum(sizes)]
    bounds = [0]
    while bounds[-1] < len(sizes):
        end = int(np.searchsorted(totals, totals[bounds[-1]] + limit, side="right")) - 1
        bounds.append(max(end, bounds[-1] + 1))
    return [slice(*pair) for pair in pairwise(bounds)]


def stack_padded(arrays: Sequence[Array]) -> Array:
    """Stack arrays of unlike shapes, each padded with zeros at the end of every dimension."""
    stacked = np.zeros((len(arrays), *np.max([each.shape for each in arrays], 0)), arrays[0].dtype)
    for own, array in zip(stacked, arrays, strict=True):
        own[tuple(map(slice, array.shape))] = array
    return stacked


def pair_keys(queries: Any, items: Any) -> Array:
    """One integer for each pair of a query key and an item key."""
    keys: Array = np.asarray(queries, np.int64) << 32 | np.asarray(items, np.int64)
    return keys
