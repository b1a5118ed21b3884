"""A small network over a whole query-by-item table of earlier scores and cached vectors."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from rankstack.backbones.batching import by_area
from rankstack.backbones.devices import is_gpu, to_device
from rankstack.core.arrays import Array, stack_padded
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json
from rankstack.core.settings import Share
from rankstack.core.shard import Shard
from rankstack.heads.base import Batch, HeadConfig, Loss, Process, Reranker, Setup, Slate, Verdict
from rankstack.heads.grid_inputs import Inputs, Sources, inputs_of
from rankstack.heads.grid_network import GridNetwork, Outputs, Sizes, TransformerGridNetwork
from rankstack.heads.pool_encoder import PoolEncoderShape
from rankstack.heads.score_matrix import ScoreMatrix, Targets, sibling_groups

SIZES = "grid.json"
# The most pairs in one matrix. Memory grows with them, so more siblings than that are read in groups.
MOST_PAIRS_TO_TRAIN, MOST_PAIRS_TO_SCORE = 2**15, 2**17
MOST_ITEMS_TO_TRAIN = 1024  # the transformer's work grows with their square
CPU_PAIRS_A_TOKEN, GPU_PAIRS_A_TOKEN = 4, 32  # a micro-batch's budget of padded pairs, by runtime.batch_tokens
CPU_PASS_COST = 1000  # the padded pairs that take a CPU as long as one more pass does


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


class MicroBatch(NamedTuple):
    """Matrices that the network reads in one pass."""

    matrices: list[ScoreMatrix]
    inputs: Inputs  # on the host


class Truth(NamedTuple):
    targets: Targets
    places: Any  # [batch, items]: each item's place in its ordered pool
    pool_sizes: Any  # [batch, 1]

    @classmethod
    def of(cls, data: RankingSet, matrices: Sequence[ScoreMatrix]) -> Self:
        if not data.ordered:
            return cls(Targets.of(data, matrices), np.empty(0), np.empty(0))
        places, sizes = zip(*(data.places(matrix.items) for matrix in matrices), strict=True)
        return cls(Targets.of(data, matrices), stack_padded(places), stack_padded(sizes)[:, :1])

    def to(self, device: torch.device) -> Self:
        return type(self)(self.targets.to(device), to_device(self.places, device), to_device(self.pool_sizes, device))


class Grid(Reranker[GridConfig]):
    Config: ClassVar[type[GridConfig]] = GridConfig
    version = 2
    needs_answer = False

    def __init__(self, config: GridConfig, setup: Setup, own_dimensions: int = 0) -> None:
        """A subclass may add vectors of its own, with `own_dimensions`, to those of earlier stages."""
        super().__init__(config, setup)
        features = list(dict.fromkeys([config.input, *config.features, *config.vectors]))
        self.sources = Sources(features, config.hints, config.vectors, only_cosines=config.vector_dropout == 1)
        self.runtime = setup.runtime
        if setup.training:
            query, item = setup.training.data.labels.iloc[0][["query", "item"]].astype(int)
            example = ScoreMatrix.of([Slate(query, np.array([item]), np.ones(1))])
            sizes = Sizes.of(inputs_of(setup.training, example, self.sources), setup.training.data.ordered)
            self.sizes = sizes._replace(vectors=sizes.vectors + own_dimensions)
        elif setup.start and (setup.start / SIZES).is_file():
            self.sizes = Sizes(**read_json(setup.start / SIZES))
        else:
            raise UserError("a grid has no pretrained weights, so the stage has to train.")
        networks = torch.nn.ModuleList(self._network() for _ in range(config.members))
        self.networks = self.own_layers(networks, setup)

    @property
    def batch_pairs(self) -> int:
        """It follows a backbone's budget, which is halved when memory runs out."""
        tokens = min([self.runtime.batch_tokens, *(each.batch_tokens for each in self.transformers())])
        return tokens * (GPU_PAIRS_A_TOKEN if is_gpu(self.device) else CPU_PAIRS_A_TOKEN)

    def losses(self, batch: Batch, process: Process) -> list[Loss]:
        def loss(inputs: Inputs, truth: Truth) -> Tensor:
            return process.mean(self._loss(inputs.to(self.device), truth), len(batch.slates))

        data = batch.shard.data
        micro_batches = self._micro_batches(batch.shard, process.share(matrices_to_train(batch)))
        return [partial(loss, each.inputs, Truth.of(data, each.matrices)) for each in micro_batches]

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        micro_batches = self._micro_batches(shard, matrices_to_score(shard.data, slates))
        return Verdict.concat(
            self._verdict(shard.data, each.matrices, each.inputs.to(self.device)) for each in micro_batches
        )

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

    def _micro_batches(self, shard: Shard, matrices: Sequence[ScoreMatrix]) -> Iterable[MicroBatch]:
        """A GPU takes about as long over a small pass as over a full one, so it gets as few as the budget allows."""
        most_padding = self.batch_pairs if is_gpu(self.device) else CPU_PASS_COST
        for group in by_area([matrix.prior.shape for matrix in matrices], self.batch_pairs, most_padding):
            own = [matrices[index] for index in group]
            yield MicroBatch(own, Inputs.stack([inputs_of(shard, matrix, self.sources) for matrix in own]))

    def _loss(self, inputs: Inputs, truth: Truth) -> Tensor:
        """Summed over the queries, and averaged over the members."""
        truth = truth.to(self.device)
        return torch.stack([self._member_loss(inputs, network(inputs), truth) for network in self.networks]).mean()

    def _member_loss(self, inputs: Inputs, outputs: Outputs, truth: Truth) -> Tensor:
        targets = truth.targets
        loss = targets.ranking_loss(outputs.pointer)
        if not self.sizes.ordered:
            return loss
        errors = self._order_errors(inputs, outputs, truth)  # [batch, queries]
        if outputs.position is not None:
            errors = errors + self.config.regression_weight * (outputs.position - targets.positions).abs()
        return loss + targets.real(errors).sum()

    def _order_errors(self, inputs: Inputs, outputs: Outputs, truth: Truth) -> Tensor:
        bce = partial(torch.nn.functional.binary_cross_entropy_with_logits, reduction="none")
        places = truth.targets.positions * truth.pool_sizes  # [batch, queries], counted in items
        own, others, is_item = places[:, :, None], places[:, None], inputs.is_item[:, None]

        is_before = own < truth.places[:, None] + 1  # [batch, queries, items]
        # Each item on the wrong side is one inversion, so these are summed, and only scaled down a little.
        before = (bce(outputs.before, is_before.float()) * is_item).sum(2) / is_item.sum(2).sqrt()

        share_an_item = (own.floor() == others.floor()) & (own != others) & inputs.is_query[:, None]
        errors = bce(outputs.order, (own < others).float()) * share_an_item  # [batch, queries, queries]
        order = errors.sum(2) / share_an_item.sum(2).clamp(min=1)
        weighted: Tensor = self.config.before_weight * before + self.config.order_weight * order
        return weighted

    def _verdict(self, data: RankingSet, matrices: Sequence[ScoreMatrix], inputs: Inputs) -> Verdict:
        def mean(members: Iterable[Tensor]) -> Array:
            return torch.stack(list(members)).mean(0).cpu().numpy()

        members = [network(inputs) for network in self.networks]
        probabilities = mean(each.pointer.softmax(2) for each in members)
        scores = np.log(probabilities.clip(1e-30))
        pairs = pd.concat(matrix.pairs(score=own) for matrix, own in zip(matrices, scores, strict=True))
        if not data.ordered:
            return Verdict(pairs)
        befores, orders = (
            mean(each.before.sigmoid() for each in members),
            mean(each.order.sigmoid() for each in members),
        )
        positions = []
        for matrix, probability, before, order in zip(matrices, probabilities, befores, orders, strict=True):
            queries, items = map(slice, matrix.prior.shape)
            columns, inside = _decode(probability[queries, items], before[queries, items], order[queries, queries])
            place, count = data.places(matrix.items[columns])
            positions.append((place + inside) / count)
        index = np.concatenate([matrix.queries for matrix in matrices])
        return Verdict(pairs, pd.DataFrame({"position": np.concatenate(positions)}, index))


def matrices_to_score(data: RankingSet, slates: Sequence[Slate]) -> list[ScoreMatrix]:
    whole = map(ScoreMatrix.of, sibling_groups(data, slates))
    return [part for matrix in whole for part in matrix.split(MOST_PAIRS_TO_SCORE)]


def matrices_to_train(batch: Batch) -> list[ScoreMatrix]:
    matrices = []
    for whole in map(ScoreMatrix.of, sibling_groups(batch.shard.data, batch.slates)):
        share_kept = min(MOST_ITEMS_TO_TRAIN / len(whole.items), 1)
        parts = whole.split(int(MOST_PAIRS_TO_TRAIN / share_kept))
        matrices += [part.sampled(MOST_ITEMS_TO_TRAIN, batch.rng) for part in parts]
    return matrices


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
