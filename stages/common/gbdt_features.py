"""Describes queries and candidate pairs to a GBDT, from whatever earlier stages said about them.

No feature counts an item's training labels: in validation such counts are always true to the data, while
most of a real test's positives may never occur in training. Nor does any depend on unrelated test queries.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from rankstack.core import ordered
from rankstack.core.arrays import Array
from rankstack.core.data import SIDES, RankingSet
from rankstack.core.scores import PAIR_TYPES, Scores
from rankstack.stages.mixing import floored_log_probability

TOP_ITEMS = 3
COUNTS = ("query_count", "item_count")

Columns = dict[str, Array]


def query_features(data: RankingSet, inputs: Mapping[str, Scores], top_items: int = TOP_ITEMS) -> pd.DataFrame:
    """One row for each query. Positions are also given relative to the first input's."""
    columns: Columns = {name: values.to_numpy() for name, values in data.numbers("query").items()}
    for stage, scores in inputs.items():
        own = _confidence(scores, top_items) | (_positions(data, scores, top_items) if data.ordered else {})
        own |= {name: values.to_numpy() for name, values in scores.outputs.items() if name != "position"}
        columns |= {f"{stage}.{name}": values for name, values in own.items()}
    if data.ordered:
        base = columns[f"{next(iter(inputs))}.position"]
        places = [name for name in columns if "." in name and name.endswith("position")]
        columns |= {f"{name}_shift": columns[name] - base for name in places}
        columns["disagreement"] = np.std([columns[f"{stage}.position"] for stage in inputs], axis=0)
        columns |= _among_siblings(data, base)
    return pd.DataFrame(columns, index=data.queries.index, dtype=np.float32)


def pair_features(data: RankingSet, inputs: Mapping[str, Scores], pairs: pd.DataFrame) -> pd.DataFrame:
    """One row for each of these pairs, with a summary of its query."""
    queries, items = pairs["query"].to_numpy(), pairs["item"].to_numpy()
    query_rows = data.rows("query", queries)
    summary = query_features(data, inputs, top_items=1)
    summary = summary.drop(columns=[name for name in summary if name.endswith("_shift")])
    columns: Columns = {name: values.to_numpy()[query_rows] for name, values in summary.items()}
    item_rows = data.rows("item", items)
    for name, values in data.numbers("item").items():  # both sides have the pool's two counts, with one value
        columns[f"item.{name}" if name in columns and name not in COUNTS else name] = values.to_numpy()[item_rows]
    if data.ordered:
        columns["centre"] = ordered.centres(data, items)
        columns["items_after"] = columns["item_count"] - 1 - columns["place"]
    for stage, scores in inputs.items():
        rows = scores.find(queries, items)
        own = {name: np.r_[values, np.nan][rows] for name, values in _standing(data, scores).items()}
        own["log_probability"] = floored_log_probability(scores, queries, items)
        if data.ordered:
            own["distance"] = columns["centre"] - columns[f"{stage}.position"]
            own["items_away"] = own["distance"] * columns["item_count"]
            for name, step in (("previous_probability", -1), ("next_probability", 1)):
                own[name] = np.r_[scores.pairs["probability"], np.nan][scores.find(queries, items + step)]
        columns |= {f"{stage}.{name}": values for name, values in own.items()}
    return pd.DataFrame(columns, dtype=np.float32)


def length_features(data: RankingSet, fields: Sequence[str], keys: pd.DataFrame) -> Columns:
    """In characters, for each row of `keys`, which has a query and perhaps an item."""
    return {
        f"{side}.{field}.length": data.table(side)[field].loc[keys[side]].astype(str).str.len().to_numpy(np.float32)
        for side in SIDES
        for field in fields
        if side in keys and field in data.table(side)
    }


def _own_scores(scores: Scores) -> Array:
    """Raw scores, blank where they are an earlier stage's and so on another scale."""
    return np.asarray(np.where(scores.pairs["rescored"], scores.pairs["score"], np.nan))


def _nth(scores: Scores, values: Array, rank: int) -> Array:
    segments = scores.segments
    nth = values[segments.starts + np.minimum(rank, segments.sizes) - 1]
    return np.asarray(np.where(segments.sizes >= rank, nth, np.nan))


def _confidence(scores: Scores, top_items: int) -> Columns:
    probability, raw = scores.pairs["probability"].to_numpy(), _own_scores(scores)
    columns = {
        "entropy": -scores.segments.sum(probability * scores.log_probabilities),
        "margin": _nth(scores, probability, 1) - _nth(scores, probability, 2),
    }
    for rank in range(1, top_items + 1):
        columns |= {
            f"top{rank}_probability": _nth(scores, probability, rank),
            f"top{rank}_score": _nth(scores, raw, rank),
        }
    return columns


def _positions(data: RankingSet, scores: Scores, top_items: int) -> Columns:
    low, median, high = ordered.quantiles(data, scores, 0.25, 0.5, 0.75)
    columns = {"position": ordered.positions(data, scores).to_numpy(), "spread": high - low}
    if top_items > 1:
        columns |= {"low_position": low, "median_position": median, "high_position": high}
        columns["mean_position"] = ordered.means(data, scores)
        centres = ordered.centres(data, scores.pairs["item"])
        tops = {f"top{rank}_position": _nth(scores, centres, rank) for rank in range(1, top_items + 1)}
        columns |= tops | {"top_spread": np.nanstd(list(tops.values()), axis=0)}
    return columns


def _among_siblings(data: RankingSet, position: Array) -> Columns:
    """Queries tend to spread over a pool, so a crowded guess is suspect."""
    guesses = pd.DataFrame({"siblings": data.queries["siblings"].to_numpy(), "position": position})
    grouped = guesses.sort_values("position", kind="stable").groupby("siblings")["position"]
    even = (grouped.rank() - 0.5) / grouped.transform("size")
    columns = {"even_shift": even - guesses["position"], "room_before": grouped.diff(), "room_after": -grouped.diff(-1)}
    return {name: values.sort_index().to_numpy() for name, values in columns.items()}


def _standing(data: RankingSet, scores: Scores) -> Columns:
    """How each listed pair compares with the query's other items, and with the siblings' claims on the item."""
    pairs, segments, raw = scores.pairs, scores.segments, _own_scores(scores)
    siblings = data.column("query", "siblings", segments.keys)
    others = pd.Series(siblings).groupby(siblings).transform("size").to_numpy() - 1
    claims = pairs["probability"].groupby([segments.spread(siblings), pairs["item"].to_numpy()], sort=False)
    rivals = (claims.transform("sum") - pairs["probability"]).to_numpy()
    columns = {
        "score": raw,
        "rank": scores.ranks,
        "score_below_top": segments.spread(segments.max(raw)) - raw,
        "sibling_probability": rivals / segments.spread(np.maximum(others, 1)),
        "share_of_best_claim": (pairs["probability"] / claims.transform("max")).to_numpy(),
    }
    return columns | {name: values.to_numpy() for name, values in pairs.items() if name not in PAIR_TYPES}
