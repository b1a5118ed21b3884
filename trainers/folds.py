"""The one split that all stages share."""

from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from rankstack.core.arrays import Array
from rankstack.core.data import stable_hash
from rankstack.core.errors import UserError
from rankstack.core.settings import Settings


class Split(Settings):
    folds: Annotated[int, Field(ge=2)] = 5
    holdout: bool = False
    """Validate on fold 0 alone, so that each stage trains once."""

    @property
    def default_folds(self) -> list[int]:
        return [0] if self.holdout else list(range(self.folds))


def assign_folds(groups: pd.Series, count: int) -> Array:
    """A fold for each row, with folds of like size and no group in two. Labels play no part."""
    from sklearn.model_selection import GroupKFold

    if groups.nunique() < count:
        raise UserError(
            f"the labelled rows form {groups.nunique()} groups, too few for {count} folds. "
            "Lower split.folds, raise limit, or group the rows more finely."
        )
    folds = np.empty(len(groups), np.int32)
    for fold, (_, rows) in enumerate(GroupKFold(count).split(groups, groups=stable_hash(groups))):
        folds[rows] = fold
    return folds


def first_groups(groups: pd.Series, count: int) -> Array:
    """A mask of the rows in `count` groups, always the same ones."""
    codes = stable_hash(groups)
    return np.isin(codes, np.unique(codes)[:count])
