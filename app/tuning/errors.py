"""Where a stage loses its metric: on positives outside its candidates, or on their order among them."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from rankstack.core.data import RankingSet
from rankstack.core.metrics import pooled
from rankstack.core.scores import Scores
from rankstack.core.task import Task
from rankstack.stages.common.shortlist import merge

CERTAIN = 100  # as a logit


def error_sources(
    stage: str, task: Task[Any], scored: Iterable[tuple[RankingSet, Scores]], depth: int | None
) -> dict[str, Any]:
    """A table's row: the metric, and its gains from a perfect order of the top `depth`, then from perfect recall."""
    measured = []
    for data, scores in scored:
        labels = data.labels
        positives = Scores.ranked(labels["query"], labels["item"], labels["relevance"], data.targets(labels))
        rankings = (scores, _perfectly_ordered(data, scores, depth), _perfectly_ordered(data, positives, None))
        measured.append([task.measure(data, each) for each in rankings])
    actual, reordered, perfect = (pooled(pd.concat(units)) for units in zip(*measured, strict=True))
    gains = {"misranked": reordered - actual, "outside the candidates": perfect - reordered}
    return {"stage": stage, "depth": depth or "all", "metric": actual, **gains}


def _perfectly_ordered(data: RankingSet, scores: Scores, depth: int | None) -> Scores:
    """A query with no positive among its candidates is left as it is."""
    candidates = scores.top(depth).pairs[["query", "item"]]
    candidates = candidates.assign(score=CERTAIN * data.targets(candidates)).dropna()
    if "position" not in data.labels:
        return merge(scores, candidates)
    positions = data.labels.groupby("query")[["position"]].first()
    return merge(scores, candidates, positions.loc[candidates["query"].unique()])
