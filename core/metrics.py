"""Ranking metrics for each labelled query, as trec_eval defines them. Tasks build theirs from these."""

import re
import sys
from collections.abc import Callable

import numpy as np
import pandas as pd

from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.scores import Scores


def label_ranks(data: RankingSet, scores: Scores) -> pd.DataFrame:
    """The labels with the `rank` that each got, infinite if it isn't listed. By query, then by rank."""
    ranks = np.r_[scores.ranks, np.inf][scores.find(data.labels["query"], data.labels["item"])]
    return data.labels.assign(rank=ranks).sort_values(["query", "rank"])


def ideal_ranks(labels: pd.DataFrame) -> pd.Series:
    """Where each of `label_ranks` would be in the best ranking."""
    return labels.groupby("query")["relevance"].rank(method="first", ascending=False)


def _recall(labels: pd.DataFrame, depth: int) -> pd.Series:
    return (labels["rank"] <= depth).groupby(labels["query"]).mean()


def _precision(labels: pd.DataFrame, depth: int) -> pd.Series:
    return (labels["rank"] <= depth).groupby(labels["query"]).sum() / depth


def _reciprocal_rank(labels: pd.DataFrame, depth: int) -> pd.Series:
    return (1 / labels["rank"]).where(labels["rank"] <= depth, 0).groupby(labels["query"]).max()


def _average_precision(labels: pd.DataFrame, depth: int) -> pd.Series:
    precision = (labels.groupby("query").cumcount() + 1) / labels["rank"]
    return precision.where(labels["rank"] <= depth, 0).groupby(labels["query"]).mean()


def _ndcg(labels: pd.DataFrame, depth: int) -> pd.Series:
    """With the relevance itself as the gain."""
    found, best = (
        (labels["relevance"] / np.log2(1 + ranks)).where(ranks <= depth, 0).groupby(labels["query"]).sum()
        for ranks in (labels["rank"], ideal_ranks(labels))
    )
    return found / best


MEASURES: dict[str, Callable[[pd.DataFrame, int], pd.Series]] = {
    "nDCG": _ndcg,
    "MAP": _average_precision,
    "MRR": _reciprocal_rank,
    "Precision": _precision,
    "Recall": _recall,
}
SPELLINGS = {name.lower(): name for name in MEASURES} | {"ap": "MAP", "rr": "MRR", "p": "Precision", "r": "Recall"}


def measure(name: str, labels: pd.DataFrame) -> pd.Series:
    """A metric such as `nDCG@10` for each query of `label_ranks`. With no depth, it covers the whole ranking."""
    parts = re.fullmatch(r"([a-z]+)(?:@([1-9]\d*))?", name.lower())
    kind = SPELLINGS.get(parts[1]) if parts else None
    if not (parts and kind) or (kind == "Precision" and not parts[2]):
        raise UserError(f"unknown metric '{name}'. Choose from: {', '.join(f'{each}@k' for each in MEASURES)}.")
    return MEASURES[kind](labels, int(parts[2] or sys.maxsize))


def recall(data: RankingSet, scores: Scores, depth: int) -> pd.Series:
    return _recall(label_ranks(data, scores), depth)


def average_precision(data: RankingSet, scores: Scores, depth: int) -> pd.Series:
    return _average_precision(label_ranks(data, scores), depth)


def ndcg(data: RankingSet, scores: Scores, depth: int) -> pd.Series:
    return _ndcg(label_ranks(data, scores), depth)


def pooled(measured: pd.DataFrame, column: str = "value") -> float:
    """A task's metric from the rows that `Task.measure` gave."""
    return float(np.average(measured[column], weights=measured["weight"]))
