"""Ranking metrics for each labelled query, from which tasks build theirs."""

import numpy as np
import pandas as pd

from rankstack.core.data import RankingSet
from rankstack.core.scores import Scores


def label_ranks(data: RankingSet, scores: Scores) -> pd.DataFrame:
    """The labels with the `rank` that each got, infinite if it isn't listed. By query, then by rank."""
    ranks = np.r_[scores.ranks, np.inf][scores.find(data.labels["query"], data.labels["item"])]
    return data.labels.assign(rank=ranks).sort_values(["query", "rank"])


def recall(data: RankingSet, scores: Scores, depth: int) -> pd.Series:
    labels = label_ranks(data, scores)
    return (labels["rank"] <= depth).groupby(labels["query"]).mean()


def average_precision(data: RankingSet, scores: Scores, depth: int) -> pd.Series:
    labels = label_ranks(data, scores)
    precision = (labels.groupby("query").cumcount() + 1) / labels["rank"]
    return precision.where(labels["rank"] <= depth, 0).groupby(labels["query"]).mean()


def ndcg(data: RankingSet, scores: Scores, depth: int) -> pd.Series:
    """With the relevance itself as the gain, as in trec_eval."""
    labels = label_ranks(data, scores)
    ideal = labels.groupby("query")["relevance"].rank(method="first", ascending=False)
    found, best = (
        (labels["relevance"] / np.log2(1 + ranks)).where(ranks <= depth, 0).groupby(labels["query"]).sum()
        for ranks in (labels["rank"], ideal)
    )
    return found / best


def pooled(measured: pd.DataFrame, column: str = "value") -> float:
    """A task's metric from the rows that `Task.measure` gave."""
    return float(np.average(measured[column], weights=measured["weight"]))
