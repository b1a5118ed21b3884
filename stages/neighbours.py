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
from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.stages.base import TRAIN, Final, Job, Model, RecallConfig, Stage
from rankstack.stages.common.search import SCORES_A_BLOCK, PerCatalogue, search

VECTORS, FACTS = "examples.safetensors", "examples.parquet"


class NeighboursConfig(RecallConfig):
    final: Annotated[Final, Affects.NOTHING] = "refit"
    input: str
    """A two-tower stage that keeps its vectors, and has one model: frozen, or trained under a hold-out."""
    data: list[str] = Field([TRAIN], min_length=1)
    """The sets whose queries are the examples, as in `train.data`."""
    nearest: Annotated[NonNegativeFloat, Affects.OUTPUT] = 0.5
    """The weight of the query's cosine with the item's nearest example, or with the item itself if that is nearer."""
    hub: Annotated[NonNegativeFloat, Affects.OUTPUT] = 0.15
    """The weight of a penalty on items that lie near many queries: the mean cosine of the closest examples."""
    hub_examples: Annotated[PositiveInt, Affects.OUTPUT] = 10
    temperature: Annotated[PositiveFloat, Affects.OUTPUT] = 0.05


class Neighbours(Stage[NeighboursConfig]):
    Config = NeighboursConfig
    version = 2
    saves_vectors = True
    memorises_labels = True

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
        vectors, facts = [], []
        for shard in job.shards():
            data, queries = shard.data, shard.data.labels["query"]
            vectors.append(shard.inputs[self.config.input].vectors("query", queries))
            positives = data.items.loc[data.labels["item"], ["id", *data.fields("item")]]
            facts.append(positives.assign(group=data.column("query", "group", queries)))
        save_file({"vectors": torch.from_numpy(np.vstack(vectors))}, folder / VECTORS)
        pd.concat(facts).to_parquet(folder / FACTS, index=False)

    def load(self, folder: Path, runtime: Runtime) -> Model:
        examples = load_file(folder / VECTORS)["vectors"].to(runtime.torch_device())
        return NearestNeighbours(self.config, examples, pd.read_parquet(folder / FACTS))


class NearestNeighbours(Model):
    def __init__(self, config: NeighboursConfig, examples: Tensor, facts: pd.DataFrame) -> None:
        """`facts` has each example's fold group, and its positive's id and fields."""
        self.config, self.examples, self.facts = config, examples, facts
        self.catalogue = PerCatalogue(self._catalogue)

    def __call__(self, shard: Shard) -> Scores:
        config, data = self.config, shard.data
        vectors = shard.inputs[config.input]
        queries = self._tensor(vectors.vectors("query", data.queries.index))
        items, positives, penalties = self.catalogue(data, vectors)
        groups = pd.factorize(pd.concat([data.queries["group"], self.facts["group"]]))[0]
        own_groups, example_groups = self._tensor(groups).split([len(queries), len(self.examples)])

        def nearest(block: Tensor, cosines: Tensor, groups: Tensor) -> Tensor:
            # A training row mustn't meet its own group, which no new query will.
            hidden = (positives < 0) | ((groups[:, None] == example_groups) & shard.is_training)
            nearness = (block @ self.examples.T).masked_fill_(hidden, -torch.inf)
            return cosines.scatter_reduce(1, positives.clamp(min=0).expand(len(block), -1), nearness, "amax")

        def similarity(rows: slice, pool: slice) -> Tensor:
            cosines = queries[rows] @ items.T
            nearness = torch.cat(list(map(nearest, *map(self._blocks, (queries[rows], cosines, own_groups[rows])))))
            return ((cosines + config.nearest * nearness) / (1 + config.nearest) - penalties)[:, pool]

        return search(data, similarity, config.temperature, config.listed(data))

    def _catalogue(self, data: RankingSet, vectors: Scores) -> tuple[Tensor, Tensor, Tensor]:
        """The items' vectors, each example's positive among them, and their penalties."""
        items = self._tensor(vectors.vectors("item", data.items.index))
        count = min(self.config.hub_examples, len(self.examples))
        crowding = [(block @ self.examples.T).topk(count).values.mean(1) for block in self._blocks(items)]
        return items, self._positive_rows(data), self.config.hub * torch.cat(crowding)

    def _positive_rows(self, data: RankingSet) -> Tensor:
        """Of each example, or -1. An id alone won't do: other items may have been given the same ones."""
        rows = pd.Index(data.items["id"]).get_indexer(self.facts["id"])
        fields = self.facts.columns.drop("group").intersection(data.items.columns)
        now, then = (table[fields].fillna("").to_numpy() for table in (data.items.iloc[rows], self.facts))
        return self._tensor(np.where((now == then).all(1), rows, -1))

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, device=self.examples.device)

    def _blocks(self, rows: Tensor) -> list[Tensor]:
        """Small enough to be compared with every example at once."""
        return list(rows.split(max(1, SCORES_A_BLOCK // len(self.examples))))
