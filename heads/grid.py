"""A small network over a whole query-by-item table of earlier scores and cached vectors."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from rankstack.core import ordered
from rankstack.core.arrays import Array
from rankstack.core.data import SIDES, RankingSet
from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json
from rankstack.core.scores import Scores
from rankstack.core.settings import Share
from rankstack.core.shard import Shard
from rankstack.heads.base import Batch, HeadConfig, Loss, Process, Reranker, Setup, Slate, Verdict, matrix_loss
from rankstack.heads.grid_network import GridNetwork, Inputs, Outputs, Sizes, TransformerGridNetwork
from rankstack.heads.pool_encoder import PoolEncoderShape
from rankstack.heads.score_matrix import ScoreMatrix, sibling_groups

SIZES = "grid.json"
FLOOR = 1e-6
SHARPNESSES = (8, 24)
BASELINE_COSINE = 0.3  # about the cosine of two unrelated texts of one pool


class GridConfig(HeadConfig):
    input: str
    """The stage whose ranking it changes."""
    features: list[str] = Field(default_factory=list)
    """More stages whose scores it reads."""
    hints: list[str] = Field(default_factory=list)
    """The same in a few channels each, for many like stages that would otherwise be overfitted."""
    vectors: list[str] = Field(default_factory=list)
    """Two-tower stages whose vectors it reads. A frozen one is safest: all folds then share one space."""
    width: int = Field(48, gt=0, multiple_of=4)
    layers: PositiveInt = 4
    transformer_layers: NonNegativeInt = 0
    """Of a transformer over the `vectors` of all the siblings and their items, whose states the grid then reads."""
    transformer_width: int = Field(128, gt=0, multiple_of=4)
    transformer_dropout: Share = 0.1
    vector_dropout: Share = 0.7
    """At 1 it reads only the vectors' cosines, which is best where a few groups wrote all the training data."""
    members: PositiveInt = 1
    """Train this many networks side by side, and average them."""
    before_weight: NonNegativeFloat = 4.0
    """Of the loss on whether a query lies before or after each item's end, in an ordered pool."""
    order_weight: NonNegativeFloat = 0.5
    """Of the loss on the order of queries that share an item."""
    regression_weight: NonNegativeFloat = 3.0
    """Of the absolute error of the position that the transformer regresses, in an ordered pool."""

    @model_validator(mode="after")
    def _has_vectors_for_its_transformer(self) -> Self:
        if self.transformer_layers and not self.has_vectors:
            raise ValueError("transformer_layers needs vectors, and a vector_dropout under 1.")
        return self

    @property
    def has_vectors(self) -> bool:
        return bool(self.vectors) and self.vector_dropout < 1

    @property
    def reads_prior(self) -> bool:
        return True

    def stages_read(self) -> list[str]:
        return [*self.features, *self.hints]

    def vectors_read(self) -> list[str]:
        return self.vectors


class Grid(Reranker[GridConfig]):
    Config: ClassVar[type[GridConfig]] = GridConfig
    needs_answer = False

    def __init__(self, config: GridConfig, setup: Setup, own_dimensions: int = 0) -> None:
        """A subclass may add vectors of its own, with `own_dimensions`, to those of earlier stages."""
        super().__init__(config, setup)
        self.stages = list(dict.fromkeys([config.input, *config.features, *config.vectors]))
        if setup.training:
            query, item = setup.training.data.labels.iloc[0][["query", "item"]].astype(int)
            example = self._inputs(setup.training, ScoreMatrix.of([Slate(query, np.array([item]), np.ones(1))]))
            sizes = Sizes.of(example, setup.training.data.ordered)
            self.sizes = sizes._replace(vectors=sizes.vectors + own_dimensions)
        elif setup.start and (setup.start / SIZES).is_file():
            self.sizes = Sizes(**read_json(setup.start / SIZES))
        else:
            raise UserError("a grid has no pretrained weights, so the stage has to train.")
        networks = torch.nn.ModuleList(self._network() for _ in range(config.members))
        self.networks = self.own_layers(networks, setup)

    def losses(self, batch: Batch, process: Process) -> list[Loss]:
        data = batch.shard.data

        def loss(matrix: ScoreMatrix, inputs: Inputs) -> Tensor:
            return process.mean(self._loss(data, matrix, inputs), len(batch.slates))

        matrices = map(ScoreMatrix.of, process.share(sibling_groups(data, batch.slates)))
        return [partial(loss, matrix, self._inputs(batch.shard, matrix)) for matrix in matrices]

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        matrices = list(map(ScoreMatrix.of, sibling_groups(shard.data, slates)))
        return self._verdict(shard.data, matrices, map(partial(self._inputs, shard), matrices))

    def save(self, folder: Path) -> None:
        self.save_layers(self.networks, folder)
        write_json(folder / SIZES, self.sizes._asdict())

    def _network(self) -> torch.nn.Module:
        config = self.config
        grid = (self.sizes, config.width, config.layers, config.vector_dropout)
        if config.transformer_layers:
            shape = PoolEncoderShape(config.transformer_width, config.transformer_layers, config.transformer_dropout)
            return TransformerGridNetwork(*grid, shape)
        return GridNetwork(*grid)

    def _loss(self, data: RankingSet, matrix: ScoreMatrix, inputs: Inputs) -> Tensor:
        """Summed over the queries, and averaged over the members."""
        return torch.stack([self._network_loss(data, matrix, outputs) for outputs in self._read(inputs)]).mean()

    def _network_loss(self, data: RankingSet, matrix: ScoreMatrix, outputs: Outputs) -> Tensor:
        loss = matrix_loss(outputs.pointer, matrix.slates, matrix.items)
        if not data.ordered:
            return loss
        (places, counts), truth = data.places(matrix.items), matrix.positions(data)
        loss = loss + self._order_loss(outputs, self.tensor(truth * counts[0]), self.tensor(places))
        if outputs.position is None:
            return loss
        return loss + self.config.regression_weight * (outputs.position - self.tensor(truth)).abs().sum()

    def _verdict(self, data: RankingSet, matrices: Sequence[ScoreMatrix], inputs: Iterable[Inputs]) -> Verdict:
        pairs, positions = [], []
        for matrix, own in zip(matrices, inputs, strict=True):
            members = self._read(own)
            probability = torch.stack([each.pointer.softmax(1) for each in members]).mean(0)
            pairs.append(matrix.pairs(score=probability.clamp(min=1e-30).log().cpu().numpy()))
            if data.ordered:
                before = torch.stack([each.before.sigmoid() for each in members]).mean(0)
                order = torch.stack([each.order.sigmoid() for each in members]).mean(0)
                columns, inside = _decode(*(each.cpu().numpy() for each in (probability, before, order)))
                place, count = data.places(matrix.items[columns])
                positions.append(pd.DataFrame({"position": (place + inside) / count}, index=matrix.queries))
        return Verdict(pd.concat(pairs), pd.concat(positions) if positions else None)

    def _read(self, inputs: Inputs) -> list[Outputs]:
        placed = Inputs(*(tensor.to(self.device) for tensor in inputs))
        return [network(placed) for network in self.networks]

    def _order_loss(self, outputs: Outputs, truth: Tensor, places: Tensor) -> Tensor:
        """`truth` is each query's position, counted in items."""
        bce = partial(torch.nn.functional.binary_cross_entropy_with_logits, reduction="none")
        is_before = truth[:, None] < places + 1  # [queries, items]
        # Each item on the wrong side is one inversion, so these are summed, and only scaled down a little.
        before = bce(outputs.before, is_before.float()).sum() / len(places) ** 0.5
        share_an_item = (truth.floor()[:, None] == truth.floor()) & (truth[:, None] != truth)  # [queries, queries]
        errors = bce(outputs.order, (truth[:, None] < truth).float()) * share_an_item
        order = errors.sum(1) / share_an_item.sum(1).clamp(min=1)
        loss: Tensor = self.config.before_weight * before + self.config.order_weight * order.sum()
        return loss

    def _inputs(self, shard: Shard, matrix: ScoreMatrix) -> Inputs:
        data = shard.data
        queries = _signed_log(data.numbers("query").to_numpy()[data.rows("query", matrix.queries)])
        items = _signed_log(data.numbers("item").to_numpy()[data.rows("item", matrix.items)])
        if data.ordered:
            place, count = data.places(matrix.items)
            items = np.column_stack([items, ordered.centres(data, matrix.items), place == 0, place == count - 1])
        query_vectors, item_vectors = (
            [shard.inputs[name].vectors(side, keys) for name in self.config.vectors]
            for side, keys in zip(SIDES, (matrix.queries, matrix.items), strict=True)
        )
        cosines = [each @ each.T for each in query_vectors]
        similarities = [np.sqrt(matrix.prior) @ np.sqrt(matrix.prior).T, *cosines]
        neighbours = [_neighbour_weights(each, sharpness) for each in cosines for sharpness in SHARPNESSES]
        cells = [
            each for name in self.stages for each in _channels(matrix, shard.inputs[name], neighbours, data.ordered)
        ]
        cells += [each for name in self.config.hints for each in _hint(matrix, shard.inputs[name], data.ordered)]
        if self.config.vector_dropout == 1:
            query_vectors = item_vectors = []
        difference = np.sign(queries[:, None] - queries)
        arrays = Inputs(
            prior=np.log(matrix.prior.clip(FLOOR)),
            cells=np.stack(cells, -1),
            queries=queries,
            items=items,
            query_pairs=np.dstack(
                [
                    *(4 * each for each in (*similarities, *neighbours)),
                    np.eye(len(queries)),
                    difference,
                    difference == 0,
                ]
            ),
            query_vectors=np.hstack([np.empty((len(queries), 0)), *query_vectors]),
            item_vectors=np.hstack([np.empty((len(items), 0)), *item_vectors]),
        )
        return Inputs(*(torch.from_numpy(array.astype(np.float32)) for array in arrays))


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


def _decode(probability: Array, before: Array, order: Array) -> tuple[Array, Array]:
    """Each query's column, which is its median, and how far into that item it lies."""
    cumulative = probability.cumsum(1)  # [queries, items]
    reached = (cumulative + np.maximum.accumulate(before, 1)) / 2
    columns = np.minimum((reached < 0.5).sum(1), reached.shape[1] - 1)
    # The probability that the row's query comes first: in an earlier item, or earlier in the same one.
    is_earlier = probability @ (1 - cumulative).T + (probability @ probability.T) * order  # [queries, queries]
    share_an_item = columns[:, None] == columns
    expected_rank = (is_earlier * share_an_item).sum(0) - is_earlier.diagonal()
    return columns, (0.5 + expected_rank) / share_an_item.sum(0)
