"""Measures a stage on the validation folds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rankstack.core.data import RankingSet
from rankstack.core.metrics import label_ranks, pooled
from rankstack.core.scores import Scores
from rankstack.fitting import Fitting
from rankstack.stages.base import default_depth

RECALL_DEPTHS = (1, 3, 5, 10, 25, 50, 100)


@dataclass(frozen=True)
class Validation:
    units: pd.DataFrame  # a row for each unit of the metric: id, group, fold, value, weight and perhaps seen
    ranks: pd.Series  # of each label
    losses: pd.Series  # of each label that the stage rescored: its cross-entropy among the rescored items
    depth: int | None  # how many candidates the stage ranks; None for all

    @property
    def metric(self) -> float:
        return pooled(self.units)

    def figures(self, unseen_share: float | None) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "metric": self.metric,
            "loss": float(self.losses.mean()) if len(self.losses) else None,
            "depth": self.depth,
            "recall": float((self.ranks <= self.depth if self.depth else np.isfinite(self.ranks)).mean()),
            "recall_at": {str(depth): float((self.ranks <= depth).mean()) for depth in RECALL_DEPTHS},
        }
        if "seen" in self.units:
            sides = {"seen" if seen else "unseen": pooled(units) for seen, units in self.units.groupby("seen")}
            figures |= sides
            if unseen_share is not None and len(sides) == 2:
                figures["reweighted"] = unseen_share * sides["unseen"] + (1 - unseen_share) * sides["seen"]
        return figures


def validate(fitting: Fitting, name: str) -> Validation:
    graph, folds = fitting.graph, fitting.data.folds
    units, ranks, losses = [], [], []
    for fold in graph.reported_folds:
        seen = pd.concat(part.data.labels["item"] for part in folds if part.fold != fold).unique()
        for data, scores in fitting.scoring.scores(name, folds[fold]):
            measured = graph.recipe.plugin.measure(data, scores)
            units.append(measured.join(_about_queries(data, seen)).assign(fold=fold))
            ranks.append(label_ranks(data, scores)["rank"])
            losses.append(_losses(data, scores))
    depth = graph.stages[name].view(for_training=False).config.depth
    return Validation(pd.concat(units), pd.concat(ranks), pd.concat(losses), depth or default_depth(folds[0].data))


def _losses(data: RankingSet, scores: Scores) -> pd.Series:
    rescored = scores.pairs["rescored"].to_numpy()
    mass = scores.runs.spread(scores.runs.sum(np.exp(scores.log_probabilities) * rescored))
    rows = scores.find(data.labels["query"], data.labels["item"])
    rows = rows[(rows >= 0) & rescored[rows]]
    return pd.Series(np.log(mass[rows]) - scores.log_probabilities[rows])


def _about_queries(data: RankingSet, seen_items: Any) -> pd.DataFrame:
    about = data.queries[["id", "group"]]
    if not data.shared:
        return about
    return about.assign(seen=data.labels["item"].isin(seen_items).groupby(data.labels["query"]).any())
