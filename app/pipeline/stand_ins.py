"""Rows of the right number and length for a stage to read, before any earlier stage has run."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.engines.dry import filler
from rankstack.backbones.generator import GeneratorConfig
from rankstack.backbones.runtime import Runtime
from rankstack.core.arrays import Segments
from rankstack.core.data import RankingSet
from rankstack.core.fields import Field
from rankstack.core.scores import Scores
from rankstack.core.shard import Shard
from rankstack.pipeline.folds import Folds
from rankstack.stages.base import TRAIN, Job
from rankstack.stages.common.generation_requests import RequestsConfig, generation_requests
from rankstack.stages.common.search import search
from rankstack.trainers.folds import assign_folds

TYPICAL_TEXT_TOKENS, TYPICAL_WIDTH = 256, 768  # where a stage's settings don't say


class StandIns:
    """Real text, with random rankings and filler in place of what stages would make of it."""

    def __init__(self, folds: Folds, labelled: RankingSet, sets: Mapping[str, RankingSet]) -> None:
        self.folds, self.graph, self.labelled = folds, folds.graph, labelled
        self._sets = dict(sets)

    @cached_property
    def _of_a_fold_model(self) -> RankingSet:
        return self.labelled.select(assign_folds(self.labelled.queries["group"], self.folds.split.folds) != 0)

    def training_rows(self, name: str) -> RankingSet:
        """Of one of the stage's models."""
        real = self._of_a_fold_model if self.folds.trains_per_fold(name) else self.labelled
        return RankingSet.concat(
            [real if each == TRAIN else self.rows(each) for each in self.graph.stages[name].training_sets]
        )

    def rows(self, name: str) -> RankingSet:
        """Of a training set. The real ones stand in for a file that isn't at hand."""
        if name not in self._sets and name in self.graph.row_makers:
            self._sets[name] = self._generated(name)
        return self._sets.get(name, self.labelled)

    def shard(self, data: RankingSet, stages: Iterable[str], for_training: bool) -> Shard:
        """The rows, as if these stages had run on them."""
        made = {name: self._output(name, data, for_training) for name in stages}
        return Shard.of(data, made, is_training=for_training)

    def job(self, name: str, data: RankingSet, runtime: Runtime, work: Path) -> Job:
        """To fit the stage on these rows, from its pretrained weights."""
        shard = self.shard(data, self.graph.fit_reads(name), for_training=True)
        return Job(name, lambda: iter([shard]), len(data.queries), 1, None, None, 0, runtime, work)

    def width(self, name: str) -> int:
        """Of the stage's vectors."""
        backbone = self.graph.stages[name].backbone
        return Checkpoint(backbone).text_architecture.hidden_size if backbone and backbone.is_pinned else TYPICAL_WIDTH

    def _output(self, name: str, data: RankingSet, for_training: bool) -> Scores | Field:
        if maker := self.graph.field_makers.get(name):
            tokens = maker.config.max_new_tokens if isinstance(maker.config, GeneratorConfig) else TYPICAL_TEXT_TOKENS
            return Field(maker.side, pd.Series(filler(tokens), data.table(maker.side).index, dtype=str))
        rankers = [self.graph.rankers[each] for each in self.graph.cascade(name) if each in self.graph.rankers]
        depths: list[Any] = [each.config.view(for_training).listed(data) for each in rankers]
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))

        def similarity(queries: slice, items: slice) -> torch.Tensor:
            return draw(queries.stop - queries.start, items.stop - items.start)

        # So unsure that a gate lets every query through.
        scores = search(data, similarity, temperature=100, depth=None if None in depths else max(depths))
        if not self.graph.rankers[name].keeps_vectors:
            return scores
        queries, items = (
            pd.DataFrame(torch.nn.functional.normalize(draw(len(table), self.width(name))).numpy(), table.index)
            for table in (data.queries, data.items)
        )
        return replace(scores, query_vectors=queries, item_vectors=items)

    def _generated(self, name: str) -> RankingSet:
        """Copies of real queries, labelled with the items that the stage would ask for."""
        real, config = self._of_a_fold_model, self.graph.stages[name].config
        if not isinstance(config, RequestsConfig):
            return self.labelled
        shard = self.shard(real, self.graph.stages[name].fit_inputs, for_training=True)
        items = np.array([each.item for each in generation_requests(config, [shard], seed=0, share=1)], np.int32)
        taken = max(each.queries.index.max() for each in (self.labelled, *self._sets.values()))
        keys = pd.Index(taken + 1 + np.arange(len(items), dtype=np.int32), name="query")
        ids = f"{name}:" + keys.astype(str)
        queries = real.queries.iloc[np.arange(len(items)) % len(real.queries)].set_axis(keys)
        return replace(
            real,
            queries=queries.assign(id=ids, group=ids, siblings_id=ids, siblings=keys),
            labels=pd.DataFrame({"query": keys, "item": items, "relevance": np.float32(1)}),
        )


def stratified(data: RankingSet, count: int, oversample: float = 0) -> tuple[RankingSet, float]:
    """Up to `count` groups of siblings, spread over their sizes as an epoch draws them; and an epoch's queries."""
    groups = Segments(data.queries["siblings"].to_numpy())
    chances = data.queries["weight"].to_numpy(float)[groups.starts] ** oversample
    chances /= chances.sum()
    pool_sizes = np.bincount(data.items["pool"])[data.queries["pool"].to_numpy()[groups.starts]]
    order = np.argsort(groups.sizes + pool_sizes, kind="stable")
    chosen = order[chances[order].cumsum().searchsorted((np.arange(count) + 0.5) / count)]
    sample = data.select(groups.spread(np.isin(np.arange(len(order)), chosen)))
    return sample, len(order) * float(chances @ groups.sizes)
