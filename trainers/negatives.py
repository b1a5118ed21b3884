"""Builds each training query's slate: a positive, negatives, and the distribution to learn."""

from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rankstack.core.arrays import Array, Segments, pair_keys
from rankstack.core.scores import SMALLEST_PROBABILITY
from rankstack.core.settings import Settings, Share
from rankstack.core.shard import Shard
from rankstack.heads.base import Batch, Slate
from rankstack.heads.losses import RankingLoss, Softmax
from rankstack.trainers.vetoes import vetoed_pairs

MOST_POSITIVES = 16  # in one slate

Positives = Literal["all", "one"]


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
    margin: float | None = None
    """[Veto](stages.md#false-negatives) an item that the mined stage scores over the query's best positive less
    this."""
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
    veto_margin: float | None = None
    """[Veto](stages.md#false-negatives) an item that the teacher scores over the query's best positive less this.
    With `weight: 0`, that is all the teacher does."""

    @property
    def only_vetoes(self) -> bool:
        return self.veto_margin is not None and not self.weight


class Sampler:
    """It makes a slate for each example: a query, with the positives that the slate may list.

    The first examples are the queries, in order. Those for their further positives follow, turn by turn.
    """

    def __init__(
        self,
        shard: Shard,
        negatives: Negatives,
        count: int,
        teacher: Teacher | None,
        positive_first: bool = True,
        loss: RankingLoss | None = None,
        positives: Positives = "all",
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
        self.rows, self.turns, self.label_bounds = self._examples(splits=positive_first and positives == "all")
        self.vetoed = self._vetoed()
        self.vetoed_queries, self.vetoed_items = (self.vetoed[side].to_numpy() for side in ("query", "item"))

    def units(self, by_siblings: bool) -> Array:
        """For each example, a number that it shares with those that belong in one step."""
        queries = self.shard.data.queries
        return pair_keys(self.turns, queries["siblings"].to_numpy()[self.rows] if by_siblings else self.rows)

    def batch(self, examples: Array, rng: np.random.Generator) -> Batch:
        return Batch(self.shard, [self._slate(example, rng) for example in examples], rng)

    def _examples(self, splits: bool) -> tuple[Array, Array, Array]:
        """Each one's query row, its turn, and the start and end of its share of the query's labels."""
        sizes = self.label_segments.sizes
        counts = -(-sizes // self._positives_a_slate) if splits else np.ones_like(sizes)
        rows = np.arange(len(sizes)).repeat(counts)
        turns = Segments(rows).places()
        order = np.argsort(turns, kind="stable")
        rows, turns = rows[order], turns[order]
        shares = np.c_[turns, turns + 1] * sizes[rows, None] // counts[rows, None]
        return rows, turns, self.label_segments.starts[rows, None] + shares

    @property
    def _positives_a_slate(self) -> int:
        return MOST_POSITIVES if self.loss.compares_positives else 1

    def _vetoed(self) -> pd.DataFrame:
        """The pairs that are never negatives, by query, each with the stage that says so."""
        margins = [(self.negatives.stage, self.negatives.margin)]
        margins += [(self.teacher.stage, self.teacher.veto_margin)] if self.teacher else []
        found = [
            vetoed_pairs(self.shard.data, self.shard.inputs[stage], margin).assign(stage=stage)
            for stage, margin in margins
            if stage and margin is not None
        ]
        if not found:
            return pd.DataFrame({"query": [], "item": []}, dtype=np.int32)
        return pd.concat(found).drop_duplicates().sort_values("query", kind="stable")

    def _listed(self, example: int, rng: np.random.Generator) -> Array:
        labels = slice(*self.label_bounds[example])
        positives, relevance = self.positives[labels], self.relevance[labels].astype(float)
        chances = relevance / relevance.sum()
        if self.loss.compares_positives:
            return rng.choice(positives, min(len(positives), MOST_POSITIVES), replace=False, p=chances)
        return np.array([rng.choice(positives, p=chances)])

    def _slate(self, example: int, rng: np.random.Generator) -> Slate:
        row = self.rows[example]
        query, start = self.queries[row], self.label_segments.starts[row]
        labels = slice(start, start + self.label_segments.sizes[row])
        positives, relevance = self.positives[labels], self.relevance[labels].astype(float)
        vetoes = slice(self.vetoed_queries.searchsorted(query), self.vetoed_queries.searchsorted(query, "right"))
        listed, spared = self._listed(example, rng), np.r_[positives, self.vetoed_items[vetoes]]
        if self.mined:
            ranks = self.mined.rows_of(query)
            items, prior = self.mined_items[ranks], self.mined_mass[ranks]
            if self.positive_first:
                items, prior = self._mine(items, prior, listed, spared, rng)
            else:
                items, prior = items[: self.negatives.depth], prior[: self.negatives.depth]
        else:
            items = np.r_[listed, self._draw(self.pools[row], spared, rng)]
            prior = np.full(len(items), 1 / len(items))
        grades = (items[:, None] == positives) @ relevance
        target, teacher = self._taught(query, items, grades / (grades.sum() or 1))
        return Slate(int(query), items, prior, target, grades, teacher, spared, self.loss)

    def _mine(
        self, ranked: Array, mass: Array, listed: Array, spared: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        ranks = np.arange(len(ranked))[self.negatives.skip : self.negatives.depth]
        ranks = ranks[(ranked[ranks, None] != spared).all(1)]
        if self.negatives.labelled_only:
            ranks = ranks[self.eligible.take(self.eligible.searchsorted(ranked[ranks]), mode="clip") == ranked[ranks]]
        if len(ranks) > self.count:
            chances = mass[ranks].astype(float).clip(SMALLEST_PROBABILITY) ** self.negatives.weighted
            ranks = np.sort(rng.choice(ranks, self.count, replace=False, p=chances / chances.sum()))
        return np.r_[listed, ranked[ranks]], np.r_[(listed[:, None] == ranked) @ mass, mass[ranks]]

    def _draw(self, pool: int, spared: Array, rng: np.random.Generator) -> Array:
        items = self.eligible[self.eligible_pools.searchsorted(pool) : self.eligible_pools.searchsorted(pool, "right")]
        if len(items) > self.count:
            items = rng.choice(items, min(self.count + len(spared), len(items)), replace=False)
        return np.asarray(items[(items[:, None] != spared).all(1)][: self.count])

    def _taught(self, query: int, items: Array, target: Array) -> tuple[Array, Array]:
        """The target with any teacher's share mixed in, and the teacher's logits for the items that it scored."""
        untaught = target, np.full(len(items), np.nan)
        if not self.teacher or self.teacher.only_vetoes:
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
