"""Searches a catalogue again, with what labelled queries near the new one say about each item."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from safetensors.torch import load_file, save_file
from torch import Tensor

from rankstack.backbones.runtime import Runtime
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.stages.base import TRAIN, Job, Model, RecallConfig, Stage
from rankstack.stages.search import SCORES_A_BLOCK, search

VECTORS, ANSWERS = "examples.safetensors", "answers.json"


class NeighboursConfig(RecallConfig):
    input: str
    """A two-tower stage that keeps its vectors, and has one model: frozen, or trained under a hold-out."""
    data: list[str] = Field([TRAIN], min_length=1)
    """The sets whose queries are the examples, as in `train.data`."""
    nearest: Annotated[NonNegativeFloat, Affects.OUTPUT] = 1.0
    """The weight of the query's cosine with the item's nearest example, or with the item itself if that is nearer."""
    hub: Annotated[NonNegativeFloat, Affects.OUTPUT] = 0.3
    """The weight of a penalty on items that lie near many queries: the mean cosine of the closest examples."""
    hub_examples: Annotated[PositiveInt, Affects.OUTPUT] = 10
    temperature: Annotated[PositiveFloat, Affects.OUTPUT] = 0.05


class Neighbours(Stage[NeighboursConfig]):
    Config = NeighboursConfig
    saves_vectors = True

    @property
    def inputs(self) -> list[str]:
        return [self.config.input]

    @property
    def vector_inputs(self) -> list[str]:
        return self.inputs

    @property
    def training_sets(self) -> list[str]:
        return self.config.data

    def check(self, data: RankingSet, folds: pd.Series) -> None:
        if not data.shared:
            raise UserError("neighbours need a catalogue that all queries share.")

    def fit(self, job: Job, folder: Path) -> None:
        vectors, answers = [], []
        for shard in job.shards():
            labels = shard.data.labels
            vectors.append(shard.inputs[self.config.input].vectors("query", labels["query"]))
            answers += shard.data.column("item", "id", labels["item"]).tolist()
        save_file({"vectors": torch.from_numpy(np.vstack(vectors))}, folder / VECTORS)
        write_json(folder / ANSWERS, answers)

    def load(self, folder: Path, runtime: Runtime) -> Model:
        examples = load_file(folder / VECTORS)["vectors"].to(runtime.torch_device())
        return Recollection(self.config, examples, read_json(folder / ANSWERS))


class Recollection(Model):
    def __init__(self, config: NeighboursConfig, examples: Tensor, answers: list[str]) -> None:
        self.config, self.examples, self.answers = config, examples, answers
        self.penalised: tuple[Tensor, Tensor] | None = None  # the last catalogue's vectors, and its penalties

    def __call__(self, shard: Shard) -> Scores:
        config, data, device = self.config, shard.data, self.examples.device
        queries, items = (
            torch.from_numpy(shard.inputs[config.input].vectors(side, data.table(side).index)).to(device)
            for side in ("query", "item")
        )
        answers = torch.from_numpy(pd.Index(data.items["id"]).get_indexer(self.answers)).to(device)
        examples, answers = self.examples[answers >= 0], answers[answers >= 0]
        penalties = self._penalties(items)

        def nearest(block: Tensor, cosines: Tensor) -> Tensor:
            return cosines.scatter_reduce(1, answers.expand(len(block), -1), block @ examples.T, "amax")

        def similarity(rows: slice, _: slice) -> Tensor:
            cosines = queries[rows] @ items.T
            nearness = torch.cat(list(map(nearest, self._blocks(queries[rows]), self._blocks(cosines))))
            return (cosines + config.nearest * nearness) / (1 + config.nearest) - penalties

        return search(data, similarity, config.temperature, config.listed(data))

    def _penalties(self, items: Tensor) -> Tensor:
        if not (self.penalised and self.penalised[0].equal(items)):
            count = min(self.config.hub_examples, len(self.examples))
            crowding = [(block @ self.examples.T).topk(count).values.mean(1) for block in self._blocks(items)]
            self.penalised = items, self.config.hub * torch.cat(crowding)
        return self.penalised[1]

    def _blocks(self, rows: Tensor) -> list[Tensor]:
        """Small enough to be compared with every example at once."""
        return list(rows.split(max(1, SCORES_A_BLOCK // len(self.examples))))
