"""A grid that trains end to end with its own text encoder, so that it needs no earlier neural stage."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.devices import is_gpu, trim_heap
from rankstack.backbones.embedder import Embedder, Pooling
from rankstack.backbones.tokenizer import Tokens
from rankstack.core.arrays import Array, stack_padded
from rankstack.core.data import SIDES, RankingSet
from rankstack.core.shard import Shard
from rankstack.core.templates import Template
from rankstack.heads.base import Batch, Loss, Process, Setup, Slate, TextHeadConfig, Verdict
from rankstack.heads.grid import Grid, GridConfig, MicroBatch, Truth, matrices_to_score, matrices_to_train
from rankstack.heads.grid_inputs import Inputs
from rankstack.heads.grid_network import Outputs
from rankstack.heads.score_matrix import ScoreMatrix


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


class Texts(NamedTuple):
    """Each query and each item of some matrices, once."""

    queries: Array  # ascending
    items: Array  # ascending
    sequences: list[Tokens]  # the queries', then the items'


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
        matrices = process.share(matrices_to_train(batch))
        if not matrices:
            return []
        micro_batches = [(each, Truth.of(data, each.matrices)) for each in self._micro_batches(batch.shard, matrices)]
        texts = self._texts(data, matrices)
        sequences = texts.sequences
        if self.config.token_dropout:
            sequences = [_thinned(tokens, self.config.token_dropout, batch.rng) for tokens in sequences]
        # One backward pass serves the encoder, so all micro-batches' activations are held unless they are recomputed.
        pairs = sum(each.inputs.prior.size for each, _ in micro_batches)
        recomputes = len(micro_batches) > 1 and pairs > 2 * self.batch_pairs

        def term(vectors: Tensor, micro_batch: MicroBatch, truth: Truth) -> Tensor:
            if recomputes and not is_gpu(self.device):
                trim_heap()
            return self._loss(self._with_vectors(micro_batch, texts, vectors), truth)

        def loss() -> Tensor:
            vectors = self.embedder(sequences)
            # Reentrant, so that no graph outlives its pass: its small nodes would pin gigabytes of freed heap.
            run = partial(recomputed, term, use_reentrant=True) if recomputes else term
            return process.mean(torch.stack([run(vectors, *each) for each in micro_batches]).sum(), len(batch.slates))

        return [loss]

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        matrices = matrices_to_score(shard.data, slates)
        texts = self._texts(shard.data, matrices)
        vectors = self.embedder(texts.sequences)
        return Verdict.concat(
            self._verdict(shard.data, each.matrices, self._with_vectors(each, texts, vectors))
            for each in self._micro_batches(shard, matrices)
        )

    def prompts(self, data: RankingSet, slates: Sequence[Slate]) -> list[Tokens]:
        return self._texts(data, [ScoreMatrix.of([slate]).select(np.arange(1)) for slate in slates]).sequences

    def save(self, folder: Path) -> None:
        self.embedder.save(folder)
        super().save(folder)

    def _member_loss(self, inputs: Inputs, outputs: Outputs, truth: Truth) -> Tensor:
        assert outputs.similarity is not None
        as_a_retriever = truth.targets.ranking_loss(outputs.similarity)
        return super()._member_loss(inputs, outputs, truth) + self.config.similarity_weight * as_a_retriever

    def _texts(self, data: RankingSet, matrices: Sequence[ScoreMatrix]) -> Texts:
        queries = np.unique(np.concatenate([each.queries for each in matrices]))
        items = np.unique(np.concatenate([each.items for each in matrices]))
        sequences = [
            tokens
            for side, keys in zip(SIDES, (queries, items), strict=True)
            for tokens in self.embedder.tokenise(self.templates[side].own_drafts(data, keys), side)
        ]
        return Texts(queries, items, sequences)

    def _with_vectors(self, micro_batch: MicroBatch, texts: Texts, vectors: Tensor) -> Inputs:
        """The encoder's `vectors` of the `texts` join any that earlier stages kept."""

        def gathered(rows: list[Array]) -> Tensor:
            return torch.nn.functional.embedding(self.tensor(stack_padded(rows), torch.long), vectors)

        matrices, inputs = micro_batch.matrices, micro_batch.inputs.to(self.device)
        queries = gathered([texts.queries.searchsorted(each.queries) for each in matrices])
        items = gathered([len(texts.queries) + texts.items.searchsorted(each.items) for each in matrices])
        return inputs._replace(
            query_vectors=torch.cat([inputs.query_vectors, queries], 2),
            item_vectors=torch.cat([inputs.item_vectors, items], 2),
        )


def _thinned(tokens: Tokens, share: float, rng: np.random.Generator) -> Tokens:
    """The two tokens at each end stay, since they hold the special ones, and a short text has little else."""
    keep = rng.random(len(tokens.ids)) >= share
    keep[: max(tokens.unpooled, 2)] = keep[-2:] = True
    return Tokens(list(compress(tokens.ids, keep)), unpooled=tokens.unpooled)


@torch.no_grad()
def _dimensions(embedder: Embedder) -> int:
    return int(embedder([Tokens([0])]).shape[1])
