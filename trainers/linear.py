"""Fits the weights of a softmax over each query's rows."""

from dataclasses import dataclass

import numpy as np

from rankstack.core.arrays import Array, Segments
from rankstack.core.significance import Gain


def fit_linear_softmax(features: Array, target: Array, weight: Array, segments: Segments) -> Array:
    """The weights, none negative, under which a softmax of the features best predicts the target."""
    from scipy.optimize import minimize

    weight = weight / weight[segments.starts].sum()

    def loss(coefficients: Array) -> tuple[float, Array]:
        probability = segments.softmax(features @ coefficients)
        value = -(weight * target) @ np.log(probability.clip(1e-300))
        return value, (weight * (probability - target)) @ features

    count = features.shape[1]
    return np.asarray(minimize(loss, np.full(count, 1 / count), jac=True, bounds=[(0, 1e3)] * count).x)


def cross_entropies(logits: Array, target: Array, segments: Segments) -> Array:
    """One for each query."""
    return -segments.sum(target * np.log(segments.softmax(logits).clip(1e-300)))


@dataclass(frozen=True)
class Candidates:
    """A row a candidate, by query."""

    log_probabilities: Array  # [rows, rankings]
    target: Array  # a distribution over each query's rows
    weight: Array
    group: Array
    segments: Segments

    def best_weights(self) -> Array:
        return self._fit(np.ones(self.log_probabilities.shape[1], bool))

    def shrunk_weights(self, trusted: int | None = 0) -> Array:
        """A weight for each ranking. All goes to the `trusted` one, or else the best, unless others prove useful."""
        alone = np.eye(self.log_probabilities.shape[1])
        if not len(self.target):
            return np.asarray(alone[trusted or 0])
        choices = alone if trusted is None else alone[[trusted]]
        weight, group = self.weight[self.segments.starts], self.group[self.segments.starts]
        single = min((self._fit(each > 0) for each in choices), key=lambda each: weight @ self._losses(each))
        together = self.best_weights()
        share = Gain.of(self._losses(single) - self._losses(together), weight, group).shrinkage
        if not share:
            return np.asarray(alone[single.argmax() if trusted is None else trusted])
        return np.asarray(single + share * (together - single))

    def _fit(self, used: Array) -> Array:
        weights = np.zeros(len(used))
        weights[used] = fit_linear_softmax(self.log_probabilities[:, used], self.target, self.weight, self.segments)
        return weights

    def _losses(self, weights: Array) -> Array:
        return cross_entropies(self.log_probabilities @ weights, self.target, self.segments)
