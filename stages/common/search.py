"""Exact top-k over each pool, a block of queries at a time."""

from collections.abc import Callable
from typing import Concatenate

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet
from rankstack.core.scores import Scores

SCORES_A_BLOCK = 2**25


def search(
    data: RankingSet, similarity: Callable[[slice, slice], Tensor], temperature: float, depth: int | None
) -> Scores:
    """`similarity` scores rows of the queries against rows of the items. Probabilities cover the whole pool."""
    query_keys, item_keys = data.queries.index.to_numpy(), data.items.index.to_numpy()
    blocks = []
    for queries, items in data.pools():
        size = items.stop - items.start
        step = max(1, SCORES_A_BLOCK // size)
        for start in range(queries.start, queries.stop, step):
            rows = slice(start, min(start + step, queries.stop))
            columns, best, probability = _best(similarity(rows, items), temperature, min(depth or size, size))
            block = (query_keys[rows].repeat(best.shape[1]), item_keys[items][columns], best, probability)
            blocks.append([column.ravel() for column in block])
    return Scores.ranked(*map(np.concatenate, zip(*blocks, strict=True)))


def _best(scores: Tensor, temperature: float, depth: int) -> list[Array]:
    """Each row's best columns, their scores and their probabilities. It works in place, since the block is large."""
    best, columns = scores.topk(depth, sorted=False)
    weights = scores.sub_(best.amax(1, keepdim=True)).div_(temperature).exp_()
    probability = weights.gather(1, columns) / weights.sum(1, keepdim=True)
    return [each.cpu().numpy() for each in (columns, best, probability)]


def search_vectors(data: RankingSet, queries: Tensor, items: Tensor, temperature: float, depth: int | None) -> Scores:
    with torch.no_grad():
        return search(data, lambda rows, columns: queries[rows] @ items[columns].T, temperature, depth)


class PerCatalogue[**P, T]:
    """Work on a set's items, done again only when they change, since all shards of a catalogue share them.

    Any further arguments have to follow from the items.
    """

    def __init__(self, work: Callable[Concatenate[RankingSet, P], T]) -> None:
        self._work = work
        self._last: list[tuple[pd.DataFrame, T]] = []

    def __call__(self, data: RankingSet, *more: P.args, **named: P.kwargs) -> T:
        if not (self._last and (self._last[0][0] is data.items or self._last[0][0].equals(data.items))):
            self._last.clear()  # first, so that two large results are never held at once
            self._last.append((data.items, self._work(data, *more, **named)))
        return self._last[0][1]
