"""Builds each training query's slate: a right answer, wrong ones, and the distribution to learn."""

from typing import Self

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rankstack.core.arrays import Array, Runs
from rankstack.core.scores import SMALLEST_PROBABILITY
from rankstack.core.settings import Settings, Share
from rankstack.core.shard import Shard
from rankstack.heads.base import Batch, Slate


class Negatives(Settings):
    stage: str | None = None
    """The stage whose ranking is mined. If not set, a reranker's input; a retriever draws from the pool."""
    count: NonNegativeInt | None = None
    """How many a query, drawn afresh each time. Each head has its own default."""
    skip: NonNegativeInt = 0
    """Leave out this many top ranks, which may hold right answers that nobody labelled."""
    depth: PositiveInt | None = None
    """The last rank to draw from. If not set, a reranker's `train_depth`, or all that the stage lists."""
    weighted: bool = False
    """Draw in proportion to the stage's probabilities."""
    labelled_only: bool = False
    """Draw only items that are some training query's answer, so that the others aren't learnt as never right."""

    @model_validator(mode="after")
    def _has_a_window(self) -> Self:
        if self.depth and self.skip >= self.depth:
            raise ValueError("skip must be below depth.")
        return self


class Teacher(Settings):
    stage: str
    weight: Share = 0.5
    """The teacher's share of the target; the label has the rest."""
    temperature: PositiveFloat = 1.0


class Sampler:
    def __init__(
        self, shard: Shard, negatives: Negatives, count: int, teacher: Teacher | None, answer_first: bool = True
    ) -> None:
        self.answer_first = answer_first
        self.shard, self.negatives, self.count, self.teacher = shard, negatives, count, teacher
        data = shard.data
        self.queries, self.pools = data.queries.index.to_numpy(), data.queries["pool"].to_numpy()
        self.answers, self.relevance = data.labels["item"].to_numpy(), data.labels["relevance"].to_numpy()
        self.label_runs = Runs(data.labels["query"].to_numpy())
        self.mined = shard.inputs[negatives.stage] if negatives.stage else None
        if self.mined:
            self.mined_items, self.mined_mass = (self.mined.pairs[name].to_numpy() for name in ("item", "probability"))
        eligible = data.items[data.items.index.isin(self.answers)] if negatives.labelled_only else data.items
        self.eligible, self.eligible_pools = eligible.index.to_numpy(), eligible["pool"].to_numpy()

    def batch(self, rows: Array, rng: np.random.Generator) -> Batch:
        return Batch(self.shard, [self._slate(row, rng) for row in rows], rng)

    def _slate(self, row: int, rng: np.random.Generator) -> Slate:
        query, start = self.queries[row], self.label_runs.starts[row]
        labels = slice(start, start + self.label_runs.sizes[row])
        answers, relevance = self.answers[labels], self.relevance[labels].astype(float)
        answer = rng.choice(answers, p=relevance / relevance.sum())
        if self.mined:
            ranks = self.mined.rows_of(query)
            items, prior = self.mined_items[ranks], self.mined_mass[ranks]
            if self.answer_first:
                items, prior = self._mine(items, prior, answer, answers, rng)
            else:
                items, prior = items[: self.negatives.depth], prior[: self.negatives.depth]
        else:
            items = np.r_[answer, self._draw(self.pools[row], answers, rng)]
            prior = np.full(len(items), 1 / len(items))
        gains = (items[:, None] == answers) @ relevance
        return Slate(int(query), items, prior, self._target(query, items, gains / (gains.sum() or 1)), answers)

    def _mine(
        self, ranked: Array, mass: Array, answer: int, answers: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        ranks = np.arange(len(ranked))[self.negatives.skip : self.negatives.depth]
        ranks = ranks[(ranked[ranks, None] != answers).all(1)]
        if self.negatives.labelled_only:
            ranks = ranks[self.eligible.take(self.eligible.searchsorted(ranked[ranks]), mode="clip") == ranked[ranks]]
        if len(ranks) > self.count:
            chances = mass[ranks].astype(float).clip(SMALLEST_PROBABILITY) ** self.negatives.weighted
            ranks = np.sort(rng.choice(ranks, self.count, replace=False, p=chances / chances.sum()))
        return np.r_[answer, ranked[ranks]], np.r_[mass[ranked == answer].sum(), mass[ranks]]

    def _draw(self, pool: int, answers: Array, rng: np.random.Generator) -> Array:
        items = self.eligible[self.eligible_pools.searchsorted(pool) : self.eligible_pools.searchsorted(pool, "right")]
        if len(items) > self.count:
            items = rng.choice(items, min(self.count + len(answers), len(items)), replace=False)
        return np.asarray(items[(items[:, None] != answers).all(1)][: self.count])

    def _target(self, query: int, items: Array, target: Array) -> Array:
        if not self.teacher:
            return target
        scores = self.shard.inputs[self.teacher.stage]
        rows = scores.find(np.full(len(items), query), items)
        judged = (rows >= 0) & scores.pairs["rescored"].to_numpy()[rows]
        if not target[judged].any():  # the teacher never saw the answer, so it has no opinion worth learning
            return target
        logits = np.where(rows < 0, -np.inf, scores.log_probabilities[rows]) / self.teacher.temperature
        soft = np.exp(logits - logits.max())
        return np.asarray((1 - self.teacher.weight) * target + self.teacher.weight * soft / soft.sum())
