"""Scoring against a deadline. A stage that can leave queries as they are takes the least certain ones first."""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array
from rankstack.core.progress import progress
from rankstack.core.scores import Scores
from rankstack.core.shard import Shard
from rankstack.distributed.child import OutOfTimeError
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

    def __init__(self, graph: Graph, cache: Cache, learnt: Models, started: float, budget: float) -> None:
        super().__init__(graph, cache, learnt)
        self.budget, self.end = budget, started + budget - _seconds(MARGIN, budget)
        self.submitted: str | None = None  # the stage whose ranking is in the file
        self.writing_seconds = 0.0
        self.missed: dict[str, Array] = defaultdict(lambda: np.empty(0, np.int32))  # query keys, by stage
        self.order = graph.soonest_first()

    @property
    def last_moment(self) -> float | None:
        """At which another submission can still be begun. Until there is one, late is better than never."""
        return self.end - 2 * self.writing_seconds if self.submitted else None

    def apply(
        self, stage: AppliedStage[Any], fitted: Fitted, part: Part, read: Callable[[int], Shard], done: Container[int]
    ) -> Iterator[tuple[int, Output]]:
        if self.last_moment and time.monotonic() > self.last_moment:
            raise OutOfTimeError
        behind = self.graph.reads(stage.name) if stage.fallback else stage.inputs
        missed = np.unique(np.concatenate([self.missed[name] for name in (stage.name, *behind)]))
        if stage.fallback is None:
            self.replicas.deadline = self.last_moment
            self.missed[stage.name] = missed
            yield from super().apply(stage, fitted, part, read, done)
            return

        self.replicas.deadline = stop = self._stop(stage, fitted, part)
        results: Results = defaultdict(list)
        queue = self._queue(stage, part, missed)
        if len(queue) and time.monotonic() < stop:
            with suppress(OutOfTimeError):
                self._work_through(queue, self.load(stage, fitted), read, stop, results, stage.name)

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

    def _stop(self, stage: AppliedStage[Any], fitted: Fitted, part: Part) -> float:
        """Earlier rerankers gain the most in a second, so each takes what it needs but for the light stages' time."""
        later = [self.graph.stages[name] for name in self.order[self.order.index(stage.name) + 1 :]]
        kept = sum(_seconds(KEPT_FOR_A_LIGHT_STAGE, self.budget) for each in later if not each.backbone)
        kept += 2 * self.writing_seconds * (len(later) + 2)
        keys = [model.key for model in self.models(stage.name, part)]
        sharers = len(keys) - keys.index(fitted.key)
        sharers += stage.name in self.graph.field_makers  # text is no use unless it is read
        now = time.monotonic()
        return now + (self.end - kept - now) / sharers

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
        results: Results,
        title: str,
    ) -> None:
        with progress(title, int(queue["size"].sum()), "queries") as bar:
            for chosen in rounds(queue, stop, LONGEST_ROUND * self.budget):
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
    queue: pd.DataFrame, stop: float, longest: float, clock: Callable[[], float] = time.monotonic
) -> Iterator[pd.DataFrame]:
    """Consecutive parts of the queue, each sized by the speed of the one before; or the whole, if time is ample."""
    totals = np.r_[0, queue["size"].cumsum()]
    start, end = 0, min(FIRST_ROUND, len(queue))
    while start < end:
        began = clock()
        yield queue.iloc[start:end]
        speed, left = (totals[end] - totals[start]) / max(clock() - began, 1e-6), stop - clock()
        # Other batches would round differently, and the submission shouldn't depend on a budget that isn't binding.
        if start <= FIRST_ROUND and AMPLE * totals[-1] / speed < left:
            yield queue
            return
        affordable = int(totals.searchsorted(totals[end] + speed * min(left / 2, longest), "right")) - 1
        one_more = end < len(queue) and (totals[end + 1] - totals[end]) / speed < left
        start, end = end, max(min(affordable, 8 * end), end + one_more)


def _seconds(amount: tuple[float, float], budget: float) -> float:
    return amount[0] + amount[1] * budget
