"""Decides which queries `synthesize` asks for, and which real ones each prompt shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeInt, model_validator

from rankstack.core.data import fixed_share
from rankstack.core.files import digest
from rankstack.core.metrics import label_ranks
from rankstack.core.settings import Settings
from rankstack.core.shard import Shard

NEAR_THE_TOP = 10


class RequestsConfig(Settings):
    per_item: list[NonNegativeInt] = Field([2, 1, 0], min_length=1)
    """How many rows to write for an item with 0, 1, 2… real rows. The last number holds from there on."""
    examples: NonNegativeInt = 3
    """Real rows in each prompt."""
    rewrites: NonNegativeInt = 0
    """Also rewrite each real row this many times."""
    confusions: str | None = None
    """A stage. Prompts then name the items that it ranks near the top together with the wanted one."""
    per_confused: NonNegativeInt = 0
    """More rows for each item that this stage fails to put first."""
    cluster: NonNegativeInt = 3
    """How many such items a prompt names."""

    @model_validator(mode="after")
    def _knows_the_confusions(self) -> Self:
        if self.per_confused and not self.confusions:
            raise ValueError("per_confused needs confusions, the stage whose mistakes it counts.")
        return self


@dataclass(frozen=True)
class GenerationRequest:
    item: int
    draw: str  # tells apart two requests with one prompt
    examples: list[int]
    positives: list[int]  # of the examples
    confused_with: list[int]
    rewrites: bool = False


def generation_requests(
    config: RequestsConfig, shards: Sequence[Shard], seed: int, share: float
) -> list[GenerationRequest]:
    rows = Shard.concat(shards)
    data, labels = rows.data, rows.data.labels
    real = labels["item"].value_counts().reindex(data.items.index, fill_value=0)
    counts = pd.Series(np.take(config.per_item, real, mode="clip"), real.index)
    neighbours: dict[int, list[int]] = {}
    if config.confusions:
        scores = rows.inputs[config.confusions]
        ranked = label_ranks(data, scores)
        counts[ranked["item"][ranked["rank"] > 1].unique()] += config.per_confused
        top = scores.top(NEAR_THE_TOP).pairs[["query", "item"]]
        together = top.merge(top, on="query").query("item_x != item_y").value_counts(["item_x", "item_y"], sort=False)
        closest = (
            together.sort_values(ascending=False, kind="stable").reset_index().groupby("item_x").head(config.cluster)
        )
        neighbours = closest.groupby("item_x")["item_y"].agg(list).to_dict()

    counts[~fixed_share(data.items["id"], share)] = 0  # in a trial, nearly every item would look unseen
    by_fold = {
        shard.fold: pd.concat(each.data.labels for each in shards if each.fold == shard.fold) for shard in shards
    }
    asked = []
    for item, item_id, count in zip(counts.index, data.items["id"], counts, strict=True):
        for nth in range(count):
            draw = digest(seed, item_id, nth)
            # Examples come from one fold, chosen so that leaving out another fold changes nothing.
            home = by_fold[min(by_fold, key=lambda fold: digest(draw, fold))]
            shown = home.take(np.random.default_rng(int(draw, 16)).permutation(len(home))[: config.examples])
            asked.append(
                GenerationRequest(item, draw, shown["query"].tolist(), shown["item"].tolist(), neighbours.get(item, []))
            )
    for query, item in zip(labels["query"], labels["item"], strict=True):
        asked += [
            GenerationRequest(item, digest(seed, nth), [query], [item], [], rewrites=True)
            for nth in range(config.rewrites)
        ]
    return asked
