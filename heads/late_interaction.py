"""Embeds each token of a query and of an item apart, and scores the pair by MaxSim, as ColBERT does."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.engines.transformers import MOST_PASSES_HELD
from rankstack.backbones.input_format import InputFormat, passage_rows
from rankstack.backbones.multi_vector import MultiVectorEncoder, Text
from rankstack.core.arrays import Array, chunks
from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError
from rankstack.core.shard import Shard
from rankstack.core.templates import Template
from rankstack.heads.base import Batch, Loss, Process, Reranker, Setup, Slate, Verdict, pairs_of, slate_loss
from rankstack.heads.passages import PassagesConfig
from rankstack.heads.score_matrix import sibling_groups

PASSES_SCORED_AT_ONCE = 32  # bounds the memory of token vectors. Within them, each distinct text is encoded once


class LateInteractionConfig(PassagesConfig):
    dimensions: PositiveInt | None = None
    """Project token states to this width with a new layer, as ColBERT does to 128. If not set, the checkpoint's
    own projection, or else none."""
    temperature: PositiveFloat | None = None
    """Divides the similarity. If not set, 1, or 0.05 for a checkpoint that averages over the query's tokens."""

    def formats(self, checkpoint: Checkpoint) -> dict[Side, InputFormat]:
        return MultiVectorEncoder(checkpoint, self.dimensions).formats

    def check_checkpoint(self, checkpoint: Checkpoint, trained: bool) -> None:
        self.encoder(checkpoint, trained)

    def encoder(self, checkpoint: Checkpoint, trained: bool) -> MultiVectorEncoder:
        encoder = MultiVectorEncoder(checkpoint, self.dimensions)
        if encoder.has_new_projection and not trained:
            raise UserError("dimensions adds a new projection, so the stage has to train.")
        return encoder


class Chunk(NamedTuple):
    """Some slates, and the distinct texts that they read."""

    slates: list[Slate]
    texts: list[Text]
    pairs: Array  # [pairs, 1 + passages]: which of the texts is the query, and which are the item


class LateInteraction(Reranker[LateInteractionConfig]):
    Config = LateInteractionConfig
    score_scope = "pair"

    def __init__(self, config: LateInteractionConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.encoder = config.encoder(Checkpoint(config.backbone, setup.start), setup.trainable)
        self.encoder.load(setup.runtime, setup.trainable)
        self.templates = {"query": Template(config.query, "query"), "item": Template(config.item, "item")}
        self.temperature = config.temperature or (0.05 if self.encoder.similarity == "meanmaxsim" else 1.0)

    def default_negatives(self, data: RankingSet) -> int:
        return 7

    def wants_siblings(self, data: RankingSet) -> bool:
        return not data.shared  # a pool of their own is encoded once for all

    def losses(self, batch: Batch, process: Process) -> list[Loss]:
        def loss(chunk: Chunk) -> Tensor:
            logits = self._logits(chunk).split([len(slate.items) for slate in chunk.slates])
            return process.mean(slate_loss(logits, chunk.slates), len(batch.slates))

        data = batch.shard.data
        groups = process.share(sibling_groups(data, batch.slates))
        return [partial(loss, chunk) for chunk in self._chunks(data, groups, MOST_PASSES_HELD)] if groups else []

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        chunked = self._chunks(shard.data, sibling_groups(shard.data, slates), PASSES_SCORED_AT_ONCE)
        return Verdict(pairs_of(slates, torch.cat(list(map(self._logits, chunked))).cpu().numpy()))

    def save(self, folder: Path) -> None:
        self.encoder.save(folder)

    def _logits(self, chunk: Chunk) -> Tensor:
        queries, passages = chunk.pairs[:, 0], chunk.pairs[:, 1:]
        scores = self.encoder.scores(chunk.texts, queries.repeat(passages.shape[1]), passages.ravel())
        return scores.view(passages.shape).amax(1) / self.temperature

    def _chunks(self, data: RankingSet, groups: Sequence[Sequence[Slate]], passes: int) -> list[Chunk]:
        """Whole groups of siblings, with as much text in each chunk as so many forward `passes` take."""
        keys = pairs_of([slate for group in groups for slate in group], 0.0)
        queries, query_rows = self._texts(data, "query", keys["query"].to_numpy())
        items, item_rows = self._texts(data, "item", keys["item"].to_numpy())
        texts, pairs = queries + items, np.c_[query_rows, len(queries) + item_rows]
        lengths = np.array([len(text.tokens.ids) for text in texts])
        by_group = np.split(pairs, np.cumsum([sum(len(slate.items) for slate in group) for group in groups])[:-1])
        costs = np.array([lengths[np.unique(own)].sum() for own in by_group])

        def chunk(cut: slice) -> Chunk:
            own = np.concatenate(by_group[cut])
            read = np.unique(own)
            slates = [slate for group in groups[cut] for slate in group]
            return Chunk(slates, [texts[row] for row in read], read.searchsorted(own))

        return list(map(chunk, chunks(costs, passes * self.encoder.backbone.batch_tokens)))

    def _texts(self, data: RankingSet, side: Side, keys: Array) -> tuple[list[Text], Array]:
        """The distinct passages of these rows, and which of them each row has: [rows, passages]."""
        drafts, copies = self.templates[side].distinct_drafts(data, keys)
        sequences = self.encoder.formats[side].passages(drafts, most=self.config.passages if side == "item" else 1)
        return [self.encoder.text(tokens, side) for tokens in sequences], passage_rows(sequences)[copies]
