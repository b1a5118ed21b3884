"""Measures a submitted ranking against labels, both under the ids that their files give."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from rankstack.core import metrics


def judge(ranking: pd.DataFrame, labels: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """What `Task.evaluate` gives, from a ranking's query, item and rank, and the labels' query, item and relevance.

    As in `trec_eval -c`, every judged query counts: as 0 if it isn't ranked, or has no relevant item.
    """
    queries = pd.Index(labels["query"].unique(), name="id")
    ranked = labels[labels["relevance"] > 0].merge(ranking, how="left", on=["query", "item"])
    ranked = ranked.assign(rank=ranked["rank"].astype(float).fillna(np.inf)).sort_values(["query", "rank"])
    values = {name: metrics.measure(name, ranked).reindex(queries, fill_value=0.0) for name in names}
    return pd.DataFrame(values, queries).assign(missing=~queries.isin(ranking["query"]))
