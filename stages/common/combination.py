"""Combines a stage's scores with its inputs', as a weighted sum of their log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array, Segments
from rankstack.core.data import RankingSet
from rankstack.core.ordered import positions
from rankstack.core.scores import Scores
from rankstack.core.significance import Gain, capped
from rankstack.stages.common.shortlist import merge
from rankstack.stages.mixing import floored_log_probability
from rankstack.trainers.linear import Candidates


class Rankings(NamedTuple):
    """Of the same queries."""

    data: RankingSet
    own: Scores  # the stage's, which says what is rescored
    weighed: dict[str, Scores]  # by stage
    corrects_input: bool  # whether those are a reranker's input and its own, and not the inputs of a blend

    def select(self, keep: Array) -> Self:
        data = self.data.select(keep)
        weighed = {name: each.select(data.queries.index) for name, each in self.weighed.items()}
        return self._replace(data=data, own=self.own.select(data.queries.index), weighed=weighed)

    def rescored(self) -> tuple[pd.DataFrame, Array]:
        """The rescored pairs, and their log-probabilities: [pairs, rankings]."""
        pairs = self.own.pairs[self.own.pairs["rescored"]]
        keys = pairs["query"].to_numpy(), pairs["item"].to_numpy()
        columns = [floored_log_probability(each, *keys) for each in self.weighed.values()]
        return pairs, np.stack(columns, 1).astype(float)


@dataclass(frozen=True)
class Combination:
    weights: dict[str, float]  # by stage
    position_from: str | None = None  # in an ordered pool, the stage whose own positions are kept

    @classmethod
    def fit(cls, samples: Sequence[Rankings]) -> Self:
        """From labelled queries, that the rankings' models have not trained on."""
        names, corrects_input = list(samples[0].weighed), samples[0].corrects_input
        if not (samples := [each for each in samples if len(each.data.queries)]):
            return cls({name: float(name == names[0]) for name in names}, names[0])
        weights = _candidates(samples).shrunk_weights(trusted=0 if corrects_input else None)
        has_positions = any("position" in scores.outputs for each in samples for scores in each.weighed.values())
        position_from = names[_best_placed(samples, corrects_input)] if has_positions else None
        return cls(dict(zip(names, weights.tolist(), strict=True)), position_from)

    def __call__(self, rankings: Rankings) -> Scores:
        own = rankings.own
        if not own.pairs["rescored"].any():
            return own
        pairs, logs = rankings.rescored()
        pairs = pairs.assign(score=logs @ [self.weights[name] for name in rankings.weighed])
        earlier = next(iter(rankings.weighed.values())) if rankings.corrects_input else own
        reached = pairs["query"].unique()  # the others keep what the stage passed on, as when its time ran out
        outputs = own.outputs.drop(columns=["rest", "position"], errors="ignore")
        if self.position_from:
            outputs = outputs.join(rankings.weighed[self.position_from].outputs.filter(["position"]))
        combined = merge(earlier.select(reached), pairs, outputs)
        heard = [name for name, weight in self.weights.items() if weight]
        if len(heard) == 1:  # a ranking isn't always by probability: items that a reranker passed on come last
            combined = _in_order_of(combined, rankings.weighed[heard[0]])
        if rankings.corrects_input:  # `score` stays the model's raw output; the order and probabilities are combined
            rows = own.find(combined.pairs["query"], combined.pairs["item"])
            combined = replace(combined, pairs=combined.pairs.assign(score=own.pairs["score"].to_numpy()[rows]))
        return Scores.concat([combined, own.select(own.outputs.index.difference(reached))])


def _in_order_of(scores: Scores, other: Scores) -> Scores:
    ranks = np.r_[other.ranks, np.inf][other.find(scores.pairs["query"], scores.pairs["item"])]
    return replace(scores, pairs=scores.pairs.take(np.lexsort((ranks, scores.pairs["query"]))).reset_index(drop=True))


def _candidates(samples: Sequence[Rankings]) -> Candidates:
    tables, columns = [], []
    for each in samples:
        pairs, logs = each.rescored()
        facts = {name: each.data.column("query", name, pairs["query"]) for name in ("weight", "group")}
        tables.append(pairs[["query"]].assign(target=each.data.targets(pairs), **facts))
        columns.append(logs)
    table = pd.concat(tables)
    answerable = table["target"].notna().to_numpy()
    query, target, weight, group = (table[name].to_numpy()[answerable] for name in table)
    return Candidates(
        np.vstack(columns)[answerable], target, capped(weight.astype(float), group), group, Segments(query)
    )


def _best_placed(samples: Sequence[Rankings], prefers_first: bool) -> int:
    """Which ranking's positions to keep. They aren't averaged, since the mean of two good guesses is a third gap."""
    errors = np.hstack(
        [
            [
                np.abs(positions(each.data, scores).to_numpy() - each.data.labels["position"].to_numpy())
                for scores in each.weighed.values()
            ]
            for each in samples
        ]
    )  # [rankings, queries]
    queries = pd.concat(each.data.queries[["weight", "group"]] for each in samples)
    weight, group = queries["weight"].to_numpy(float), queries["group"].to_numpy()
    best = int((errors @ capped(weight, group)).argmin())
    return 0 if prefers_first and not Gain.of(errors[0] - errors[best], weight, group).is_significant else best
