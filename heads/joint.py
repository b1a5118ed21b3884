"""A grid that trains end to end with its own text encoder, so that it needs no earlier neural stage."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.embedder import Embedder, Pooling
from rankstack.backbones.tokenizer import Tokens
from rankstack.core.arrays import Array
from rankstack.core.data import SIDES, RankingSet
from rankstack.core.shard import Shard
from rankstack.core.templates import Template
from rankstack.heads.base import Batch, Loss, Process, Setup, Slate, TextHeadConfig, Verdict, matrix_loss
from rankstack.heads.grid import Grid, GridConfig
from rankstack.heads.grid_network import Inputs, Outputs
from rankstack.heads.score_matrix import ScoreMatrix, sibling_groups


class JointConfig(TextHeadConfig, GridConfig):
    pooling: Pooling = "auto"
    """`auto` is the checkpoint's own; failing that, the last token of a causal model or the mean."""
    transformer_layers: PositiveInt = 2
    """Of the transformer over the vectors of all the siblings and their items."""
    vector_dropout: float = Field(0.2, ge=0, lt=1)
    token_dropout: float = Field(0.0, ge=0, lt=1)
    """The share of each text's tokens to drop in training. Epochs get shorter, and texts harder to memorise."""
    similarity_weight: NonNegativeFloat = 0.5
    """Of the stage's `loss` on the encoder's cosines alone, which trains it as a retriever too."""

    @property
    def has_vectors(self) -> bool:
        return True

    def embedder(self, checkpoint: Checkpoint) -> Embedder:
        return Embedder(checkpoint, self.pooling, "cosine")

    def check_checkpoint(self, checkpoint: Checkpoint, trained: bool) -> None:
        self.embedder(checkpoint)


class Joint(Grid):
    Config: ClassVar[type[JointConfig]] = JointConfig
    config: JointConfig

    def __init__(self, config: JointConfig, setup: Setup) -> None:
        embedder = config.embedder(Checkpoint(config.backbone, setup.start))
        embedder.load(setup.runtime, setup.trainable)
        super().__init__(config, setup, own_dimensions=_dimensions(embedder) if setup.training else 0)
        self.embedder = embedder
        self.templates = {"query": Template(config.query, "query"), "item": Template(config.item, "item")}

    def losses(self, batch: Batch, process: Process) -> list[Loss]:
        data = batch.shard.data
        matrices = list(map(ScoreMatrix.of, process.share(sibling_groups(data, batch.slates))))
        if not matrices:
            return []
        inputs, (sequences, rows) = [self._inputs(batch.shard, each) for each in matrices], self._texts(data, matrices)
        if self.config.token_dropout:
            sequences = [_thinned(tokens, self.config.token_dropout, batch.rng) for tokens in sequences]

        def loss() -> Tensor:
            terms = map(partial(self._loss, data), matrices, self._with_vectors(inputs, sequences, rows))
            return process.mean(torch.stack(list(terms)).sum(), len(batch.slates))

        return [loss]

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        matrices = list(map(ScoreMatrix.of, sibling_groups(shard.data, slates)))
        inputs = [self._inputs(shard, each) for each in matrices]
        return self._verdict(shard.data, matrices, self._with_vectors(inputs, *self._texts(shard.data, matrices)))

    def prompts(self, data: RankingSet, slates: Sequence[Slate]) -> list[Tokens]:
        return self._texts(data, [ScoreMatrix.of([slate]).select(np.arange(1)) for slate in slates])[0]

    def save(self, folder: Path) -> None:
        self.embedder.save(folder)
        super().save(folder)

    def _network_loss(self, data: RankingSet, matrix: ScoreMatrix, outputs: Outputs) -> Tensor:
        assert outputs.similarity is not None
        as_a_retriever = matrix_loss(outputs.similarity, matrix.slates, matrix.items)
        return super()._network_loss(data, matrix, outputs) + self.config.similarity_weight * as_a_retriever

    def _texts(self, data: RankingSet, matrices: Sequence[ScoreMatrix]) -> tuple[list[Tokens], Array]:
        """Each query and item once, and which of them each matrix has: its queries, then its items."""
        queries = np.concatenate([each.queries for each in matrices])
        items = np.unique(np.concatenate([each.items for each in matrices]))
        sequences = [
            tokens
            for side, keys in zip(SIDES, (queries, items), strict=True)
            for tokens in self.embedder.tokenise(self.templates[side].own_drafts(data, keys), side)
        ]
        rows = [
            (queries.searchsorted(each.queries), len(queries) + items.searchsorted(each.items)) for each in matrices
        ]
        return sequences, np.concatenate([side for both in rows for side in both])

    def _with_vectors(self, inputs: Sequence[Inputs], sequences: list[Tokens], rows: Array) -> list[Inputs]:
        """The encoder's vectors join any that earlier stages kept."""
        sizes = [size for each in inputs for size in each.prior.shape]
        vectors = self.embedder(sequences).index_select(0, self.tensor(rows, torch.long)).split(sizes)
        return [
            each._replace(
                query_vectors=torch.cat([each.query_vectors.to(self.device), queries], 1),
                item_vectors=torch.cat([each.item_vectors.to(self.device), items], 1),
            )
            for each, queries, items in zip(inputs, vectors[::2], vectors[1::2], strict=True)
        ]


def _thinned(tokens: Tokens, share: float, rng: np.random.Generator) -> Tokens:
    """The two tokens at each end stay, since they hold the special ones, and a short text has little else."""
    keep = rng.random(len(tokens.ids)) >= share
    keep[: max(tokens.unpooled, 2)] = keep[-2:] = True
    return Tokens(list(compress(tokens.ids, keep)), unpooled=tokens.unpooled)


@torch.no_grad()
def _dimensions(embedder: Embedder) -> int:
    return int(embedder([Tokens([0])]).shape[1])
