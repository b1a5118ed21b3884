"""The figure that `tune` reports, from rows that had no say in the choice."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array
from rankstack.core.significance import FEWEST_GROUPS, effective_groups
from rankstack.reports.comparison import TOO_FEW_GROUPS
from rankstack.reports.statistics import CONFIDENCE, interval
from rankstack.reports.tables import bounds


@dataclass(frozen=True)
class HeldOut:
    metric: str
    value: float
    gain: float  # over what there was before, on the same rows
    low: float  # the gain's paired interval; NaN with too few groups
    high: float

    @classmethod
    def of(cls, metric: str, values: Array, before: Array, units: pd.DataFrame) -> Self:
        weights, groups = units["weight"].to_numpy(float), units["group"].to_numpy()
        has_enough = effective_groups(weights, groups) >= FEWEST_GROUPS
        low, high = interval(values - before, weights, groups) if has_enough else (np.nan, np.nan)
        value, gain = (float(np.average(each, weights=weights)) for each in (values, values - before))
        return cls(metric, value, gain, low, high)

    @property
    def interval(self) -> str:
        return bounds(self.low, self.high) or TOO_FEW_GROUPS

    def __str__(self) -> str:
        return f"{self.metric} {self.value:.4f}, which is {self.gain:+.4f} ({CONFIDENCE:.0%} interval: {self.interval})"
