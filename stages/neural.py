"""The stages that train a head: one for retrievers, one for rerankers."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import SerializeAsAny, create_model, model_validator

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.runtime import Runtime
from rankstack.core.errors import UserError
from rankstack.core.metrics import pooled
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.heads.base import Head, HeadConfig, Reranker, Retriever, Setup
from rankstack.heads.losses import RankingLoss, Softmax
from rankstack.stages.base import (
    Job,
    Model,
    RecallConfig,
    RerankConfig,
    RerankStage,
    Stage,
    StageConfig,
    Templates,
)
from rankstack.stages.common.head_models import Recall, Rerank
from rankstack.stages.common.training import train_and_save
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.folds import first_groups
from rankstack.trainers.loop import TrainingPlan
from rankstack.trainers.negatives import Negatives, Sampler, Teacher

MINED_NEGATIVES = 3  # a retriever's default, where it has a stage to mine


class RankerTrainConfig(TrainConfig):
    negatives: Negatives = Negatives()
    teacher: Teacher | None = None
    """Distil an earlier stage's probabilities."""


class NeuralConfig(HeadConfig, StageConfig):
    init_from: Annotated[str | None, Affects.NOTHING] = None
    """Start from an earlier stage's model, or from a folder with your own checkpoint or adapter."""
    train: RankerTrainConfig | None = RankerTrainConfig()
    """`null` uses the model as it is."""
    loss: SerializeAsAny[RankingLoss] = Softmax()
    """A [loss's](stages.md#losses) name, or its `kind` and its settings."""

    @property
    def ranking_loss(self) -> RankingLoss:
        """A plugin's head may have a `loss` setting of its own."""
        return self.loss if isinstance(self.loss, RankingLoss) else Softmax()

    @model_validator(mode="after")
    def _loss_suits_the_teacher(self) -> Self:
        loss = self.ranking_loss
        if self.train and loss.teacher == ("unused" if self.train.teacher else "required"):
            raise ValueError(f"the loss {loss.kind} {'takes no' if self.train.teacher else 'needs a'} train.teacher.")
        return self


class RetrieverConfig(NeuralConfig, RecallConfig):
    keep_vectors: Annotated[bool, Affects.OUTPUT] = False
    """Store the vectors with the scores, for a `grid` or a `blend` of vectors."""


class RerankerConfig(NeuralConfig, RerankConfig):
    input: str
    """The stage whose ranking it changes."""
    combine: Annotated[bool, Affects.OUTPUT] = True
    """Add its scores to its input's, with [weights learnt out of fold](stages.md#combining-with-the-input). If false,
    they replace them."""


NeuralT = TypeVar("NeuralT", bound=NeuralConfig)


class NeuralStage(Stage[NeuralT]):
    head: ClassVar[type[Head[Any]]]

    @property
    def fit_inputs(self) -> list[str]:
        train = self.config.train
        names = [*self.inputs, train.negatives.stage, self.teacher] if train else []
        return [name for name in dict.fromkeys(names) if name]

    @property
    def teacher(self) -> str | None:
        train = self.config.train
        return train.teacher.stage if train and train.teacher else None

    @property
    def distributes(self) -> bool:
        return self.config.train is not None

    @property
    def vector_inputs(self) -> list[str]:
        return self.config.vectors_read()

    @property
    def watches_validation(self) -> bool:
        train = self.config.train
        return bool(train and train.evals and not train.patience)

    def templates(self) -> Templates:
        return self.config.templates()

    def check_environment(self) -> None:
        super().check_environment()
        if self.backbone:
            start = Path(self.init_from) if self.init_from else None
            is_folder = start is not None and any(start.glob("*config.json"))
            checkpoint = Checkpoint(self.backbone, start if is_folder else None)
            starts_from_a_stage = start is not None and not is_folder
            self.config.check_checkpoint(checkpoint, trained=self.config.train is not None or starts_from_a_stage)

    def fingerprint(self) -> object:
        stops_on_metric = self.config.train and self.config.train.patience
        loss = self.config.ranking_loss
        metric = stops_on_metric and self.task.config.model_dump()
        return super().fingerprint(), metric, type(loss).__name__, loss.version

    def fit(self, job: Job, folder: Path) -> None:
        train = self.config.train
        if train is None:
            if job.start:
                shutil.copytree(job.start, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
            return
        rows, watched = self._split(job, train)
        queries = rows.data.queries

        def evaluate(head: Head[Any], watched: Shard) -> float:
            scores = self.view(for_training=True).model(head)(watched.without_labels())
            return pooled(self.task.measure(watched.data, scores))

        def plan_for(head: Head[Any]) -> TrainingPlan[Any]:
            units = queries["siblings"] if head.wants_siblings(rows.data) else queries.index
            steps = train.steps(units.to_numpy(), queries["weight"].to_numpy(), job.seed)
            sampler, metric = self._sampler(head, rows, train), partial(evaluate, head, watched) if watched else None
            return TrainingPlan(job.title, steps, sampler.batch, job.seed, self.task.metric, metric)

        build = partial(self.head, self.config, Setup(job.runtime, job.start, rows))
        train_and_save(build, plan_for, train, job, folder)

    def load(self, folder: Path, runtime: Runtime) -> Model:
        return self.model(self.head(self.config, Setup(runtime, folder)).eval(), folder)

    def average(self, folders: Sequence[Path], target: Path) -> None:
        self.head.average(folders, target)

    def model(self, head: Any, folder: Path | None = None) -> Recall | Rerank:
        raise NotImplementedError

    def _sampler(self, head: Head[Any], rows: Shard, train: RankerTrainConfig) -> Sampler:
        raise NotImplementedError

    def _trimmed(self, shard: Shard) -> Shard:
        """The shard without the scores that training won't read, since all shards are held at once."""
        return shard

    def _split(self, job: Job, train: RankerTrainConfig) -> tuple[Shard, Shard | None]:
        """The rows to train on, and those to watch. A metric that decides anything never sees validation."""
        rows = Shard.concat(list(map(self._trimmed, job.shards())))
        if train.patience:
            groups = rows.data.queries["group"]
            inner = first_groups(groups, math.ceil(train.inner_share * groups.nunique()))
            if inner.all() or not inner.any():
                raise UserError("train.inner_share leaves one side of the inner split empty.")
            rows, watched = rows.select(~inner), rows.select(inner)
            return rows, watched.select(watched.data.sample(train.eval_queries))
        validation = job.validation
        return rows, validation and validation.select(validation.data.sample(train.eval_queries))


class RetrieverStage(NeuralStage[RetrieverConfig]):
    def model(self, head: Retriever[Any], folder: Path | None = None) -> Recall:
        return Recall(head, self.config, self.config.keep_vectors, folder)

    def _sampler(self, head: Head[Any], rows: Shard, train: RankerTrainConfig) -> Sampler:
        loss, negatives = self.config.ranking_loss, train.negatives
        if loss.teacher == "required" and not negatives.stage:  # it can learn only from items that the teacher scored
            negatives = negatives.model_copy(update={"stage": self.teacher})
        default = MINED_NEGATIVES if negatives.stage else head.default_negatives(rows.data)
        count = default if negatives.count is None else negatives.count
        return Sampler(rows, negatives, count, train.teacher, loss=loss)


class RerankerStage(NeuralStage[RerankerConfig], RerankStage[RerankerConfig]):
    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys([self.config.input, *self.config.stages_read(), *self.vector_inputs]))

    @property
    def weighs(self) -> list[str]:
        is_the_heads_own = "combine" in self.head.Config.model_fields  # a plugin may mean something else by it
        return [self.config.input, self.name] if self.config.combine and not is_the_heads_own else []

    @property
    def learns_from_scores(self) -> list[str]:
        return [*([self.config.input] if self.config.reads_prior else []), *self.config.stages_read()]

    def model(self, head: Reranker[Any], folder: Path | None = None) -> Rerank:
        return Rerank(head, self.config, self.config.input)

    def _trimmed(self, shard: Shard) -> Shard:
        train, name = self.config.train, self.config.input
        if not (train and self.head.needs_answer) or name == self.teacher:
            return shard
        depth = max(train.negatives.depth or 0, self.config.train_depth)
        return replace(shard, inputs={**shard.inputs, name: shard.inputs[name].top(depth)})

    def _sampler(self, head: Head[Any], rows: Shard, train: RankerTrainConfig) -> Sampler:
        given = train.negatives
        window = {"stage": given.stage or self.config.input, "depth": given.depth or self.config.train_depth}
        count = head.default_negatives(rows.data) if given.count is None else given.count
        negatives = given.model_copy(update=window)
        return Sampler(rows, negatives, count, train.teacher, head.needs_answer, self.config.ranking_loss)


@cache
def stage_for(head: type[Head[Any]]) -> type[Stage[Any]]:
    """The stage that trains and applies this head. Its settings are the head's and the stage's together."""
    base: Any = RetrieverStage if issubclass(head, Retriever) else RerankerStage
    settings: Any = (head.Config, RetrieverConfig if base is RetrieverStage else RerankerConfig)
    config = create_model(f"{head.__name__}StageConfig", __base__=settings)
    return type(f"{head.__name__}Stage", (base,), {"head": head, "Config": config, "version": head.version})
