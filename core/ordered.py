"""Positions in an ordered pool. Of n items, item i covers the interval from i/n to (i+1)/n."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet
from rankstack.core.scores import SMALLEST_PROBABILITY, Scores

Decoding = Literal["median", "mean"]

DECIMALS = 8  # rounding must not break ties


def centres(data: RankingSet, items: Any) -> Array:
    """The middle of each item's interval."""
    place, count = data.places(items)
    return np.asarray((place + 0.5) / count)


def distribution(scores: Scores) -> tuple[Array, Array]:
    """Each query's listed items in the pool's order, and their probabilities scaled to add up to 1."""
    order = np.lexsort((scores.pairs["item"], scores.pairs["query"]))
    mass = scores.pairs["probability"].to_numpy(np.float64)[order].clip(SMALLEST_PROBABILITY)
    return scores.pairs["item"].to_numpy()[order], mass / scores.segments.spread(scores.segments.sum(mass))


def quantiles(data: RankingSet, scores: Scores, *levels: float) -> list[Array]:
    """Each query's position at these levels, with an item's probability spread evenly over its interval."""
    items, mass = distribution(scores)
    segments, reached = scores.segments, scores.segments.cumsum(mass)
    found = []
    for level in levels:
        rows = segments.starts + np.minimum(segments.sum(reached < level).astype(int), segments.sizes - 1)
        inside = (1 - (reached[rows] - level) / mass[rows]).clip(1e-3, 1 - 1e-3)  # never on a boundary
        place, count = data.places(items[rows])
        found.append(((place + inside) / count).round(DECIMALS))
    return found


def means(data: RankingSet, scores: Scores) -> Array:
    items, mass = distribution(scores)
    return scores.segments.sum(mass * centres(data, items))


def positions(data: RankingSet, scores: Scores, decoding: Decoding = "median") -> pd.Series:
    """Each query's position: the stage's own estimate where it made one, else decoded from probabilities.

    The median minimises the expected distance to the true place, and so the expected inversions.
    """
    decoded = quantiles(data, scores, 0.5)[0] if decoding == "median" else means(data, scores)
    result = pd.Series(decoded, index=scores.outputs.index)
    return scores.outputs["position"].astype(float).fillna(result) if "position" in scores.outputs else result
