"""How long and how fast a model trains, and which rows make up each step."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rankstack.core.arrays import Array, Segments, chunks
from rankstack.core.settings import Settings, Share

CONTINUED_RATE = 0.25  # of the first training's


class TrainConfig(Settings):
    data: list[str] = ["train"]  # noqa: RUF012 - pydantic copies defaults
    """Any of `train`, the recipe's external `sets`, and stages that make rows. Several are mixed."""
    epochs: PositiveFloat = 1
    batch_size: PositiveInt = 32
    """Queries a step, over all processes. Siblings that share work are never split."""
    rate: PositiveFloat = 1e-4
    """AdamW's peak learning rate for the backbone."""
    head_rate: PositiveFloat = 1e-3
    """The peak rate of layers that start at random, such as all of a grid's."""
    lora_b_ratio: PositiveFloat = 1.0
    """LoRA's B matrices learn at this many times `rate`, as in LoRA+."""
    warmup: Share = 0.1
    """The share of the steps over which the rates rise to their peaks."""
    scheduler: Literal["linear", "cosine", "inverse_sqrt", "constant"] = "linear"
    """How the rates fall after the warm-up, as in transformers' scheduler of that name."""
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

    def continued(self) -> Self:
        """For a model that has trained under these settings already, and is to lose none of it."""
        rates = {"rate": CONTINUED_RATE * self.rate, "head_rate": CONTINUED_RATE * self.head_rate}
        return self.model_copy(update=rates | {"epochs": min(self.epochs, 1), "patience": None, "evals": 0})

    def peak_rate(self, name: str, is_pretrained: bool) -> float:
        """Of the weight with this name. An adapter counts as pretrained."""
        if not is_pretrained:
            return self.head_rate
        return self.rate * self.lora_b_ratio if ".lora_B." in name else self.rate

    def learning_rate_schedule(self, optimizer: Any, total: int) -> Callable[[int], float]:
        """From a step's number, the share of the peak rate. transformers' own warm-up wastes a step at a rate of 0."""
        from transformers import get_scheduler

        warmup = self.warmup * total
        name = "constant_with_warmup" if self.scheduler == "constant" else self.scheduler
        decay = get_scheduler(name, optimizer, warmup, total).lr_lambdas[0]
        return lambda step: decay(step) if step >= warmup else min((step + 1) / max(warmup, 1), 1)

    def steps(self, units: Array, weights: Array, seed: int) -> list[Array]:
        """The row numbers in each step. Rows next to each other with one value in `units` stay together."""
        segments, rng = Segments(units), np.random.default_rng(seed)
        chances = weights[segments.starts].astype(float) ** self.oversample
        steps = []
        for epoch in range(math.ceil(self.epochs)):
            if self.oversample:
                drawn = rng.choice(len(chances), len(chances), p=chances / chances.sum())
            else:
                drawn = rng.permutation(len(chances))
            drawn = drawn[: math.ceil(min(self.epochs - epoch, 1) * len(drawn))]
            for cut in chunks(segments.sizes[drawn], self.batch_size):
                chosen = np.unique(drawn[cut])
                steps.append(np.concatenate([np.arange(*segments.bounds[unit : unit + 2]) for unit in chosen]))
        return steps


def _without_a_metric(schedule: TrainConfig) -> TrainConfig:
    if schedule.patience or schedule.oversample:
        raise ValueError("patience and oversample go by the task's metric, which this stage doesn't have.")
    return schedule


TextTrainConfig = Annotated[TrainConfig, AfterValidator(_without_a_metric)]
