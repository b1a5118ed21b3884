"""Learns, from out-of-fold scores, how each stage's scores are combined with its inputs'."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import pandas as pd

from rankstack.core.files import digest
from rankstack.core.scores import Scores
from rankstack.pipeline.cascade import Combiner
from rankstack.pipeline.datasets import Part
from rankstack.pipeline.folds import Folds
from rankstack.pipeline.score import Scoring
from rankstack.stages.common.combination import Combination, Rankings
from rankstack.trainers.folds import assign_folds

MOST_PAIRS = 300_000  # a few weights need no more
INNER_FOLDS = 5
VERSION = 2


class Combinations:
    def __init__(self, folds: Folds, parts: list[Part], scoring: Scoring) -> None:
        """`parts` are the folds of the training data."""
        self.folds, self.parts, self.scoring = folds, parts, scoring
        self.samples, self.fit = cache(self._samples), cache(self._fit)
        self.cross_validated = cache(self._cross_validated)

    def key(self, name: str, part: Part, with_hardware: bool) -> str | None:
        folds, left_out = self.folds.combination_folds(name, part)
        sources = [replace(self.parts[fold], also_blind_to=left_out) for fold in folds]
        keys = [(each.label_key, self.scoring.keys(name, each, True, with_hardware)) for each in sources]
        return digest(VERSION, keys) if keys else None

    def combiner(self, name: str, part: Part) -> Combiner | None:
        folds, left_out = self.folds.combination_folds(name, part)
        if folds == (part.fold,):
            return self.cross_validated(name, folds[0], left_out)
        return self.fit(name, folds, left_out) if folds else None

    def final(self, name: str) -> Combination:
        """For new queries."""
        return self.fit(name, *self.folds.combination_folds(name, None))

    def _fit(self, name: str, folds: tuple[int, ...], left_out: int | None) -> Combination:
        return Combination.fit([each for fold in folds for each in self.samples(name, fold, left_out)])

    def _cross_validated(self, name: str, fold: int, left_out: int | None) -> Combiner:
        """Inside the only fold that there is."""
        return cross_validated(self.samples(name, fold, left_out), self.parts[fold].data.queries["group"])

    def _samples(self, name: str, fold: int, left_out: int | None) -> list[Rankings]:
        part = self.parts[fold]
        read = self.scoring.rankings(name, replace(part, also_blind_to=left_out), for_training=True)
        most, samples = MOST_PAIRS / len(self.folds.combination_folds(name, None)[0]), []
        for rankings in map(read, range(len(part.shards))):
            if queries := len(rankings.data.queries):
                share = most * queries / len(part.data.queries) / max(rankings.own.pairs["rescored"].sum(), 1)
                samples.append(rankings.select(rankings.data.thinned(share)) if share < 1 else rankings)
        return samples


def cross_validated(samples: Sequence[Rankings], groups: pd.Series) -> Combiner:
    """Gives each of the `groups` weights that were learnt from the others' `samples`."""
    groups = groups.drop_duplicates()
    count = min(INNER_FOLDS, len(groups))
    inner = pd.Series(assign_folds(groups, count) if count > 1 else 0, groups)

    def of_fold(rankings: Rankings, number: int, inside: bool = True) -> Rankings:
        return rankings.select((rankings.data.queries["group"].map(inner) == number).to_numpy() == inside)

    fitted = [Combination.fit([of_fold(each, n, inside=False) for each in samples]) for n in range(count)]
    return lambda rankings: Scores.concat([each(of_fold(rankings, n)) for n, each in enumerate(fitted)])
