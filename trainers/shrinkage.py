"""How much of the trees' correction holds on groups that they didn't train on."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array, Segments
from rankstack.core.significance import Gain
from rankstack.trainers.folds import assign_folds
from rankstack.trainers.gbdt import Library, Rows, fit_trees, load_trees
from rankstack.trainers.linear import cross_entropies

SCALES = (0, 0.25, 0.5, 0.75, 1)
FOLDS = 3
FEWEST_ROWS = 10  # to fit trees on
ENOUGH_QUERIES = 20_000  # held out. No more folds are then fitted


def supported_scale(libraries: Mapping[str, Library], rows: Rows, seed: int, work: Path) -> float:
    """The best scale by cross-validation inside these rows, shrunk by how uncertain its gain is."""
    groups = pd.Series(rows.group)
    if groups.nunique() < 2:
        return 0.0
    folds, trials = assign_folds(groups, min(FOLDS, groups.nunique())), list[tuple[Array, Array, Array]]()
    for fold in np.unique(folds):
        if (folds != fold).sum() < FEWEST_ROWS:
            return 0.0
        if sum(len(weight) for _, weight, _ in trials) < ENOUGH_QUERIES:
            fit_trees(libraries, rows.select(folds != fold), seed, work, "trial")
            held_out = rows.select(folds == fold)
            trials.append(_losses(held_out, load_trees(libraries, work, "trial")(held_out.features)))
    losses, weight, group = map(np.concatenate, zip(*trials, strict=True))
    best = int((weight @ losses).argmin())
    return SCALES[best] * Gain.of(losses[:, 0] - losses[:, best], weight, group).shrinkage


def _losses(rows: Rows, correction: Array) -> tuple[Array, Array, Array]:
    """Each query's loss under each of the `SCALES`, its weight and its group."""
    predictions = [rows.baseline + scale * correction for scale in SCALES]
    if rows.query is None:
        return np.abs(np.stack(predictions, 1) - rows.target[:, None]), rows.weight, rows.group
    segments = Segments(rows.query)
    losses = np.stack([cross_entropies(each, rows.target, segments) for each in predictions], 1)
    return losses, rows.weight[segments.starts], rows.group[segments.starts]
