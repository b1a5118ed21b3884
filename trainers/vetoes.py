"""Finds likely false negatives: unlabelled items that a stage scores about as high as a query's positives."""

import numpy as np
import pandas as pd

from rankstack.core.arrays import pair_keys
from rankstack.core.data import RankingSet
from rankstack.core.scores import Scores

MOST_LISTED = 10_000


def vetoed_pairs(data: RankingSet, scores: Scores, margin: float) -> pd.DataFrame:
    """Those that score over their query's best positive less the `margin`: query, item, score and positive_score.

    Only pairs that the stage scored itself count, so it has no opinion where it scored none of a query's positives.
    """
    pairs = scores.pairs.loc[scores.pairs["rescored"], ["query", "item", "score"]]
    labelled = np.isin(pair_keys(pairs["query"], pairs["item"]), pair_keys(data.labels["query"], data.labels["item"]))
    best = pairs["score"].where(labelled).groupby(pairs["query"]).transform("max")
    return pairs.assign(positive_score=best)[~labelled & (pairs["score"] > best - margin)]


def suspected_labels(data: RankingSet, vetoed: pd.DataFrame) -> pd.DataFrame:
    """The vetoed pairs by their ids, for a person to check: each `stage`'s furthest over the positive first."""
    lead = (vetoed["score"] - vetoed["positive_score"]).to_numpy()
    listed = vetoed.iloc[np.argsort(-lead, kind="stable")].groupby("stage").head(MOST_LISTED)
    listed = listed.sort_values("stage", kind="stable", ignore_index=True)
    ids = {
        "query_id": data.column("query", "id", listed["query"]),
        "item_id": data.column("item", "id", listed["item"]),
    }
    return pd.DataFrame(ids).join(listed[["stage", "score", "positive_score"]])
