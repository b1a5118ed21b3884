"""Embeds queries and items apart, with one shared backbone, and trains them by contrast."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.embedder import Embedder, Pooling, Similarity
from rankstack.backbones.input_format import InputFormat, passage_rows
from rankstack.backbones.tokenizer import Tokens
from rankstack.core.arrays import Array
from rankstack.core.data import SIDES, RankingSet, Side
from rankstack.core.settings import Affects
from rankstack.core.templates import Template
from rankstack.heads.base import (
    EVERY_ITEM,
    Batch,
    Loss,
    Process,
    Retriever,
    Setup,
    Slate,
    matrix_loss,
)
from rankstack.heads.passages import PassagesConfig

TEXTS_AT_ONCE = 8_192  # bounds the memory of token ids, and of the holes that passes leave in the heap


class TwoTowerConfig(PassagesConfig):
    pooling: Pooling = "auto"
    """`auto` is the checkpoint's own; failing that, the last token of a causal model or the mean."""
    similarity: Similarity = "auto"
    """`auto` is the checkpoint's own; failing that, the cosine."""
    append_eos: bool | None = None
    """End each text in the end token, for a causal model's last-token pooling. If not set, it does so unless the
    checkpoint is an embedder that was trained without."""
    temperature: PositiveFloat | None = None
    """If not set, 0.05 for unit vectors, and 1 for others."""
    learn_temperature: bool = False
    in_batch_negatives: bool = True
    """Every item in the batch is a negative for each query of its pool, across all processes."""
    cache_gradients: Annotated[bool, Affects.NOTHING] = False
    """Hold one micro-batch's activations at a time. Any batch size then fits, for one more forward pass. A step
    of over four times `runtime.batch_tokens` does so anyway."""

    def embedder(self, checkpoint: Checkpoint) -> Embedder:
        return Embedder(checkpoint, self.pooling, self.similarity, self.append_eos)

    def formats(self, checkpoint: Checkpoint) -> dict[Side, InputFormat]:
        return dict(zip(SIDES, map(self.embedder(checkpoint).format, SIDES), strict=True))

    def check_checkpoint(self, checkpoint: Checkpoint, trained: bool) -> None:
        self.embedder(checkpoint)


class TwoTower(Retriever[TwoTowerConfig]):
    Config = TwoTowerConfig
    version = 3

    def __init__(self, config: TwoTowerConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.embedder = config.embedder(Checkpoint(config.backbone, setup.start))
        self.embedder.load(setup.runtime, setup.trainable)
        self.embedder.backbone.cache_gradients = config.cache_gradients
        self.templates = {"query": Template(config.query, "query"), "item": Template(config.item, "item")}
        temperature = config.temperature or (0.05 if self.embedder.has_unit_vectors else 1.0)
        layers = nn.ParameterDict({"log_temperature": nn.Parameter(torch.tensor(math.log(temperature)))})
        self.layers = (
            self.own_layers(layers, setup) if config.learn_temperature else layers.requires_grad_(False).to(self.device)
        )

    def temperature(self) -> Tensor:
        temperature: Tensor = self.layers["log_temperature"].exp()
        return temperature

    def default_negatives(self, data: RankingSet) -> int:
        if not data.shared:
            return EVERY_ITEM
        return 0 if self.config.in_batch_negatives else 7

    def wants_siblings(self, data: RankingSet) -> bool:
        # A pool of their own is encoded once for all. In a catalogue, unrelated queries bring better negatives.
        return not data.shared

    def embed(self, data: RankingSet, side: Side) -> Tensor:
        """[rows, dimensions], or [items, passages, dimensions] where an item may have several."""
        keys = data.table(side).index.to_numpy()
        vectors = torch.empty(0)
        for start in range(0, len(keys), TEXTS_AT_ONCE):
            sequences, copies = self._distinct(data, side, keys[start : start + TEXTS_AT_ONCE])
            piece = self.embedder(sequences)[self.tensor(copies, torch.long)].squeeze(1)
            vectors = vectors if start else piece.new_empty(len(keys), *piece.shape[1:])
            vectors[start : start + len(piece)] = piece
        return vectors

    def losses(self, batch: Batch, process: Process) -> list[Loss]:
        data, slates = batch.shard.data, batch.slates
        queries = np.array([slate.query for slate in slates])
        items = np.unique(np.concatenate([slate.items for slate in slates]))
        compared = self._compared(data, slates, queries, items)
        query_texts, query_copies = self._distinct(data, "query", queries)
        item_texts, item_copies = self._distinct(data, "item", items)

        def loss() -> Tensor:
            # Both sides in one pass, since a GPU takes about as long over a small pass as over a full one.
            vectors = self._vectors(query_texts + item_texts, process)
            rows = self.tensor(np.r_[query_copies.ravel(), len(query_texts) + item_copies.ravel()], torch.long)
            query_vectors, passage_vectors = vectors.index_select(0, rows).split([len(queries), item_copies.size])
            similarities = (query_vectors @ passage_vectors.T).unflatten(1, item_copies.shape)
            logits = similarities.amax(2) / self.temperature()  # [queries, items]
            return matrix_loss(logits, slates, items, compared) / len(slates)  # every process computes all of it

        return [loss]

    def prompts(self, data: RankingSet, slates: Sequence[Slate]) -> list[Tokens]:
        queries, items = np.array([[slate.query, slate.items[0]] for slate in slates]).T
        return self._distinct(data, "query", queries)[0] + self._distinct(data, "item", items)[0]

    def save(self, folder: Path) -> None:
        self.embedder.save(folder)
        if self.config.learn_temperature:
            self.save_layers(self.layers, folder)

    def _distinct(self, data: RankingSet, side: Side, keys: Array) -> tuple[list[Tokens], Array]:
        """The distinct passages of these rows, and which of them each row has: [rows, passages]."""
        drafts, copies = self.templates[side].distinct_drafts(data, keys)
        most = self.config.passages if side == "item" else 1
        sequences = self.embedder.format(side).passages(drafts, most=most)
        return sequences, passage_rows(sequences, most)[copies]

    def _compared(self, data: RankingSet, slates: Sequence[Slate], queries: Array, items: Array) -> Array:
        """Which of the batch's items each query is compared with: [queries, items]."""
        compared: Array = data.column("query", "pool", queries)[:, None] == data.column("item", "pool", items)
        compared &= self.config.in_batch_negatives
        for row, slate in enumerate(slates):
            compared[row, np.isin(items, slate.positives)] = False  # its other positives are no negatives
            compared[row, items.searchsorted(slate.items)] = True
        return compared

    def _vectors(self, sequences: list[Tokens], process: Process) -> Tensor:
        """Each process encodes a share of the texts, and all get every vector, with its gradient."""
        padded = sequences + sequences[:1] * (-len(sequences) % process.total)
        own: Tensor = self.embedder(process.share(padded))
        return own if process.total == 1 else process.gather(own)
