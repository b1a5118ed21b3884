"""Measures each stage on the validation folds, and chooses the one to submit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from rankstack.core.data import RankingSet
from rankstack.core.metrics import ideal_ranks, label_ranks, pooled
from rankstack.core.progress import say
from rankstack.core.scores import Scores
from rankstack.core.significance import Gain
from rankstack.core.task import Task
from rankstack.core.templates import Template, plain_text
from rankstack.pipeline.fit import Fitting
from rankstack.recipes.graph import Graph
from rankstack.stages.mixing import floored_log_probability

RECALL_DEPTHS = (1, 3, 5, 10, 25, 50, 100)
SLICE = "by "  # opens the name of a column that the task slices by
WORST, PICKS, SHOWN_CHARACTERS = 12, 3, 600


@dataclass(frozen=True)
class Validation:
    units: pd.DataFrame  # a row for each unit of the metric: id, group, fold, value, weight, and slices
    other_metrics: list[str]  # more of its columns
    worst: list[dict[str, Any]]  # queries, with their text
    ranks: pd.Series  # of each label, by query
    losses: pd.Series  # of each label that the stage rescored: its cross-entropy among the rescored items
    depth: int | None  # how many candidates the stage ranks; None for all

    @property
    def metric(self) -> float:
        return pooled(self.units)

    def gain_over(self, other: Self) -> Gain:
        differences = self.units["value"].to_numpy() - other.units["value"].to_numpy()
        return Gain.of(differences, self.units["weight"].to_numpy(float), self.units["group"].to_numpy())

    def recall(self, depth: int | None) -> float:
        """The share of a query's labels that are ranked this high, or at all, averaged over the queries."""
        found = self.ranks <= depth if depth else np.isfinite(self.ranks)
        return float(found.groupby(level="query").mean().mean())

    def figures(self, unseen_share: float | None) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "metric": self.metric,
            **({"also": {name: pooled(self.units, name) for name in self.other_metrics}} if self.other_metrics else {}),
            "loss": float(self.losses.mean()) if len(self.losses) else None,
            "depth": self.depth,
            "recall": self.recall(self.depth),
            "recall_at": {str(depth): self.recall(depth) for depth in RECALL_DEPTHS},
        }
        if "seen" in self.units:
            sides = {"seen" if seen else "unseen": pooled(units) for seen, units in self.units.groupby("seen")}
            figures |= sides
            if unseen_share is not None and len(sides) == 2:
                figures["reweighted"] = unseen_share * sides["unseen"] + (1 - unseen_share) * sides["seen"]
        return figures


def validate(fitting: Fitting, name: str) -> Validation:
    graph, folds, task = fitting.graph, fitting.data.folds, fitting.graph.recipe.plugin
    units, ranks, losses, worst, others = [], [], [], [], []
    for fold in fitting.folds.validated:
        seen = pd.concat(part.data.labels["item"] for part in folds if part.fold != fold).unique()
        for data, scores in fitting.scoring.scores(name, folds[fold]):
            measured, labels = task.measure(data, scores), label_ranks(data, scores)
            others = list(measured.columns.drop(["value", "weight"]))
            about = _about_queries(data, seen).join(task.slices(data).add_prefix(SLICE))
            units.append(measured.join(about).assign(fold=fold))
            ranks.append(labels.set_index("query")["rank"])
            losses.append(_losses(data, scores))
            worst += _worst(task, data, scores, labels, measured["value"])
    depth = graph.rankers[name].view(for_training=False).config.listed(folds[0].data)
    worst = sorted(worst, key=lambda query: (query["value"], query["probability"]))[:WORST]
    return Validation(pd.concat(units), others, worst, pd.concat(ranks), pd.concat(losses), depth)


def _worst(
    task: Task[Any], data: RankingSet, scores: Scores, labels: pd.DataFrame, values: pd.Series
) -> list[dict[str, Any]]:
    """The units with the lowest `values` of the metric, in the task's own wording.

    Each shows a positive that is ranked too low: a query's first such, and of a pool's queries the least probable.
    """
    low = labels[labels["rank"] > ideal_ranks(labels)].drop_duplicates("query")
    queries, items = low["query"].to_numpy(), low["item"].to_numpy()
    by_pool = len(values) < len(data.queries) and not data.shared
    units = data.queries["pool"] if by_pool else data.queries.index.to_series()
    low = low.assign(
        unit=units[queries].to_numpy(), probability=np.exp(floored_log_probability(scores, queries, items))
    )
    low["value"] = low["unit"].map(values.groupby(units).mean())
    low = low.dropna(subset="value").sort_values(["value", "probability"]).drop_duplicates("unit")
    query_wording, item_wording = Template(task.wording["query"], "query"), Template(task.wording["item"], "item")
    found = []
    for label in low.head(WORST).itertuples():
        items = [label.item, *scores.pairs["item"].to_numpy()[scores.rows_of(label.query)][:PICKS]]
        drafts = query_wording.drafts(data, [label.query]) + item_wording.drafts(data, items=items)
        query, answer, *picks = (plain_text(draft)[:SHOWN_CHARACTERS] for draft in drafts)
        name = data.column("query", "id", [label.query])[0]
        about = {"id": name, "value": float(label.value), "probability": float(label.probability)}
        rank = int(label.rank) if np.isfinite(label.rank) else None
        found.append(about | {"query": query, "answer": answer, "rank": rank, "picks": picks})
    return found


def _losses(data: RankingSet, scores: Scores) -> pd.Series:
    rescored = scores.pairs["rescored"].to_numpy()
    mass = scores.segments.spread(scores.segments.sum(np.exp(scores.log_probabilities) * rescored))
    rows = scores.find(data.labels["query"], data.labels["item"])
    rows = rows[(rows >= 0) & rescored[rows]]
    return pd.Series(np.log(mass[rows]) - scores.log_probabilities[rows])


def _about_queries(data: RankingSet, seen_items: Any) -> pd.DataFrame:
    about = data.queries[["id", "group"]]
    if not data.shared:
        return about
    return about.assign(seen=data.labels["item"].isin(seen_items).groupby(data.labels["query"]).any())


def choose_stage(graph: Graph, validations: Mapping[str, Validation], quietly: bool = False) -> str:
    """The stage to submit: the best of those that a paired test over groups favours to the stages that they read."""
    if named := graph.recipe.until or graph.recipe.submit:
        return named
    if not validations:
        return graph.predictors[-1]
    choices = [name for name in graph.predictors if name in validations]
    priors = {name for name in choices if graph.rankers[name].overrules_validation}
    choices = [name for name in choices if priors.intersection(graph.cascade(name))] or choices

    def best(names: list[str]) -> str:
        return max(reversed(names), key=lambda name: validations[name].metric)

    proven: list[str] = []
    for name in choices:
        earlier = [each for each in graph.cascade(name) if each in proven]
        if not earlier or validations[name].gain_over(validations[best(earlier)]).is_significant:
            proven.append(name)
    chosen, highest = best(proven), best(choices)
    if (gain := validations[highest].metric - validations[chosen].metric) > 0 and not quietly:
        say(f"'{highest}' validated {gain:.4f} above '{chosen}', which could be chance. To submit it: submit={highest}")
    return chosen
