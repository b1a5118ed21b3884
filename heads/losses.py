"""Ranking losses. Every head that ranks a slate takes any of them, through its stage's `loss` setting."""

from abc import abstractmethod
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from rankstack.backbones.devices import to_device
from rankstack.core.settings import Affects, Settings, Share


class Labels(NamedTuple):
    """What is known of each item of each slate. All are [slates, items]."""

    mask: Tensor  # False where a row has no item, or one that its query is not compared with
    relevance: Tensor  # the label's grade, and 0 for a negative
    target: Tensor  # the grades as a distribution, mixed with any teacher's. All 0 where no positive is listed
    teacher: Tensor  # the teacher's logits, and NaN where it has scored nothing

    def to(self, device: torch.device) -> Self:
        return type(self)(*(to_device(each, device) for each in self))


class RankingLoss(Settings):
    """A loss's fields are its settings."""

    kind: Annotated[str, Affects.NOTHING] = "softmax"
    """`softmax`, `bce`, `lambda`, `margin_mse`, or [one of your own](plugins.md#a-loss)."""

    version: ClassVar[object] = 1
    """Raise it when a change to the code changes results, so that cached ones aren't served."""
    teacher: ClassVar[Literal["optional", "required", "unused"]] = "optional"
    compares_positives: ClassVar[bool] = False
    """Whether a training slate lists all of a query's positives, in place of one drawn at random."""

    @abstractmethod
    def __call__(self, logits: Tensor, labels: Labels) -> Tensor:
        """Each slate's loss, [slates], from `logits`, [slates, items], which are 0 outside `labels.mask`."""

    def summed(self, logits: Tensor, labels: Labels) -> Tensor:
        """Over the slates, from logits that may be anything outside the mask."""
        return self(logits.masked_fill(~labels.mask, 0), labels).sum()


class Softmax(RankingLoss):
    label_smoothing: Share = 0.0
    """The share of the target that is spread evenly over the slate."""

    def __call__(self, logits: Tensor, labels: Labels) -> Tensor:
        target = labels.target
        if self.label_smoothing:
            uniform = labels.mask / labels.mask.sum(1, keepdim=True) * target.sum(1, keepdim=True)
            target = target.lerp(uniform, self.label_smoothing)
        log_probabilities = logits.masked_fill(~labels.mask, -torch.inf).log_softmax(1)
        return -(target * log_probabilities.masked_fill(target == 0, 0)).sum(1)


class BinaryCrossEntropy(RankingLoss):
    teacher = "unused"

    positive_weight: PositiveFloat | None = None
    """How many negatives a positive counts for. If not set, a slate's positives weigh as much as its negatives."""

    def __call__(self, logits: Tensor, labels: Labels) -> Tensor:
        positive = labels.relevance > 0
        negative = labels.mask & ~positive
        balance = negative.sum(1, keepdim=True).clamp(min=1) / positive.sum(1, keepdim=True).clamp(min=1)
        weights = negative + positive * (self.positive_weight or balance)
        errors = binary_cross_entropy_with_logits(logits, positive.float(), reduction="none")
        return (weights * errors).sum(1) / weights.sum(1)


class LambdaLoss(RankingLoss):
    """NDCG-Loss2++ (Wang and others, 2018), with the grade itself as the gain, as in the nDCG metric."""

    teacher = "unused"
    compares_positives = True

    mu: PositiveFloat = 10.0
    """The weight of the term for the distance between two items' ranks."""

    def __call__(self, logits: Tensor, labels: Labels) -> Tensor:
        def discount(ranks: Tensor) -> Tensor:
            return 1 / torch.log2(1 + ranks)

        order = logits.detach().masked_fill(~labels.mask, -torch.inf).argsort(dim=1, descending=True, stable=True)
        ranks = order.argsort(1) + 1.0  # [slates, items]
        grades, best = labels.relevance.sort(dim=1, descending=True)
        ideal_dcg = (grades * discount(ranks.sort(1).values)).sum(1).clamp(min=1e-9)
        # Only a positive can be the better of a pair, so pairs are [slates, positives, items].
        positives = best[:, : max(int((grades > 0).sum(1).max()), 1)]

        def differences(values: Tensor) -> Tensor:
            return values.gather(1, positives)[:, :, None] - values[:, None, :]

        gains = differences(labels.relevance).clamp(min=0) * labels.mask[:, None, :]
        distances = differences(ranks).abs().clamp(min=1)
        weights = differences(discount(ranks)).abs() + self.mu * (discount(distances) - discount(distances + 1))
        return (gains * weights * softplus(-differences(logits))).sum((1, 2)) / ideal_dcg


class MarginMse(RankingLoss):
    """A positive's margin over each negative should be the teacher's (Hofstätter and others, 2020)."""

    teacher = "required"

    def __call__(self, logits: Tensor, labels: Labels) -> Tensor:
        taught = labels.mask & ~labels.teacher.isnan()
        errors = logits - labels.teacher.nan_to_num()  # [slates, items]
        best_grade, positive = (labels.relevance * taught).max(1, keepdim=True)
        compared = taught & (labels.relevance < best_grade)
        margin_errors = errors.gather(1, positive) - errors
        return (margin_errors.square() * compared).sum(1) / compared.sum(1).clamp(min=1)
