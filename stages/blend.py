"""Mixes earlier rankings, and applies a prior for items that training never labelled."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from rankstack.backbones.runtime import Runtime
from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json
from rankstack.core.ordered import positions
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects, Settings, Share
from rankstack.core.shard import Shard
from rankstack.core.task import Task
from rankstack.stages.base import TRAIN, Final, Job, Model, RecallConfig, Stage
from rankstack.stages.common.search import search_vectors
from rankstack.stages.mixing import Method, mix


class UnseenPrior(Settings):
    scale: Annotated[PositiveFloat | None, Affects.OUTPUT] = None
    """Multiply the probabilities of unseen items by this…"""
    share: Annotated[Share | None, Affects.OUTPUT] = None
    """…or by whatever makes them this share of the first picks, over the whole set being scored."""

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if (self.scale is None) == (self.share is None):
            raise ValueError("set either scale or share.")
        return self


class BlendConfig(RecallConfig):
    final: Annotated[Final, Affects.NOTHING] = "refit"
    inputs: Annotated[list[str], Field(min_length=1)]
    weights: Annotated[list[NonNegativeFloat] | Literal["auto"] | None, Affects.OUTPUT] = None
    """One for each input; equal if not set. `auto` learns those of a geometric mean from out-of-fold scores."""
    method: Annotated[Method | Literal["vectors"], Affects.OUTPUT] = "probability"
    """The weighted `probability` or `geometric` mean; `overlap`, the mean over the inputs that scored the item;
    `reciprocal_rank`; `min_max`, the mean of scores scaled from 0 to 1; or `vectors`, a new search with the inputs'
    vectors joined."""
    temperature: Annotated[PositiveFloat, Affects.OUTPUT] = 0.05
    """For `vectors`."""
    unseen: UnseenPrior | None = None
    """Favour items that are no real training row's positive."""

    @model_validator(mode="after")
    def _has_a_weight_an_input(self) -> Self:
        if self.weights == "auto":
            if self.method != "geometric":
                raise ValueError(f"weights=auto learns a geometric mean. Set method=geometric, not {self.method}.")
            if self.unseen:
                raise ValueError("weights=auto can't go with unseen. Apply the prior in a second blend, after this.")
        elif self.weights and len(self.weights) != len(self.inputs):
            raise ValueError(f"{len(self.inputs)} inputs need as many weights, not {len(self.weights)}.")
        elif self.weights and not any(self.weights):
            raise ValueError("at least one weight must be above 0.")
        return self

    @classmethod
    def defaults(cls, task: Task[Any], given: Mapping[str, Any]) -> dict[str, Any]:
        return {"method": "geometric"} if given.get("weights") == "auto" else {}

    @property
    def weighted_inputs(self) -> list[tuple[str, float]]:
        """An input of weight 0 is left out whole: it adds no candidates, and needn't run."""
        weights = self.weights if self.weights and self.weights != "auto" else [1.0] * len(self.inputs)
        return [(name, weight) for name, weight in zip(self.inputs, weights, strict=True) if weight]


class Blend(Stage[BlendConfig]):
    Config = BlendConfig
    version = 2
    memorises_labels = True

    @property
    def inputs(self) -> list[str]:
        return [name for name, _ in self.config.weighted_inputs]

    @property
    def weighs(self) -> list[str]:
        return list(dict.fromkeys(self.inputs)) if self.config.weights == "auto" else []

    @property
    def vector_inputs(self) -> list[str]:
        return self.inputs if self.config.method == "vectors" else []

    @property
    def training_sets(self) -> list[str]:
        return [TRAIN] if self.config.unseen else []

    @property
    def fit_inputs(self) -> list[str]:
        return []

    @property
    def is_replayable(self) -> bool:
        return not (self.config.unseen or self.vector_inputs)

    @property
    def overrules_validation(self) -> bool:
        return self.config.unseen is not None

    def check(self, data: RankingSet, folds: pd.Series) -> None:
        if self.config.unseen and not data.shared:
            raise UserError("the unseen prior needs a catalogue that all queries share.")

    def check_online(self) -> None:
        if self.config.unseen and self.config.unseen.share is not None:
            raise UserError(
                "unseen.share holds over a whole test set, and means nothing for a few queries. "
                f"Pass stages.{self.name}.unseen.share=null and stages.{self.name}.unseen.scale=NUMBER."
            )

    def fit(self, job: Job, folder: Path) -> None:
        if self.config.unseen:
            data = job.rows().data
            write_json(folder / "seen.json", sorted(set(data.column("item", "id", data.labels["item"]))))

    def load(self, folder: Path, runtime: Runtime) -> Model:
        return BlendModel(self.config, read_json(folder / "seen.json") if self.config.unseen else [])


class BlendModel(Model):
    def __init__(self, config: BlendConfig, seen: list[str]) -> None:
        self.config, self.seen = config, seen
        self.inputs, weights = zip(*config.weighted_inputs, strict=True)
        self.weights = np.array(weights)
        self.scale = config.unseen.scale if config.unseen else None

    def survey(self, shards: Iterator[Shard]) -> None:
        if not self.config.unseen or self.config.unseen.share is None:
            return
        # A query's first pick turns unseen once the scale passes its best seen over its best unseen.
        tipping = []
        for shard in shards:
            scores = self._mixed(shard)
            logs, unseen = scores.log_probabilities, self._unseen(shard.data, scores)
            best_seen, best_unseen = (scores.segments.max(np.where(side, logs, -np.inf)) for side in (~unseen, unseen))
            tipping.append((best_seen - best_unseen).clip(-30, 30))
        self.scale = float(np.exp(np.quantile(np.concatenate(tipping), self.config.unseen.share)))

    def __call__(self, shard: Shard) -> Scores:
        scores = self._mixed(shard)
        if self.scale is not None:
            pairs, segments = scores.pairs, scores.segments
            logits = scores.log_probabilities + np.log(self.scale) * self._unseen(shard.data, scores)
            mass = segments.spread(segments.sum(pairs["probability"].to_numpy()))
            scaled = Scores.ranked(pairs["query"], pairs["item"], logits, mass * segments.softmax(logits))
            scores = replace(scores, pairs=scaled.pairs)
        return scores.top(self.config.listed(shard.data))

    def _mixed(self, shard: Shard) -> Scores:
        rankings = [shard.inputs[name] for name in self.inputs]
        if self.config.method != "vectors":
            if any("position" in each.outputs for each in rankings):  # then all get a say on it
                rankings = [each.with_outputs(positions(shard.data, each).to_frame("position")) for each in rankings]
            return mix(rankings, self.weights, self.config.method)

        def joined(tables: list[Array]) -> torch.Tensor:
            scales = np.sqrt(self.weights / self.weights.sum())
            scaled = [table * scale for table, scale in zip(tables, scales, strict=True)]
            return torch.tensor(np.hstack(scaled), dtype=torch.float32)

        queries = joined([each.vectors("query", shard.data.queries.index) for each in rankings])
        items = joined([each.vectors("item", shard.data.items.index) for each in rankings])
        return search_vectors(shard.data, queries, items, self.config.temperature, self.config.listed(shard.data))

    def _unseen(self, data: RankingSet, scores: Scores) -> Array:
        return np.asarray(~data.items["id"].isin(self.seen).to_numpy()[data.rows("item", scores.pairs["item"])])
