import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold

from rankstack.core.data import stable_hash
from rankstack.trainers.folds import assign_folds


@pytest.mark.parametrize("count", [2, 5, 10])
def test_folds_equal_scikit_learns(count):
    groups = pd.Series(np.random.default_rng(count).geometric(0.02, 500).astype(str))
    folds = assign_folds(groups, count)
    for fold, (_, rows) in enumerate(GroupKFold(count).split(groups, groups=stable_hash(groups))):
        np.testing.assert_array_equal(np.flatnonzero(folds == fold), rows)
