"""Chooses among a run's variants by their validation scores and their times."""

from contextlib import suppress

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array
from rankstack.core.errors import UserError
from rankstack.core.progress import progress
from rankstack.core.significance import significant_gains
from rankstack.core.units import human_duration
from rankstack.trainers.folds import assign_folds
from rankstack.tuning.costs import Costs
from rankstack.tuning.replay import Replay, UnknownScoresError
from rankstack.tuning.variants import Variant, variants_of

FOLDS = 5


class Frontier:
    """Variants are numbered in the order of `variants`, of which the first is the run as it is."""

    def __init__(self, variants: list[Variant], values: Array, seconds: Array, units: pd.DataFrame) -> None:
        """`values` is the metric of each of the `units`: [variants, units]."""
        self.variants, self.values, self.seconds = variants, values, seconds
        self.weights, self.groups = units["weight"].to_numpy(float), units["group"].to_numpy()
        self.means = np.average(values, axis=1, weights=self.weights)
        self.reweights = np.array([any(each.only_reweights for each in variant.changes) for variant in variants])

    @classmethod
    def of(cls, replay: Replay, costs: Costs) -> "Frontier":
        graph, manifest = replay.graph, replay.saved.manifest
        submittable = [name for name in graph.rankers if name in manifest["models"]]
        if any(
            graph.rankers[name].overrules_validation
            for name in graph.cascade(manifest["submitted"])
            if name in graph.rankers
        ):
            submittable = [manifest["submitted"]]  # validation can't see what its prior is worth
        plain = [Variant(name) for name in (manifest["submitted"], *submittable)]
        wanted = list(dict.fromkeys([*plain, *variants_of(graph, submittable, replay.confidences)]))
        found = []
        with progress("replaying", len(wanted), "variants") as bar:
            for variant in wanted:
                with suppress(UnknownScoresError):
                    found.append((variant, replay.measure(variant)["value"].to_numpy(), costs.seconds(variant)))
                bar.update()
        variants, values, seconds = zip(*found, strict=True)
        return cls(list(variants), np.array(values), np.array(seconds), replay.units)

    def choose(self, budget: float, rows: Array | slice = slice(None)) -> int:
        """The run as it is if that fits, or else the best way to save time; unless another is significantly better."""
        affordable = np.flatnonzero(self.seconds <= budget)
        affordable = affordable[np.argsort(self.seconds[affordable], kind="stable")]  # so that ties go to the faster
        if not len(plain := affordable[~self.reweights[affordable]]):
            raise UserError(f"predict_budget: even the fastest variant takes {human_duration(self.seconds.min())}.")
        values, weights = self.values[:, rows], self.weights[rows]
        means = np.average(values, axis=1, weights=weights)
        safe = 0 if 0 in affordable else plain[means[plain].argmax()]
        better = affordable[significant_gains(values[affordable] - values[safe], weights, self.groups[rows])]
        return int(max([safe, *better], key=means.__getitem__))

    def cross_validated(self, budget: float) -> Array:
        """Each unit's metric, under the variant that the other folds' groups would have chosen."""
        groups = pd.Series(self.groups)
        if groups.nunique() < 2:
            raise UserError("the run validated on one group, too few to choose by. Lower split.folds.")
        folds, values = assign_folds(groups, min(FOLDS, groups.nunique())), np.empty(len(groups))
        for fold in np.unique(folds):
            values[folds == fold] = self.values[self.choose(budget, folds != fold), folds == fold]
        return values

    def on_frontier(self) -> Array:
        """A mask of the variants that no faster one equals. Reweighting is left out, since it is mostly luck."""
        order = np.lexsort((-self.means, self.seconds))
        means = np.where(self.reweights, -np.inf, self.means)[order]
        best_before = np.maximum.accumulate(np.r_[-np.inf, means[:-1]])
        return np.isin(np.arange(len(order)), order[means > best_before])
