"""The ways to predict with a saved run that need no training. No label has a say in which are listed."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from rankstack.core.arrays import Array
from rankstack.recipes.graph import Graph
from rankstack.recipes.loader import as_overrides
from rankstack.stages.blend import Blend

DEPTHS = (2, 3, 5, 10, 15, 20, 30, 50, 100, 200, 500)
GATED_SHARES = (0.25, 0.5, 0.75)  # of the queries, that a gate lets through
WEIGHT_FACTORS = (0, 0.25, 0.5, 2, 4)
MOST_COMBINATIONS = 100  # of several changes, for each stage that could be submitted

Confidences = Callable[[str], Array]
"""From a stage's name, the top probability that it gave each validation query."""


class Change(NamedTuple):
    stage: str
    key: str
    value: float | tuple[float, ...]

    @property
    def only_reweights(self) -> bool:
        """Such a change saves no time."""
        return isinstance(self.value, tuple) and all(self.value)


@dataclass(frozen=True)
class Variant:
    """The stage to submit, under some changes to the run's settings."""

    submit: str
    changes: tuple[Change, ...] = ()

    def graph(self, saved: Graph) -> Graph:
        stages = dict(saved.recipe.stages)
        for stage, key, value in self.changes:
            stages[stage] = stages[stage].model_copy(update={key: list(value) if isinstance(value, tuple) else value})
        return Graph(saved.recipe.model_copy(update={"stages": stages, "submit": self.submit}))

    def up_to(self, name: str, saved: Graph) -> Self:
        """What decides this stage's scores."""
        cascade = self.graph(saved).cascade(name)
        return type(self)(name, tuple(change for change in self.changes if change.stage in cascade))

    def overrides(self, submitted: str) -> list[str]:
        own = as_overrides({f"stages.{stage}.{key}": value for stage, key, value in self.changes})
        return own if self.submit == submitted else [f"submit={self.submit}", *own]


def variants_of(graph: Graph, submittable: Sequence[str], confidences: Confidences) -> list[Variant]:
    """Each single change, and all combinations of them or, where those are too many, a sample."""
    found, rng = [], random.Random(0)
    for submit in submittable:
        rankers = [name for name in graph.cascade(submit) if name in graph.rankers]
        settings = [[None, *each] for name in rankers for each in _options(graph, name, name == submit, confidences)]
        combinations: list[Sequence[Change | None]] = [[change] for options in settings for change in options]
        if prod(map(len, settings)) <= MOST_COMBINATIONS:
            combinations += product(*settings)
        else:
            combinations += [list(map(rng.choice, settings)) for _ in range(MOST_COMBINATIONS)]
        found += [Variant(submit, _effective(each)).up_to(submit, graph) for each in combinations]
    return list(dict.fromkeys(found))


def _effective(changes: Sequence[Change | None]) -> tuple[Change, ...]:
    """Behind a closed gate, depth means nothing."""
    made = list(filter(None, changes))
    return tuple(each for each in made if each.key != "depth" or Change(each.stage, "gate", 0) not in made)


def _options(graph: Graph, name: str, is_submitted: bool, confidences: Confidences) -> Iterator[list[Change]]:
    """For each of the stage's settings, the values to try."""
    stage = graph.rankers[name]
    if isinstance(stage, Blend) and stage.is_replayable:
        yield [Change(name, "weights", weights) for weights in _weights(stage.config.weights, len(stage.config.inputs))]
    if name in graph.rerankers and not stage.is_replayable:
        scope, config = graph.rerankers[name].score_scope, stage.config.view(for_training=False)
        if scope == "pair":
            yield [Change(name, "depth", depth) for depth in DEPTHS if depth < config.depth]
        gates = [] if scope == "siblings" else np.quantile(confidences(stage.inputs[0]), GATED_SHARES).round(4).tolist()
        open_gates = [gate for gate in dict.fromkeys(gates) if 0 < gate < config.gate]
        yield [Change(name, "gate", gate) for gate in open_gates + ([] if is_submitted else [0])]


def _weights(given: Any, count: int) -> list[tuple[float, ...]]:
    """Each input alone. Fixed weights are also scaled one at a time; learnt ones are as good as the data allows."""
    tried = list(np.eye(count))
    if given == "auto":
        return [tuple(each.tolist()) for each in tried]
    weights = np.array(given or [1.0] * count)
    tried += [np.where(alone, factor * weights, weights) for alone in tried for factor in WEIGHT_FACTORS]
    scaled = (tuple((each / each.max()).round(4).tolist()) for each in (weights, *tried) if each.any())
    return list(dict.fromkeys(scaled))[1:]
