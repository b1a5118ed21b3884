"""A trained head as a model that scores shards: a retriever by search, and a reranker by shortlist."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from rankstack.backbones.engines.transformers import within_memory
from rankstack.backbones.tokenizer import Tokens
from rankstack.core.arrays import Segments, chunks
from rankstack.core.data import RankingSet, Side
from rankstack.core.progress import progress
from rankstack.core.scores import Scores
from rankstack.core.shard import Shard
from rankstack.heads.base import Head, Reranker, Retriever
from rankstack.stages.base import Model, RecallConfig, RerankConfig
from rankstack.stages.common.item_vectors import Encoded, ItemVectors
from rankstack.stages.common.search import PerCatalogue, search, search_vectors
from rankstack.stages.common.shortlist import merge, shortlist, slates_of

PAIRS_AT_ONCE = 16_384


class HeadModel(Model):
    head: Head[Any]

    def close(self) -> None:
        self.head.close()


class Recall(HeadModel):
    head: Retriever[Any]

    def __init__(self, head: Retriever[Any], config: RecallConfig, keeps_vectors: bool, folder: Path | None) -> None:
        self.head, self.config, self.keeps_vectors = head, config, keeps_vectors
        self.known = ItemVectors(lambda data: self._embed(data, "item"), head.device, folder, config)
        self.item_vectors = PerCatalogue(self.known)
        self.backbones = head.transformers()  # finding them takes a millisecond, which shows when one query is ranked

    def prepare(self, data: RankingSet) -> None:
        self.item_vectors(data)

    @torch.no_grad()
    def __call__(self, shard: Shard) -> Scores:
        data = shard.data
        queries, items = self._embed(data, "query"), self.item_vectors(data)
        find = search_vectors if items.ndim == 2 else _search_passages
        scores = find(data, queries, items, float(self.head.temperature()), self.config.listed(data))
        if not self.keeps_vectors:
            return scores
        # Later stages take the dot products of kept vectors for cosines.
        kept = [torch.nn.functional.normalize(vectors).cpu().numpy() for vectors in (queries, items)]
        return replace(
            scores,
            query_vectors=pd.DataFrame(kept[0], data.queries.index),
            item_vectors=pd.DataFrame(kept[1], data.items.index),
        )

    def prompts(self, shard: Shard) -> list[Tokens]:
        return self.head.prompts(shard.data, slates_of(self(shard).pairs))

    def catalogue_work(self, data: RankingSet) -> Encoded | None:
        return self.known.encode_new(data)

    def add_catalogue_work(self, shares: Sequence[Encoded]) -> None:
        self.known.add(shares, self.head.device)

    def save_catalogue_work(self, data: RankingSet, folder: Path) -> None:
        self.item_vectors(data)
        self.known.save(folder)

    @torch.no_grad()
    def _embed(self, data: RankingSet, side: Side) -> torch.Tensor:
        return within_memory(self.backbones, partial(self.head.embed, data, side))


def _search_passages(
    data: RankingSet, queries: torch.Tensor, items: torch.Tensor, temperature: float, depth: int | None
) -> Scores:
    """By the best passage of each of the `items`, [items, passages, dimensions]."""

    def similarity(rows: slice, columns: slice) -> torch.Tensor:
        return reduce(torch.maximum, (queries[rows] @ passages.T for passages in items[columns].unbind(1)))

    return search(data, similarity, temperature, depth)


class Rerank(HeadModel):
    head: Reranker[Any]

    def __init__(self, head: Reranker[Any], config: RerankConfig, earlier: str) -> None:
        self.head, self.config, self.earlier = head, config, earlier

    @torch.no_grad()
    def __call__(self, shard: Shard) -> Scores:
        earlier = shard.inputs[self.earlier]
        chosen = shortlist(earlier, self.config)
        slates = slates_of(earlier.pairs[chosen])
        if not slates:
            return earlier.passed_on()
        siblings = Segments(shard.data.column("query", "siblings", [slate.query for slate in slates]))
        bounds = siblings.bounds
        verdicts = []
        with progress("reranking", len(slates), "queries") as bar:
            for cut in chunks(siblings.sum(np.array([len(slate.items) for slate in slates])), PAIRS_AT_ONCE):
                rescore = partial(self.head.rescore, shard, slates[bounds[cut.start] : bounds[cut.stop]])
                verdicts.append(within_memory(self.head.transformers(), rescore))
                bar.update(bounds[cut.stop] - bounds[cut.start])
        pairs, outputs = zip(*verdicts, strict=True)
        rescored = pd.concat(pairs)
        # A head that shows siblings each other's items scores more pairs than it was asked to.
        asked = np.r_[chosen, False][earlier.find(rescored["query"], rescored["item"])]
        return merge(earlier, rescored[asked], None if outputs[0] is None else pd.concat(outputs))

    def prompts(self, shard: Shard) -> list[Tokens]:
        earlier = shard.inputs[self.earlier]
        return self.head.prompts(shard.data, slates_of(earlier.top(self.config.train_depth).pairs))


class PassOn(Model):
    """Stands in for a reranker whose gate lets no query through, so that its weights needn't be loaded."""

    def __init__(self, earlier: str) -> None:
        self.earlier = earlier

    def __call__(self, shard: Shard) -> Scores:
        return shard.inputs[self.earlier].passed_on()
