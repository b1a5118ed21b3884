"""Ways to make one ranking out of several for the same queries."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array, Segments, pair_keys
from rankstack.core.scores import SMALLEST_PROBABILITY, Scores

Method = Literal["probability", "geometric", "overlap", "reciprocal_rank", "min_max"]

RANK_OFFSET = 60  # as in Cormack, Clarke and Büttcher's reciprocal rank fusion
TIE_BREAK = 1e-9


class Union:
    """Every pair that any of the rankings lists, with a column for each ranking."""

    def __init__(self, rankings: Sequence[Scores]) -> None:
        self.rankings = rankings
        keys = np.unique(np.concatenate([pair_keys(each.pairs["query"], each.pairs["item"]) for each in rankings]))
        self.query, self.item = keys >> 32, keys & 0xFFFFFFFF
        self.segments = Segments(self.query)
        self.rows = np.stack([each.find(self.query, self.item) for each in rankings], 1)
        self.listed = self.rows >= 0

    def gather(self, columns: Sequence[Array], missing: float) -> Array:
        return np.stack([np.r_[column, missing][rows] for column, rows in zip(columns, self.rows.T, strict=True)], 1)

    def reciprocal_ranks(self) -> Array:
        return np.asarray(1 / (RANK_OFFSET + self.gather([each.ranks for each in self.rankings], np.inf)))

    def column(self, name: str, missing: float) -> Array:
        return self.gather(
            [each.pairs.reindex(columns=[name])[name].to_numpy(float) for each in self.rankings], missing
        )


def mix(rankings: Sequence[Scores], weights: Array, method: Method) -> Scores:
    union, weights = Union(rankings), weights / weights.sum()
    probabilities = union.column("probability", 0)
    probability = probabilities @ weights
    if method != "probability":
        if method == "geometric":
            logs = [floored_log_probability(each, union.query, union.item) for each in rankings]
            strength = np.exp(np.stack(logs, 1) @ weights)
        elif method == "overlap":
            # A ranking has a say on what it rescored; on what it only passed along, just if no other did.
            rescored = union.column("rescored", 0)
            votes = np.where(rescored.any(1, keepdims=True), rescored, union.listed) * weights
            strength = (probabilities * votes).sum(1) / votes.sum(1)
            weakest = -union.segments.max(np.where(rescored.any(1), -strength, -1))
            strength *= np.where(rescored.any(1), 1, union.segments.spread(weakest))  # and that comes last
        elif method == "min_max":
            # Ranks break the ties, as among the items that a reranker only passed along.
            scaled = union.gather([_min_max_scaled(each) for each in rankings], 0)
            strength = (scaled + TIE_BREAK * union.reciprocal_ranks()) @ weights
        else:
            strength = union.reciprocal_ranks() @ weights
        strength = strength + np.finfo(float).tiny
        probability = strength * union.segments.spread(union.segments.sum(probability) / union.segments.sum(strength))
    score = strength if method == "min_max" else np.log(probability.clip(1e-300))
    mixed = Scores.ranked(union.query, union.item, score, probability)
    return mixed.with_outputs(_mean_outputs(rankings, weights))


def mean_of_folds(rankings: Sequence[Scores]) -> Scores:
    """The mean of one stage's fold models, in that stage's own terms: raw scores, and skipped items last."""
    union = Union(rankings)
    names = rankings[0].pairs.columns.drop(["query", "item"])
    pairs = pd.DataFrame(
        {name: pd.DataFrame(union.column(name, np.nan)).mean(axis=1) for name in names}, dtype="float32"
    )
    pairs = pairs.assign(probability=union.column("probability", 0).mean(1), rescored=pairs["rescored"] > 0)
    # Where only some folds got to a pair, the others' scores are an earlier stage's, on another scale.
    own = pd.DataFrame(np.where(union.column("rescored", 0), union.column("score", 0), np.nan)).mean(axis=1)
    pairs["score"] = own.fillna(pairs["score"])
    pairs.insert(0, "item", union.item)
    pairs.insert(0, "query", union.query)
    skipped_rank = np.nanmean(union.gather([each.ranks for each in rankings], np.nan), 1)
    order = np.lexsort((-pairs["score"], np.where(pairs["rescored"], -pairs["probability"], skipped_rank), union.query))
    return Scores.listed(pairs, order).with_outputs(_mean_outputs(rankings, np.full(len(rankings), 1 / len(rankings))))


def floored_log_probability(scores: Scores, queries: Array, items: Array) -> Array:
    """Of each pair. One that isn't listed counts as half as likely as the query's least likely listed item."""
    rows = scores.find(queries, items)
    floors = -scores.segments.max(-scores.log_probabilities) - np.log(2)
    unlisted = floors[scores.segments.keys.searchsorted(queries)].clip(np.log(SMALLEST_PROBABILITY))
    return np.where(rows >= 0, scores.log_probabilities[rows], unlisted)


def _min_max_scaled(scores: Scores) -> Array:
    """From 0 to 1 for each query. Pairs that were only passed along have scores on another scale, and get 0."""
    segments = scores.segments
    own = np.where(scores.pairs["rescored"], scores.pairs["score"].to_numpy(float), np.nan)
    above_lowest = own + segments.spread(segments.max(-own))
    return np.asarray(np.nan_to_num(above_lowest / segments.spread(segments.max(above_lowest)).clip(1e-30)))


def _mean_outputs(rankings: Sequence[Scores], weights: Array) -> pd.DataFrame:
    names = [name for name in rankings[0].outputs if name != "rest" and all(name in each.outputs for each in rankings)]
    return sum(weight * each.outputs[names] for weight, each in zip(weights, rankings, strict=True))
