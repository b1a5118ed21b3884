"""Builds each training query's slate: a positive, negatives, and the distribution to learn."""

from typing import Self

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rankstack.core.arrays import Array, Segments
from rankstack.core.scores import SMALLEST_PROBABILITY
from rankstack.core.settings import Settings, Share
from rankstack.core.shard import Shard
from rankstack.heads.base import Batch, Slate
from rankstack.heads.losses import RankingLoss, Softmax

MOST_POSITIVES = 16  # in one slate


class Negatives(Settings):
    stage: str | None = None
    """The stage whose ranking is mined. If not set, a reranker's input; a retriever draws from the pool."""
    count: NonNegativeInt | None = None
    """How many a query, drawn afresh each time. Each head has its own default."""
    skip: NonNegativeInt = 0
    """Leave out this many top ranks, which may hold positives that nobody labelled."""
    depth: PositiveInt | None = None
    """The last rank to draw from. If not set, a reranker's `train_depth`, or all that the stage lists."""
    weighted: bool = False
    """Draw in proportion to the stage's probabilities."""
    labelled_only: bool = False
    """Draw only items that are some training query's positive, so that the others aren't learnt as never right."""

    @model_validator(mode="after")
    def _has_a_window(self) -> Self:
        if self.depth and self.skip >= self.depth:
            raise ValueError("skip must be below depth.")
        return self


class Teacher(Settings):
    stage: str
    weight: Share = 0.5
    """The teacher's share of the target; the label has the rest. `margin_mse` learns from the teacher alone."""
    temperature: PositiveFloat = 1.0


class Sampler:
    def __init__(
        self,
        shard: Shard,
        negatives: Negatives,
        count: int,
        teacher: Teacher | None,
        positive_first: bool = True,
        loss: RankingLoss | None = None,
    ) -> None:
        """Draws `count` negatives. Without `positive_first`, a slate is the mined ranking's top as it stands."""
        self.shard, self.negatives, self.count, self.teacher = shard, negatives, count, teacher
        self.positive_first, self.loss = positive_first, loss or Softmax()
        data = shard.data
        self.queries, self.pools = data.queries.index.to_numpy(), data.queries["pool"].to_numpy()
        self.positives, self.relevance = data.labels["item"].to_numpy(), data.labels["relevance"].to_numpy()
        self.label_segments = Segments(data.labels["query"].to_numpy())
        self.mined = shard.inputs[negatives.stage] if negatives.stage else None
        if self.mined:
            self.mined_items, self.mined_mass = (self.mined.pairs[name].to_numpy() for name in ("item", "probability"))
        eligible = data.items[data.items.index.isin(self.positives)] if negatives.labelled_only else data.items
        self.eligible, self.eligible_pools = eligible.index.to_numpy(), eligible["pool"].to_numpy()

    def batch(self, rows: Array, rng: np.random.Generator) -> Batch:
        return Batch(self.shard, [self._slate(row, rng) for row in rows], rng)

    def _slate(self, row: int, rng: np.random.Generator) -> Slate:
        query, start = self.queries[row], self.label_segments.starts[row]
        labels = slice(start, start + self.label_segments.sizes[row])
        positives, relevance = self.positives[labels], self.relevance[labels].astype(float)
        chances = relevance / relevance.sum()
        if self.loss.compares_positives:
            listed = rng.choice(positives, min(len(positives), MOST_POSITIVES), replace=False, p=chances)
        else:
            listed = np.array([rng.choice(positives, p=chances)])
        if self.mined:
            ranks = self.mined.rows_of(query)
            items, prior = self.mined_items[ranks], self.mined_mass[ranks]
            if self.positive_first:
                items, prior = self._mine(items, prior, listed, positives, rng)
            else:
                items, prior = items[: self.negatives.depth], prior[: self.negatives.depth]
        else:
            items = np.r_[listed, self._draw(self.pools[row], positives, rng)]
            prior = np.full(len(items), 1 / len(items))
        grades = (items[:, None] == positives) @ relevance
        target, teacher = self._taught(query, items, grades / (grades.sum() or 1))
        return Slate(int(query), items, prior, target, grades, teacher, positives, self.loss)

    def _mine(
        self, ranked: Array, mass: Array, listed: Array, positives: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        ranks = np.arange(len(ranked))[self.negatives.skip : self.negatives.depth]
        ranks = ranks[(ranked[ranks, None] != positives).all(1)]
        if self.negatives.labelled_only:
            ranks = ranks[self.eligible.take(self.eligible.searchsorted(ranked[ranks]), mode="clip") == ranked[ranks]]
        if len(ranks) > self.count:
            chances = mass[ranks].astype(float).clip(SMALLEST_PROBABILITY) ** self.negatives.weighted
            ranks = np.sort(rng.choice(ranks, self.count, replace=False, p=chances / chances.sum()))
        return np.r_[listed, ranked[ranks]], np.r_[(listed[:, None] == ranked) @ mass, mass[ranks]]

    def _draw(self, pool: int, positives: Array, rng: np.random.Generator) -> Array:
        items = self.eligible[self.eligible_pools.searchsorted(pool) : self.eligible_pools.searchsorted(pool, "right")]
        if len(items) > self.count:
            items = rng.choice(items, min(self.count + len(positives), len(items)), replace=False)
        return np.asarray(items[(items[:, None] != positives).all(1)][: self.count])

    def _taught(self, query: int, items: Array, target: Array) -> tuple[Array, Array]:
        """The target with any teacher's share mixed in, and the teacher's logits for the items that it scored."""
        untaught = target, np.full(len(items), np.nan)
        if not self.teacher:
            return untaught
        scores = self.shard.inputs[self.teacher.stage]
        rows = scores.find(np.full(len(items), query), items)
        scored = (rows >= 0) & scores.pairs["rescored"].to_numpy()[rows]
        if not target[scored].any():  # the teacher never saw a positive, so it has no opinion worth learning
            return untaught
        logits = np.where(rows < 0, -np.inf, scores.log_probabilities[rows]) / self.teacher.temperature
        soft = np.exp(logits - logits.max())
        mixed = (1 - self.teacher.weight) * target + self.teacher.weight * soft / soft.sum()
        return mixed, np.where(scored, logits, np.nan)
