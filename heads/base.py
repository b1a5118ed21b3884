"""What the training loop and the stages ask of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rankstack.backbones.adapters import average_checkpoints
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.devices import to_device
from rankstack.backbones.engines.base import Engine
from rankstack.backbones.engines.transformers import Transformer
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokens
from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet, Side
from rankstack.core.settings import Settings
from rankstack.core.shard import Shard
from rankstack.core.templates import Template
from rankstack.heads.losses import Labels, RankingLoss, Softmax

EVERY_ITEM = 1 << 30

Loss = Callable[[], Tensor]
"""One forward pass, not yet run. A step's gradient is the sum over its losses."""


class AllOutOfMemoryError(torch.OutOfMemoryError):
    """One that every process knows of."""


class Process(NamedTuple):
    """One of the processes that train together. Each sees the whole batch and computes its share."""

    rank: int = 0
    total: int = 1

    def share[T](self, work: Sequence[T]) -> Sequence[T]:
        return work[self.rank :: self.total]

    def mean(self, summed: Tensor, count: int) -> Tensor:
        """This process's part of a mean over the batch's `count` rows, given that gradients are then averaged."""
        return summed * (self.total / count)

    def sync_out_of_memory(self, device: torch.device, out_of_memory: bool = False) -> None:
        """Raise on every process if any ran out of memory. It comes before each exchange, so none is left waiting."""
        if self.total > 1:
            failed = to_device(int(out_of_memory), device)
            torch.distributed.all_reduce(failed)
            out_of_memory = bool(failed)
        if out_of_memory:
            raise AllOutOfMemoryError

    def gather(self, share: Tensor) -> Tensor:
        """All processes' equal shares of some rows, joined again, for a loss that each computes in full."""
        shares = [torch.empty_like(share) for _ in range(self.total)]
        self.sync_out_of_memory(share.device)
        torch.distributed.all_gather(shares, share.detach().contiguous())
        # Gradients are averaged, and only this process can pass on the gradient of its share.
        shares[self.rank] = shares[self.rank] + self.total * (share - share.detach())
        return torch.stack(shares, 1).flatten(0, 1)


class Trainable[BatchT](nn.Module, ABC):
    @abstractmethod
    def losses(self, batch: BatchT, process: Process) -> list[Loss]:
        """Tokenise and plan a step. Averaged over processes, the losses add up to the batch's mean loss.

        This runs on another thread, a step ahead, so work on the device belongs inside the losses.
        """

    def forward[T](self, work: Callable[[], T]) -> T:
        return work()  # through forward, so that the wrappers for distributed training see it

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def close(self) -> None:
        for module in self.modules():
            if isinstance(module, Engine):
                module.close()

    def transformers(self) -> list[Transformer]:
        return [module for module in self.modules() if isinstance(module, Transformer)]


@dataclass(frozen=True)
class Slate:
    """Only a training slate has more than the first three. See `Labels` for the next three."""

    query: int
    items: Array
    prior: Array  # the probability that the earlier stage gave each item
    target: Array = field(default_factory=lambda: np.empty(0))
    relevance: Array = field(default_factory=lambda: np.empty(0))
    teacher: Array = field(default_factory=lambda: np.empty(0))
    positives: Array = field(default_factory=lambda: np.empty(0))  # all of the query's, and vetoed items
    loss: RankingLoss = field(default_factory=Softmax)

    def select(self, rows: Array) -> Self:
        """These of its items, in this order."""
        arrays = {name: getattr(self, name) for name in ("items", "prior", "target", "relevance", "teacher")}
        return replace(self, **{name: values[rows] for name, values in arrays.items() if len(values)})


@dataclass(frozen=True)
class Batch:
    shard: Shard
    slates: list[Slate]
    rng: np.random.Generator


@dataclass(frozen=True)
class Setup:
    runtime: Runtime
    start: Path | None = None  # a saved model to begin from
    training: Shard | None = None  # the rows that it is about to learn from; None when it only scores

    @property
    def trainable(self) -> bool:
        return self.training is not None


class HeadConfig(Settings):
    def templates(self) -> list[tuple[Template, tuple[Side, ...]]]:
        """Each template, with the sides whose fields it may read."""
        return []

    @property
    def reads_prior(self) -> bool:
        """Whether `Slate.prior` is among the head's features."""
        return False

    def stages_read(self) -> list[str]:
        """Earlier stages whose scores the head reads, besides the one that it reranks."""
        return []

    def vectors_read(self) -> list[str]:
        return []

    def check_checkpoint(self, checkpoint: Checkpoint, trained: bool) -> None:
        """Refuse, without loading weights, a model that the head can't use. If not `trained`, it scores as it is."""


class TextHeadConfig(HeadConfig):
    backbone: BackboneConfig
    query: str
    """The template of a query. The task supplies one."""
    item: str
    """The template of an item. The task supplies one."""

    def templates(self) -> list[tuple[Template, tuple[Side, ...]]]:
        return [(Template(self.query, "query"), ("query",)), (Template(self.item, "item"), ("item",))]


class Head[SettingsT: Settings](Trainable[Batch]):
    Config: ClassVar[type[HeadConfig]]
    version: ClassVar[int] = 1
    """Raise it when a change to the code changes results, so that cached ones aren't served."""
    needs_answer: ClassVar[bool] = True
    """Whether a training slate opens with a positive. If not, it is the earlier ranking's top as it stands."""

    def __init__(self, config: SettingsT, setup: Setup) -> None:
        super().__init__()
        self.config = config
        self.device = setup.runtime.torch_device()

    def default_negatives(self, data: RankingSet) -> int:
        """How many a training slate lists, unless the recipe says."""
        return EVERY_ITEM

    def wants_siblings(self, data: RankingSet) -> bool:
        """Whether sibling queries belong in one batch, because they share work or see each other."""
        return True

    def prompts(self, data: RankingSet, slates: Sequence[Slate]) -> list[Tokens]:
        """What its language model reads to score these slates, for a quantiser to calibrate on."""
        return []

    def tensor(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        return to_device(torch.tensor(np.asarray(values), dtype=dtype), self.device)

    def own_layers(self, layers: nn.Module, setup: Setup) -> Any:
        """Place the layers that aren't the backbone's, with their saved weights if there are any."""
        if setup.start and (saved := setup.start / self._layers_file()).is_file():
            layers.load_state_dict(load_file(saved))
        return layers.to(self.device)

    def save_layers(self, layers: nn.Module, folder: Path) -> None:
        save_file({name: value.cpu() for name, value in layers.state_dict().items()}, folder / self._layers_file())

    def _layers_file(self) -> str:
        return f"{type(self).__name__.lower()}.safetensors"

    @classmethod
    def average(cls, folders: Sequence[Path], target: Path) -> None:
        average_checkpoints(folders, target)


class Retriever[SettingsT: Settings](Head[SettingsT]):
    """Ranks a whole pool by the dot product of vectors."""

    @abstractmethod
    def embed(self, data: RankingSet, side: Side) -> Tensor:
        """A vector for each row of one side: a unit vector, to rank by the cosine.

        Items may have several each, as [items, passages, dimensions], of which the best counts.
        """

    @abstractmethod
    def temperature(self) -> Tensor: ...


class Verdict(NamedTuple):
    pairs: pd.DataFrame  # query, item, score (a logit), and any more numbers to pass on
    outputs: pd.DataFrame | None = None  # indexed by query

    @classmethod
    def concat(cls, verdicts: Iterable[Self]) -> Self:
        pairs, outputs = zip(*verdicts, strict=True)
        return cls(pd.concat(pairs), None if outputs[0] is None else pd.concat(outputs))


ScoreScope = Literal["pair", "query", "siblings"]


class Reranker[SettingsT: Settings](Head[SettingsT]):
    """Rescores an earlier stage's best items."""

    score_scope: ClassVar[ScoreScope] = "siblings"
    """What a score depends on: its pair alone, the query's other candidates too, or its siblings' as well. `tune`
    can try other depths only for the first, and gates for the first two."""

    @abstractmethod
    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        """A logit for each item of each of the `slates`. `shard` has their text, and earlier stages' scores."""


def pairs_of(slates: Sequence[Slate], scores: Any) -> pd.DataFrame:
    """A table of the slates' pairs, with these scores in the same order."""
    queries = np.repeat([slate.query for slate in slates], [len(slate.items) for slate in slates])
    return pd.DataFrame({"query": queries, "item": np.concatenate([slate.items for slate in slates]), "score": scores})


def slate_loss(logits: Sequence[Tensor], slates: Sequence[Slate]) -> Tensor:
    """The stage's loss, summed over the slates. `logits` has one tensor a slate, with one logit an item."""
    sizes = np.array([len(slate.items) for slate in slates])
    mask = np.arange(sizes.max()) < sizes[:, None]
    flat = torch.cat(list(logits))
    padded = flat.new_zeros(mask.size).index_copy(0, to_device(np.flatnonzero(mask), flat.device), flat)
    labels = labels_of(slates, list(map(np.arange, sizes)), mask)
    return slates[0].loss.summed(padded.view(mask.shape), labels.to(flat.device))


def matrix_loss(logits: Tensor, slates: Sequence[Slate], items: Array, mask: Array | None = None) -> Tensor:
    """The same for `logits` of all slates against one ascending list of `items`: [slates, items].

    A query is compared with every item, or with those where `mask` holds.
    """
    columns = [columns_of(slate.items, items) for slate in slates]
    labels = labels_of(slates, columns, np.ones(logits.shape, bool) if mask is None else mask)
    return slates[0].loss.summed(logits, labels.to(logits.device))


def columns_of(wanted: Array, items: Array) -> Array:
    """Where each wanted item is among the ascending `items`, or -1."""
    columns = items.searchsorted(wanted).clip(max=len(items) - 1)
    return np.where(items[columns] == wanted, columns, -1)


def labels_of(slates: Sequence[Slate], columns: Sequence[Array], mask: Array) -> Labels:
    """On the host. `columns` has, for each slate, its items' columns in `mask`, and -1 for any that isn't shown."""
    relevance, target, teacher = np.zeros((3, *mask.shape), np.float32)
    teacher[:] = np.nan
    rows, flat = np.arange(len(slates)).repeat(list(map(len, columns))), np.concatenate(columns)
    shown = flat >= 0
    for table, name in ((relevance, "relevance"), (target, "target"), (teacher, "teacher")):
        table[rows[shown], flat[shown]] = np.concatenate([getattr(slate, name) for slate in slates])[shown]
    totals = target.sum(1, keepdims=True)
    return Labels(*map(torch.from_numpy, (mask, relevance, target / np.where(totals, totals, 1), teacher)))
