"""How long and how fast a model trains, and which rows make up each step."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rankstack.core.arrays import Array, Runs, chunks
from rankstack.core.settings import Settings, Share


class Schedule(Settings):
    data: list[str] = ["train"]  # noqa: RUF012 - pydantic copies defaults
    """Any of `train`, the recipe's external `sets`, and stages that make rows. Several are mixed."""
    epochs: PositiveFloat = 1
    batch_size: PositiveInt = 32
    """Queries a step, over all processes. Siblings that share work are never split."""
    rate: PositiveFloat = 1e-4
    """AdamW's peak learning rate for the backbone. It rises during the warm-up, then falls in a line to 0."""
    head_rate: PositiveFloat = 1e-3
    """The peak rate of layers that start at random, such as all of a grid's."""
    warmup: Share = 0.1
    weight_decay: NonNegativeFloat = 0.01
    clip: PositiveFloat = 1.0
    """The largest gradient norm."""
    oversample: NonNegativeFloat = 0
    """Draw rows in proportion to their weight in the metric, raised to this power."""
    evals: NonNegativeInt = 2
    """How often to log the task's metric, on a sample of the validation rows."""
    eval_queries: PositiveInt = 256
    patience: PositiveInt | None = None
    """Stop after this many evals without a gain and keep the best. Evals then use an inner split."""
    inner_share: Share = 0.1
    """The share of the training groups that the inner split takes."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.patience and self.evals <= self.patience:
            raise ValueError(f"a patience of {self.patience} needs more evals than that, not {self.evals}.")
        if not self.data or len(set(self.data)) < len(self.data):
            raise ValueError("data must name at least one set, and each only once.")
        return self

    def rate_share(self, step: int, total: int) -> float:
        warmup = self.warmup * total
        return min((step + 1) / max(warmup, 1), (total - step) / max(total - warmup, 1), 1)

    def steps(self, units: Array, weights: Array, seed: int) -> list[Array]:
        """The row numbers in each step. Rows next to each other with one value in `units` stay together."""
        runs, rng = Runs(units), np.random.default_rng(seed)
        chances = weights[runs.starts].astype(float) ** self.oversample
        steps = []
        for epoch in range(math.ceil(self.epochs)):
            if self.oversample:
                drawn = rng.choice(len(chances), len(chances), p=chances / chances.sum())
            else:
                drawn = rng.permutation(len(chances))
            drawn = drawn[: math.ceil(min(self.epochs - epoch, 1) * len(drawn))]
            for cut in chunks(runs.sizes[drawn], self.batch_size):
                members = np.unique(drawn[cut])
                steps.append(np.concatenate([runs.starts[unit] + np.arange(runs.sizes[unit]) for unit in members]))
        return steps


def _without_a_metric(schedule: Schedule) -> Schedule:
    if schedule.patience or schedule.oversample:
        raise ValueError("patience and oversample go by the task's metric, which this stage doesn't have.")
    return schedule


TextSchedule = Annotated[Schedule, AfterValidator(_without_a_metric)]
