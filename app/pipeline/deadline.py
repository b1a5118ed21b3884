"""Scoring against a deadline. A stage that can leave queries as they are takes the least certain ones first."""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array
from rankstack.core.progress import progress
from rankstack.core.scores import Scores
from rankstack.core.shard import Shard
from rankstack.distributed.child import OutOfTimeError
from rankstack.pipeline.budget import claims_of, limits, readers, shares
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.cascade import Fitted, Models
from rankstack.pipeline.datasets import Part
from rankstack.pipeline.score import Scoring
from rankstack.recipes.graph import Graph
from rankstack.stages.base import AppliedStage, Output, join_outputs

MARGIN = (2.0, 0.02)  # seconds, and a share of the budget
KEPT_FOR_A_LIGHT_STAGE = (2.0, 0.01)
LONGEST_ROUND = 0.05  # of the budget, which bounds what a stopped round loses
FIRST_ROUND = 4  # groups of siblings
AMPLE = 3  # with this many times the time that it needs, a stage runs as it would with no deadline

Results = dict[int, list[tuple[pd.Index, Output]]]  # by shard: some queries, and what the stage made of them


class DeadlineScoring(Scoring):
    """Backbones run in child processes, so that not even loading one can overrun."""

    isolates = True

    def __init__(
        self, graph: Graph, cache: Cache, learnt: Models, metrics: Mapping[str, Any], started: float, budget: float
    ) -> None:
        super().__init__(graph, cache, learnt)
        self.budget, self.end = budget, started + budget - _seconds(MARGIN, budget)
        self.submitted: str | None = None  # the stage whose ranking is in the file
        self.writing_seconds = 0.0
        self.missed: dict[str, Array] = defaultdict(lambda: np.empty(0, np.int32))  # query keys, by stage
        self.order = graph.soonest_first()  # without the stages that a failure has cost
        self.claims = claims_of(graph, metrics, {name: len(learnt.final_models(name)) for name in self.order})

    def give_up(self, failed: str) -> list[str]:
        """Drop a stage that failed and all that depend on it, which it returns, and leave their time to the others."""
        lost = [name for name in self.order if failed in self.graph.cascade(name)]
        rankers = [name for name in self.order if name in self.graph.rankers and name not in lost]
        self.order = [name for name in self.order if any(name in self.graph.cascade(each) for each in rankers)]
        self.release()
        return [name for name in lost if name != failed]

    @property
    def last_moment(self) -> float | None:
        """At which another submission can still be begun. Until there is one, late is better than never."""
        return self.end - 2 * self.writing_seconds if self.submitted else None

    def apply(
        self, stage: AppliedStage[Any], fitted: Fitted, part: Part, read: Callable[[int], Shard], done: Container[int]
    ) -> Iterator[tuple[int, Output]]:
        if self.last_moment and time.monotonic() > self.last_moment:
            raise OutOfTimeError
        behind = limits(self.graph, stage.name)
        missed = np.unique(np.concatenate([self.missed[name] for name in (stage.name, *behind)]))
        if stage.fallback is None:
            self.replicas.deadline = self.last_moment
            self.missed[stage.name] = missed
            yield from super().apply(stage, fitted, part, read, done)
            return

        stop, sharers = self._stop(stage, fitted, part)
        self.replicas.deadline = stop
        results: Results = defaultdict(list)
        queue = self._queue(stage, part, np.union1d(missed, self._unread(stage.name)))
        if len(queue) and time.monotonic() < stop:
            with suppress(OutOfTimeError):
                model = self.load(stage, fitted)
                spared = partial(self._spared, stage.name, sharers, stop - time.monotonic())
                self._work_through(queue, model, read, stop, spared, results, stage.name)

        left = []
        for number, data in enumerate(part.shards):
            made = [output for _, output in results[number]]
            reached = [key for keys, _ in results[number] for key in keys]
            left.append(data.queries.index[~data.queries.index.isin(reached)])
            if len(left[-1]) or not made:
                made.append(stage.fallback(left[-1], partial(self._submitted_scores, part, number)))
            yield number, join_outputs(made)
        self.missed[stage.name] = np.concatenate(left)

    def _submitted_scores(self, part: Part, number: int) -> Scores:
        assert self.submitted
        scores: Scores = self.outputs(self.submitted, part)(number)
        return scores

    def _later(self, name: str) -> list[str]:
        return self.order[self.order.index(name) + 1 :]

    def _stop(self, stage: AppliedStage[Any], fitted: Fitted, part: Part) -> tuple[float, int]:
        """When this model has to end, at the latest; and how many of the stage's models are still to run."""
        later = [self.graph.stages[name] for name in self._later(stage.name)]
        kept = sum(_seconds(KEPT_FOR_A_LIGHT_STAGE, self.budget) for each in later if not each.backbone)
        kept += 2 * self.writing_seconds * (len(later) + 2)
        keys = [model.key for model in self.models(stage.name, part)]
        sharers = len(keys) - keys.index(fitted.key)
        # Text is no use unless it is read, and what a retriever gains by it is unknown.
        halves = stage.name in self.graph.field_makers and stage.name not in self.claims
        now = time.monotonic()
        return now + (self.end - kept - now) / (sharers + halves), sharers

    def _spared(self, name: str, sharers: int, available: float, needed: float) -> float:
        """Of the seconds `available` to a model, those to leave to later stages, if its whole queue is `needed`."""
        if name not in self.claims:
            return 0
        later = [each for each in self._later(name) if each in self.claims]
        claims = {each: self.claims[each] for each in (name, *later)}
        slowdown = needed * sharers / claims[name].seconds  # of this machine and this test, against validation
        reached = shares(claims, available * sharers / slowdown)
        return slowdown * sum(reached[each] * claims[each].seconds for each in later) / sharers

    def _unread(self, name: str) -> Array:
        """The queries for which no reranker will read this stage's text, since an earlier stage has missed them."""
        if not (name in self.graph.field_makers and name in self.claims):
            return np.empty(0, np.int32)
        needs = [self.claims[reader].needs for reader in readers(self.graph, name) if reader in self.order]
        return reduce(np.intersect1d, (np.concatenate([self.missed[each] for each in own]) for own in needs))

    def _queue(self, stage: AppliedStage[Any], part: Part, missed: Array) -> pd.DataFrame:
        """The groups of siblings to score, with their shard and size, by how much a better answer could gain."""
        guide = stage.inputs[0] if stage.inputs else self.submitted
        guiding, tables = self.outputs(guide, part) if guide else None, []
        for number, data in enumerate(part.shards):
            queries = data.queries.assign(shard=number, doubt=data.queries["weight"])
            if guiding and len(queries):
                scores = guiding(number)
                queries["doubt"] *= 1 - scores.segments.max(scores.pairs["probability"].to_numpy())
            tables.append(queries.loc[~queries.index.isin(missed), ["siblings", "shard", "doubt"]])
        groups = pd.concat(tables).groupby("siblings")
        queue = groups.agg(shard=("shard", "first"), size=("shard", "size"), doubt=("doubt", "mean"))
        return queue.sort_values("doubt", ascending=False, kind="stable")

    def _work_through(
        self,
        queue: pd.DataFrame,
        model: Callable[[Shard], Output],
        read: Callable[[int], Shard],
        stop: float,
        spared: Callable[[float], float],
        results: Results,
        title: str,
    ) -> None:
        with progress(title, int(queue["size"].sum()), "queries") as bar:
            for chosen in rounds(queue, stop, LONGEST_ROUND * self.budget, spared):
                for number, groups in chosen.groupby("shard"):
                    if time.monotonic() >= stop:
                        return
                    shard = read(number).without_labels()
                    shard = shard.select(shard.data.queries["siblings"].isin(groups.index))
                    keys = shard.data.queries.index
                    made = (keys, model(shard))
                    results[number] = [made] if chosen is queue else [*results[number], made]
                    bar.update(min(len(keys), bar.total - bar.n))


def rounds(
    queue: pd.DataFrame,
    stop: float,
    longest: float,
    spared: Callable[[float], float] = lambda _: 0,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[pd.DataFrame]:
    """Consecutive parts of the queue, each sized by the speed of the one before; or the whole, if time is ample.

    From the seconds that the whole queue would take, `spared` gives how many to end before `stop`.
    """
    totals = np.r_[0, queue["size"].cumsum()]
    start, end = 0, min(FIRST_ROUND, len(queue))
    while start < end:
        began = clock()
        yield queue.iloc[start:end]
        speed = (totals[end] - totals[start]) / max(clock() - began, 1e-6)
        left = stop - spared(totals[-1] / speed) - clock()
        # Other batches would round differently, and the submission shouldn't depend on a budget that isn't binding.
        if start <= FIRST_ROUND and AMPLE * totals[-1] / speed < left:
            yield queue
            return
        affordable = int(totals.searchsorted(totals[end] + speed * min(left / 2, longest), "right")) - 1
        one_more = end < len(queue) and (totals[end + 1] - totals[end]) / speed < left
        start, end = end, max(min(affordable, 8 * end), end + one_more)


def _seconds(amount: tuple[float, float], budget: float) -> float:
    return amount[0] + amount[1] * budget
