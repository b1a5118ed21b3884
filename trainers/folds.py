"""The one split that all stages share."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet, stable_hash
from rankstack.core.errors import UserError
from rankstack.core.progress import say
from rankstack.core.settings import Location, Settings
from rankstack.core.spreadsheets import unescape
from rankstack.core.tables import read_table


class Split(Settings):
    folds: Annotated[int, Field(ge=2)] = 5
    holdout: bool = False
    """Validate on fold 0 alone, so that each stage trains once."""
    train_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Train on this share of the groups, and still validate on all. A GBDT keeps all of its rows."""
    file: Location | None = None
    """[Your own folds](recipes.md#your-own-folds): a table of `query_id` and `fold`, such as a run's `folds.csv`."""

    @property
    def default_folds(self) -> list[int]:
        return [0] if self.holdout else list(range(self.folds))


def assign_folds(groups: pd.Series, count: int) -> Array:
    """A fold for each row, with folds of like size and no group in two. Labels play no part.

    These are the folds of scikit-learn's `GroupKFold`, which takes most of a second to import.
    """
    if groups.nunique() < count:
        raise UserError(
            f"the labelled rows form {groups.nunique()} groups, too few for {count} folds. "
            "Lower split.folds, raise limit, or group the rows more finely."
        )
    _, group_of_row, sizes = np.unique(stable_hash(groups), return_inverse=True, return_counts=True)
    folds, totals = np.empty(len(sizes), np.int32), np.zeros(count, int)
    for group in np.argsort(sizes, kind="stable")[::-1]:
        folds[group] = smallest = totals.argmin()
        totals[smallest] += sizes[group]
    return folds[group_of_row]


def read_folds(path: Path, count: int, data: RankingSet, train: RankingSet) -> Array:
    """The fold that the file gives each query of `train`, by its own id or its siblings'. It may name any of `data`."""
    table = read_table(path, ["query_id", "fold"], aliases={"query_id": ["id"]})
    known = {name: name for column in ("id", "siblings_id") for name in data.queries[column].unique()}
    ids = table.ids("query_id", among=known).map(lambda name: name if name in known else unescape(name))
    table.refuse(~ids.isin(known), "query_id", "is no training query or group of siblings.")
    table.refuse(ids.duplicated(), "query_id", "appears twice. Remove one of the rows.")
    numbers = table.numbers("fold")
    problem = f"is not one of the {count} folds, which are numbered from 0. Renumber them, or set split.folds."
    table.refuse(~numbers.isin(range(count)), "fold", problem)

    queries, by_id = train.queries, numbers.set_axis(ids)
    folds = queries["id"].map(by_id).fillna(queries["siblings_id"].map(by_id))
    if len(unlisted := queries["id"][folds.isna()]):
        raise UserError(f"{path} gives no fold to {len(unlisted):,} labelled queries, such as {unlisted.iloc[0]!r}.")
    if empty := sorted(set(range(count)) - set(folds)):
        raise UserError(f"{path} leaves fold {empty[0]} of {count} empty. Number them from 0, and set split.folds.")
    if len(parted := _divided(folds, queries["siblings_id"])):
        raise UserError(f"{path} divides the queries of {parted[0]!r}, which are siblings. Give them one fold.")
    if len(parted := _divided(folds, queries["group"])):
        say(f"{path} divides {len(parted):,} groups, such as {parted[0][:60]!r}, so validation may flatter")
    return np.asarray(folds, np.int32)


def _divided(folds: pd.Series, groups: pd.Series) -> pd.Index:
    return folds.groupby(groups).nunique().loc[lambda counts: counts > 1].index


def first_groups(groups: pd.Series, count: int) -> Array:
    """A mask of the rows in `count` groups, always the same ones."""
    codes = stable_hash(groups)
    return np.isin(codes, np.unique(codes)[:count])
