"""Whether a difference between two systems is more than the luck of which groups were validated."""

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array
from rankstack.core.significance import effective_groups

DRAWS = 2000
CONFIDENCE = 0.95


def interval(differences: Array, weights: Array, groups: Array, comparisons: int = 1) -> tuple[float, float]:
    """For the weighted mean of paired differences, with whole groups drawn, and Bonferroni's correction.

    The bootstrap's own percentiles are too narrow with few or uneven groups. So it gives the standard error, and
    Student's t the width, for as many groups of equal weight as these are worth.
    """
    from scipy.stats import t

    sums = pd.DataFrame({"gain": differences * weights, "weight": weights}).groupby(groups).sum().to_numpy(float)
    if len(sums) < 2:
        return np.nan, np.nan
    rng, at_once = np.random.default_rng(0), min(max(2**22 // len(sums), 1), DRAWS)
    drawn = np.vstack(
        [sums[rng.integers(len(sums), size=(at_once, len(sums)))].sum(1) for _ in range(DRAWS // at_once)]
    )
    worth = max(effective_groups(weights, groups), 2)
    error = np.std(drawn[:, 0] / drawn[:, 1]) * np.sqrt(len(sums) / (len(sums) - 1))
    reach = error * t.ppf(1 - (1 - CONFIDENCE) / 2 / comparisons, worth - 1)
    mean = sums[:, 0].sum() / sums[:, 1].sum()
    return float(mean - reach), float(mean + reach)
