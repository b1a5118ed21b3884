"""Shares a time budget among rerankers, by what each gained in validation for its cost.

A reranker takes the least certain queries first, so its gain grows about as the square root of the share that it
reaches. The sum of the gains is then largest where each share is in proportion to the square of gain over cost.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankstack.recipes.graph import Graph

LEAST_GAIN = 1e-6  # so that a stage that gained nothing still gets what time the others leave
LEAST_SECONDS = 1e-3


@dataclass(frozen=True)
class Claim:
    gain: float  # in the metric, over the ranking that it changes
    seconds: float  # on the validation queries. Only the ratios between stages carry over to another machine
    needs: frozenset[str] = frozenset()  # the stages that have to reach a query before it can


def claims_of(graph: Graph, metrics: Mapping[str, Any], models: Mapping[str, int]) -> dict[str, Claim]:
    """Of the rerankers with a backbone, and of stages that write text only for them. `models` counts each one's."""
    figures = {name: metrics["stages"][name] for name in graph.predictors}
    timed = [name for name in figures if graph.stages[name].backbone and figures[name].get("scoring_seconds")]
    gains = {
        name: figures[name]["metric"] - figures[graph.rerankers[name].inputs[0]]["metric"]
        for name in timed
        if name in graph.rerankers
    }
    for name in timed:
        if name in graph.field_makers and graph.applied[name].fallback and gains.keys() >= readers(graph, name):
            gains[name] = 0  # its gain shows in its readers'

    def needs(name: str) -> set[str]:
        return {each for other in limits(graph, name) for each in (other, *needs(other))}

    return {
        name: Claim(gain, figures[name]["scoring_seconds"] * models[name], frozenset(needs(name)))
        for name, gain in gains.items()
    }


def readers(graph: Graph, name: str) -> set[str]:
    return {reader for reader in graph.predictors if name in graph.reads(reader)}


def limits(graph: Graph, name: str) -> list[str]:
    """The stages whose missed queries this one misses too."""
    stage = graph.applied[name]
    return graph.reads(name) if stage.fallback else stage.inputs


def shares(claims: Mapping[str, Claim], seconds: float) -> dict[str, float]:
    """The share of the queries that each stage should reach, for all to take these `seconds` together."""
    priorities = _gains_a_second(claims)
    weights = np.square([priorities[name] for name in claims])
    costs = np.array([claim.seconds for claim in claims.values()])
    # The time taken is linear in the level between those at which one more stage reaches every query.
    levels = np.r_[0, np.sort(1 / weights)]
    level = np.interp(seconds, np.minimum(levels[:, None] * weights, 1) @ costs, levels)
    return dict(zip(claims, np.minimum(level * weights, 1).tolist(), strict=True))


def _gains_a_second(claims: Mapping[str, Claim]) -> dict[str, float]:
    """A stage can't get ahead of those that it needs, so where it would, they count as one."""

    def ratio(names: list[str]) -> float:
        gain = sum(max(claims[name].gain, LEAST_GAIN) for name in names)
        return gain / max(sum(claims[name].seconds for name in names), LEAST_SECONDS)

    found: dict[str, float] = {}
    while left := [name for name in claims if name not in found]:
        best = max(([name, *(each for each in left if each in claims[name].needs)] for name in left), key=ratio)
        found |= dict.fromkeys(best, ratio(best))
    return found
