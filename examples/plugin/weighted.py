"""A head: a learnt weight on each earlier stage's log-probability."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from rankstack.core.shard import Shard
from rankstack.heads.base import Batch, HeadConfig, Loss, Process, Reranker, Setup, Slate, Verdict, pairs_of, slate_loss
from rankstack.stages.mixing import floored_log_probability


class WeightedConfig(HeadConfig):
    features: list[str]

    def stages_read(self) -> list[str]:
        return self.features


class Weighted(Reranker[WeightedConfig]):
    Config = WeightedConfig

    def __init__(self, config: WeightedConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        layer = torch.nn.Linear(len(config.features), 1, bias=False)
        torch.nn.init.ones_(layer.weight)
        self.layer = self.own_layers(layer, setup)  # with the saved weights, if there are any

    def losses(self, batch: Batch, process: Process) -> list[Loss]:
        slates = process.share(batch.slates)

        def loss() -> torch.Tensor:
            logits = self._logits(batch.shard, slates).split([len(slate.items) for slate in slates])
            return slate_loss(logits, slates) * process.total / len(batch.slates)

        return [loss] if slates else []

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        return Verdict(pairs_of(slates, self._logits(shard, slates).cpu().numpy()))

    def save(self, folder: Path) -> None:
        self.save_layers(self.layer, folder)

    def _logits(self, shard: Shard, slates: Sequence[Slate]) -> torch.Tensor:
        queries, items = pairs_of(slates, 0)[["query", "item"]].to_numpy().T
        columns = [floored_log_probability(shard.inputs[name], queries, items) for name in self.config.features]
        return self.layer(self.tensor(np.column_stack(columns)))[:, 0]
