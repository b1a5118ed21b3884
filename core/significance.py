"""How far the data supports a gain, given that the queries of one group rise and fall together."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array

FEWEST_GROUPS = 5  # with fewer, the error is a guess, and Student's t can reach past the metric's own range
MANY_GROUPS = 20
SIGNIFICANCE, SHRINKAGE = 0.05, 0.1  # one-sided levels
SIGN_FLIPS = 1000


def effective_groups(weights: Array, groups: Array) -> float:
    """How many groups of equal weight these are worth, by Kish's formula."""
    totals = pd.Series(weights).groupby(groups).sum()
    return float(totals.sum() ** 2 / np.square(totals).sum())


def capped(weights: Array, groups: Array) -> Array:
    """Of many groups, none outweighs the fifth heaviest. One huge notebook would otherwise decide for all."""
    by_group = pd.Series(weights, dtype=float).groupby(groups)
    if ((totals := by_group.sum()) > 0).sum() < MANY_GROUPS:
        return weights
    cap = totals.nlargest(FEWEST_GROUPS).min()
    return np.asarray(weights * (cap / by_group.transform("sum").clip(lower=cap)).to_numpy())


def significant_gains(differences: Array, weights: Array, groups: Array) -> Array:
    """Which of many systems beat one baseline, given their paired `differences`: [systems, units].

    The best of many will look good by luck, so each has to beat what the best would reach if groups' gains had random
    signs. That is Westfall and Young's max-t test, which is far less strict than Bonferroni's for like systems.
    """
    groups = _clusters(groups)
    sums = pd.DataFrame((differences * capped(weights, groups)).T).groupby(groups).sum().to_numpy()  # [groups, systems]
    scaled = sums / np.linalg.norm(sums, axis=0).clip(1e-12)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (SIGN_FLIPS, len(sums)))
    by_luck = np.quantile((signs @ scaled).max(1, initial=0), 1 - SIGNIFICANCE)
    return np.asarray(scaled.sum(0) > by_luck + 1e-9)


def _clusters(groups: Array) -> Array:
    """Where there are too few groups to tell an error from, each row counts as one."""
    return groups if len(pd.unique(groups)) >= FEWEST_GROUPS else np.arange(len(groups))


@dataclass(frozen=True)
class Gain:
    """A weighted mean of paired differences, with its cluster-robust standard error."""

    mean: float
    error: float
    groups: float

    @classmethod
    def of(cls, differences: Array, weights: Array, groups: Array) -> Self:
        if weights.sum() <= 0:
            return cls(0, np.inf, 0)
        groups = _clusters(groups)
        weights = capped(weights, groups)
        mean = np.average(differences, weights=weights)
        residuals = pd.Series((differences - mean) * weights).groupby(groups).sum().to_numpy()
        count = len(residuals)
        error = np.sqrt(np.square(residuals).sum() * count / (count - 1)) / weights.sum() if count > 1 else np.inf
        return cls(float(mean), float(error), effective_groups(weights, groups))

    @property
    def is_significant(self) -> bool:
        return self.mean > self._margin(SIGNIFICANCE)

    @property
    def shrinkage(self) -> float:
        """The share of a correction to keep: James and Stein's positive part, so 0 for a gain within chance."""
        margin = self._margin(SHRINKAGE)
        return 1 - (margin / self.mean) ** 2 if self.mean > margin else 0.0

    def _margin(self, level: float) -> float:
        from scipy.stats import t

        return float(self.error * t.ppf(1 - level, max(self.groups - 1, 1)))
