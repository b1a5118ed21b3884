"""What a grid reads of one matrix: earlier stages' scores as channels, the task's numbers, and vectors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d

from rankstack.backbones.devices import to_device
from rankstack.core import ordered
from rankstack.core.arrays import Array, stack_padded
from rankstack.core.data import SIDES
from rankstack.core.scores import Scores
from rankstack.core.shard import Shard
from rankstack.heads.score_matrix import ScoreMatrix

FLOOR = 1e-6
SHARPNESSES = (8, 24)
BASELINE_COSINE = 0.3  # about the cosine of two unrelated texts of one pool


class Inputs(NamedTuple):
    """Of one matrix. A batch of them has one more dimension in front, and is padded with zeros."""

    prior: Any  # [queries, items]: the earlier log-probabilities
    cells: Any  # [queries, items, channels]
    queries: Any  # [queries, numbers]
    items: Any  # [items, numbers]
    query_pairs: Any  # [queries, queries, channels]
    query_vectors: Any  # [queries, dimensions]
    item_vectors: Any  # [items, dimensions]
    is_query: Any  # [queries]: False for padding
    is_item: Any  # [items]: the same

    @classmethod
    def stack(cls, each: Sequence[Self]) -> Self:
        return cls(*map(stack_padded, zip(*each, strict=True)))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(to_device(array, device) for array in self))


class Sources(NamedTuple):
    """The earlier stages that a grid reads, by name."""

    features: Sequence[str]
    hints: Sequence[str]
    vectors: Sequence[str]
    only_cosines: bool  # of the vectors


def inputs_of(shard: Shard, matrix: ScoreMatrix, sources: Sources) -> Inputs:
    data = shard.data
    queries = _signed_log(data.numbers("query").to_numpy()[data.rows("query", matrix.queries)])
    items = _signed_log(data.numbers("item").to_numpy()[data.rows("item", matrix.items)])
    if data.ordered:
        place, count = data.places(matrix.items)
        items = np.column_stack([items, ordered.centres(data, matrix.items), place == 0, place == count - 1])
    query_vectors, item_vectors = (
        [shard.inputs[name].vectors(side, keys) for name in sources.vectors]
        for side, keys in zip(SIDES, (matrix.queries, matrix.items), strict=True)
    )
    cosines = [each @ each.T for each in query_vectors]
    neighbours = [_neighbour_weights(each, sharpness) for each in cosines for sharpness in SHARPNESSES]
    cells = [
        each for name in sources.features for each in _channels(matrix, shard.inputs[name], neighbours, data.ordered)
    ]
    cells += [each for name in sources.hints for each in _hint(matrix, shard.inputs[name], data.ordered)]
    if sources.only_cosines:
        query_vectors = item_vectors = []

    similarities = [np.sqrt(matrix.prior) @ np.sqrt(matrix.prior).T, *cosines, *neighbours]
    difference = np.sign(queries[:, None] - queries)  # [queries, queries, numbers]
    query_pairs = [*(4 * each for each in similarities), np.eye(len(queries)), difference, difference == 0]
    return Inputs(
        prior=np.log(matrix.prior.clip(FLOOR)),
        cells=np.stack(cells, -1, dtype=np.float32),
        queries=queries.astype(np.float32),
        items=items.astype(np.float32),
        query_pairs=np.dstack(query_pairs).astype(np.float32),
        query_vectors=np.hstack([np.empty((len(queries), 0)), *query_vectors], dtype=np.float32),
        item_vectors=np.hstack([np.empty((len(items), 0)), *item_vectors], dtype=np.float32),
        is_query=np.ones(len(queries), bool),
        is_item=np.ones(len(items), bool),
    )


def _neighbour_weights(cosines: Array, sharpness: float) -> Array:
    """Weights over the other queries, by similarity. They add up to less than 1 where none is similar."""
    weights = np.exp(sharpness * (cosines - BASELINE_COSINE)) * (1 - np.eye(len(cosines)))
    return np.asarray(weights / (1 + weights.sum(1, keepdims=True)))


def _tables(matrix: ScoreMatrix, scores: Scores) -> tuple[Array, Array, Array, Array]:
    """A stage's probabilities, their logarithms, its own scores, and the logarithms standardised in each row."""
    probability, raw = matrix.dense(scores.pairs, "probability", "score")  # [queries, items]
    logs = np.log(probability.clip(FLOOR))
    standard = (logs - logs.mean(1, keepdims=True)) / (logs.std(1, keepdims=True) + 0.1) / 2
    return probability, logs / 5, 4 * _signed_log(raw), standard


def _hint(matrix: ScoreMatrix, scores: Scores, is_ordered: bool) -> list[Array]:
    probability, _, raw, standard = _tables(matrix, scores)
    return [raw, standard, standard - standard.max(0), *([probability.cumsum(1) - 0.5] if is_ordered else [])]


def _channels(matrix: ScoreMatrix, scores: Scores, neighbours: list[Array], is_ordered: bool) -> list[Array]:
    """One stage's scores of each pair, and of the same item for similar queries. Each is [queries, items]."""
    probability, logs, raw, standard = _tables(matrix, scores)
    channels = [probability, logs, raw, standard, standard - standard.max(0), standard - standard.mean(0)]
    channels += [weights @ standard for weights in neighbours]
    if is_ordered:
        reached = probability.cumsum(1) - 0.5
        channels += [reached, *(weights @ reached for weights in neighbours)]
        channels += [2 * gaussian_filter1d(standard, width, mode="nearest") for width in (1.5, 4)]
    return channels


def _signed_log(numbers: Array) -> Array:
    return np.asarray(np.nan_to_num(np.sign(numbers) * np.log1p(np.abs(numbers))) / 2)
