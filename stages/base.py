"""The contract between the app and every kind of stage: fit a model, then apply it to any shard.

BaseStage              fits a model
  RowsStage            ...that is labelled rows for later stages to train on
  BackboneStage        ...that is weights for later stages to start from
  AppliedStage         ...that is then applied to shards
    FieldStage         ...and gives text
    Stage              ...and gives scores
      RerankStage      ...by changing an earlier ranking
        FusionStage    ...after training once, on out-of-fold scores
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt, PositiveInt

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError
from rankstack.core.fields import Field
from rankstack.core.progress import say
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects, Settings, Share
from rankstack.core.shard import Shard
from rankstack.core.task import Task
from rankstack.core.templates import Template
from rankstack.heads.base import ScoreScope
from rankstack.trainers.config import TrainConfig

Output = Scores | Field
Templates = list[tuple[Template, tuple[Side, ...]]]  # each with the sides whose fields it may read
Final = Literal["mean_scores", "mean_adapters", "continued", "refit"]

TRAIN = "train"
RECALL_DEPTH = 100
ROWS, REPORT = "rows.parquet", "report.json"  # in a model's folder: rows that it made, and figures for metrics.json


def default_depth(data: RankingSet) -> int | None:
    """None is every item, since an ordered pool's position is decoded from all of them."""
    return None if data.ordered else RECALL_DEPTH


class StageConfig(Settings):
    kind: Annotated[str, Affects.NOTHING]
    """A bundled or installed kind, or [`FILE.py:Class`](plugins.md#in-a-file)."""
    folds: Annotated[list[NonNegativeInt] | None, Affects.NOTHING] = None
    """The folds to train a model for, if not the split's. More can be added later."""
    final: Annotated[Final, Affects.NOTHING] = "mean_scores"
    """What scores the test set: all fold models, their averaged weights, the first one after it has `continued` on
    the rows that it left out, or one more trained on every row."""

    seed: Annotated[NonNegativeInt | None, Affects.NOTHING] = None
    """If not the recipe's."""

    @classmethod
    def defaults(cls, task: Task[Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that the task supplies, where the recipe has only those `given`."""
        return {key: text for key, text in task.wording.items() if key in cls.model_fields}

    def deepened(self, depth: int) -> Self:
        """These settings for a submission that lists `depth` items."""
        return self

    def mention_shortfall(self, name: str, depth: int) -> None:
        """Tell the user if the stage of this `name` keeps such a submission from being filled."""

    def listed(self, data: RankingSet) -> int | None:
        """How many candidates the stage ranks for a query of `data`; None for all."""
        return default_depth(data)

    def view(self, for_training: bool) -> Self:
        """These settings as they apply to final scores, or to the scores that later stages train on."""
        return self


class RecallConfig(StageConfig):
    train_depth: Annotated[PositiveInt | None, Affects.OUTPUT] = None
    """How many items to list for a query: 100 if not set, or all of an ordered pool."""
    depth: Annotated[PositiveInt | None, Affects.SCORING] = None
    """Replaces `train_depth` in final scores. Changing it retrains nothing."""

    def view(self, for_training: bool) -> Self:
        return self.model_copy(update={"depth": self.train_depth if for_training else self.depth or self.train_depth})

    def listed(self, data: RankingSet) -> int | None:
        return self.depth or default_depth(data)

    def deepened(self, depth: int) -> Self:
        is_too_shallow = not self.depth and depth > max(self.train_depth or 0, RECALL_DEPTH)
        return self.model_copy(update={"depth": depth}) if is_too_shallow else self

    def mention_shortfall(self, name: str, depth: int) -> None:
        if self.depth and depth > max(self.depth, RECALL_DEPTH):
            say(f"{name} lists only {self.depth} items. To fill task.depth, set stages.{name}.depth={depth}.")


class RerankConfig(StageConfig):
    train_depth: PositiveInt = 25
    """How many of the earlier stage's best items it rescores, and so what it and later stages train on."""
    train_gate: Annotated[Share, Affects.OUTPUT] = 1.0
    """Rescore a query only if the earlier stage's top probability is under this. 1 rescores all."""
    depth: Annotated[PositiveInt | None, Affects.SCORING] = None
    """Replaces `train_depth` in final scores. Changing it retrains nothing."""
    gate: Annotated[Share | None, Affects.SCORING] = None
    """Replaces `train_gate` in final scores. Changing it retrains nothing."""

    def view(self, for_training: bool) -> Self:
        depth = self.train_depth if for_training or self.depth is None else self.depth
        gate = self.train_gate if for_training or self.gate is None else self.gate
        return self.model_copy(update={"depth": depth, "gate": gate})

    def listed(self, data: RankingSet) -> int | None:
        return self.depth or self.train_depth


@dataclass(frozen=True)
class Job:
    """All that a stage needs to fit one model."""

    title: str
    shards: Callable[[], Iterator[Shard]]  # the training rows, with the scores of every stage that it reads
    size: int  # how many queries they hold
    trial_share: float  # of the groups, that `limit` has kept
    validation: Shard | None  # for logging only
    start: Path | None
    seed: int
    runtime: Runtime
    work: Path  # outlives a crash, for checkpoints
    probe: Callable[[float], None] | None = None  # if set: take a few steps only, and tell it what all would take
    # For a fusion, by fold: the other folds, scored by models that left this one out too, where that matters.
    shards_without: Mapping[int, Callable[[], Iterator[Shard]]] = field(default_factory=dict)
    new_queries: Array | None = None  # if set, the model at `start` has trained on all the rows but these

    def rows(self) -> Shard:
        return Shard.concat(list(self.shards()))

    def trains_on(self, data: RankingSet) -> Array:
        """A mask of the queries. A continued model takes the new ones, and as many others so as not to forget."""
        if self.new_queries is None:
            return np.ones(len(data.queries), bool)
        is_new = data.queries.index.isin(self.new_queries)
        return np.asarray(is_new | data.thinned(is_new.sum() / max((~is_new).sum(), 1)))


class Model(ABC):
    def prepare(self, data: RankingSet) -> None:  # noqa: B027 - optional
        """Do now what work on a shared catalogue its first call would, so that this isn't timed as scoring."""

    def survey(self, shards: Iterator[Shard]) -> None:  # noqa: B027 - optional
        """Look over a whole data set before its shards are scored."""

    @abstractmethod
    def __call__(self, shard: Shard) -> Output: ...

    def prompts(self, shard: Shard) -> list[Tokens]:
        """Inputs of its language model, for a quantiser to calibrate on."""
        return []

    def catalogue_work(self, data: RankingSet) -> object | None:
        """Its work on these items, which are a replica's share of a catalogue. None if it has none to do."""
        return None

    def add_catalogue_work(self, shares: Sequence[Any]) -> None:  # noqa: B027 - optional
        """Take what all replicas' `catalogue_work` gave."""

    def save_catalogue_work(self, data: RankingSet, folder: Path) -> None:  # noqa: B027 - optional
        """Add to its folder what it would otherwise compute again for every set that has this catalogue."""

    def close(self) -> None:  # noqa: B027 - optional
        """Free its memory for the next stage."""


def join_outputs(outputs: Sequence[Any]) -> Output:
    """One output from a model's outputs for different queries."""
    joined: Output = type(outputs[0]).concat(outputs)
    return joined


Fallback = Callable[[pd.Index, Callable[[], Scores]], Output]
"""From some queries, and a way to read the best ranking so far: a stage's output where it has had no time for them."""


class BaseStage[ConfigT: StageConfig](ABC):
    Config: ClassVar[type[StageConfig]]
    makes: ClassVar[str]
    """For messages."""
    version: ClassVar[object] = 1
    """Raise it when a change to the code changes results, so that cached ones aren't served."""
    learns_labels: ClassVar[bool] = True
    """Whether training on a row leaks its label, so that the row can no longer validate."""
    memorises_labels: ClassVar[bool] = False
    """Whether its model is a record of its training labels, each of which a later stage could read off its scores."""
    overfits: ClassVar[bool] = True
    """Whether it scores the rows that it trained on better than it does others."""

    def __init__(self, name: str, config: ConfigT, task: Task[Any], cache: Path) -> None:
        self.name, self.config, self.task, self.cache = name, config, task, cache
        self.backbone: BackboneConfig | None = getattr(config, "backbone", None)
        self.init_from: str | None = getattr(config, "init_from", None)
        train = getattr(config, "train", None)
        self.train_config = train if isinstance(train, TrainConfig) else None  # set if it takes the training loop

    @property
    def training_sets(self) -> list[str]:
        """What it trains on. None at all means that `fit` has nothing to learn."""
        return self.train_config.data if self.train_config else []

    @property
    def fit_inputs(self) -> list[str]:
        """The stages whose scores it reads while it trains."""
        return []

    @property
    def teacher(self) -> str | None:
        """The one among its fit inputs whose scores it imitates."""
        return None

    @property
    def distributes(self) -> bool:
        """Whether several processes can share its training."""
        return False

    @property
    def can_continue(self) -> bool:
        """Whether `fit` heeds `Job.new_queries`."""
        return False

    @property
    def watches_validation(self) -> bool:
        """Whether it logs the metric on validation rows while it trains."""
        return False

    def fit_templates(self) -> Templates:
        return []

    def trimmed(self, shard: Shard) -> Shard:
        """The shard without the scores that training won't read."""
        return shard

    def without_labels(self) -> ConfigT:
        """Its settings for data that has no labels. A stage that only calibrates itself on them can do without."""
        return self.config

    def check(self, data: RankingSet, folds: pd.Series) -> None:  # noqa: B027 - optional
        """Refuse training `data`, whose labelled queries have these `folds`, that the stage can't work on."""

    def check_environment(self) -> None:
        """Refuse a machine that lacks something that the stage needs."""
        if self.backbone:
            self.backbone.check_extras(trains=bool(self.training_sets))
            Tokenizer(Checkpoint(self.backbone))  # better to fail now than after the stages before it

    def fingerprint(self) -> object:
        """Names by content whatever the model depends on besides its settings and rows."""
        return self.backbone and self.backbone.fingerprint()

    def fit(self, job: Job, folder: Path) -> None:  # noqa: B027 - optional
        """Train on the `job`, and save the model in `folder`."""

    def checkpoint(self, folder: Path) -> Checkpoint | None:
        """The backbone of the model that it saved in `folder`."""
        return Checkpoint(self.backbone, folder) if self.backbone else None


class RowsStage[ConfigT: StageConfig](BaseStage[ConfigT]):
    """Its `fit` saves them as the table `ROWS`."""

    makes = "rows"


class BackboneStage[ConfigT: StageConfig](BaseStage[ConfigT]):
    """Later stages name it in `init_from`."""

    makes = "a backbone"


class AppliedStage[ConfigT: StageConfig](BaseStage[ConfigT]):
    output: ClassVar[type[Output]]

    @abstractmethod
    def load(self, folder: Path, runtime: Runtime) -> Model:
        """The model that `fit` saved in `folder`, ready to run under the `runtime`."""

    def view(self, for_training: bool) -> Self:
        return type(self)(self.name, self.config.view(for_training), self.task, self.cache)

    @property
    def inputs(self) -> list[str]:
        """The stages whose scores it reads. If it reranks, the first is the one whose ranking it changes."""
        return []

    @property
    def fit_inputs(self) -> list[str]:
        return self.inputs

    @property
    def weighs(self) -> list[str]:
        """The stages, perhaps with itself, whose scores make up its ranking, under weights learnt out of fold."""
        return []

    @property
    def fallback(self) -> Fallback | None:
        """None if later stages can't do without its work on any query."""
        return None

    def templates(self) -> Templates:
        return []

    def fit_templates(self) -> Templates:
        return self.templates()

    def check_offline(self) -> None:
        """Refuse to be exported, if scoring new queries takes more than its saved model."""
        if self.backbone and self.backbone.trust_remote_code and self.backbone.has_own_code:
            raise UserError(f"'{self.backbone.model}' needs code of its own, which a bundle never runs.")

    def check_online(self) -> None:
        """Refuse to rank queries as they come, if it needs a whole set at once."""

    def test_fingerprint(self) -> object:
        """As `fingerprint`, for what only its test scores depend on."""
        return None

    def average(self, folders: Sequence[Path], target: Path) -> None:
        """Save in `target` the mean of the fold models in `folders`."""
        raise NotImplementedError

    @property
    def can_average(self) -> bool:
        return type(self).average is not AppliedStage.average


class FieldStage[ConfigT: StageConfig](AppliedStage[ConfigT]):
    """Later templates read its text under the stage's name."""

    makes, output = "a field", Field

    @property
    @abstractmethod
    def side(self) -> Side: ...

    @property
    def fallback(self) -> Fallback | None:
        return None if self.side == "item" else lambda queries, _: Field("query", pd.Series("", queries, dtype=str))


class Stage[ConfigT: StageConfig](AppliedStage[ConfigT]):
    makes, output = "scores", Scores
    saves_vectors: ClassVar[bool] = False
    """Whether its model holds vectors of its inputs, which no other model's can be compared with."""

    @property
    def vector_inputs(self) -> list[str]:
        """Those of its inputs that have to keep their vectors."""
        return []

    @property
    def learns_from_scores(self) -> list[str]:
        """Those of its inputs whose scores of every training row are its features, and don't just pick candidates."""
        return []

    @property
    def keeps_vectors(self) -> bool:
        return bool(getattr(self.config, "keep_vectors", False))

    @property
    def is_replayable(self) -> bool:
        """Whether its final model is cheap, reads only scores, and gives out-of-fold ones for a training row."""
        return False

    @property
    def overrules_validation(self) -> bool:
        """Whether the user has told it something about the test set that validation can't confirm."""
        return False


class RerankStage[ConfigT: StageConfig](Stage[ConfigT]):
    @property
    def score_scope(self) -> ScoreScope:
        return "siblings"

    @property
    def fallback(self) -> Fallback:
        return lambda queries, best_so_far: best_so_far().select(queries).passed_on()

    def count_reranked(self, scores: Iterator[Scores], reached: int) -> int:
        """How many queries it changed, of the `reached` ones that it had time for."""
        return sum(each.pairs["query"][each.pairs["rescored"]].nunique() for each in scores)


class FusionStage[ConfigT: StageConfig](RerankStage[ConfigT]):
    """It cross-validates by itself."""

    def count_reranked(self, scores: Iterator[Scores], reached: int) -> int:
        return reached  # it may move a query's position, and rescore no item
