"""The stages that train a head: one for retrievers, one for rerankers."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import SerializeAsAny, create_model, model_validator

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.runtime import Runtime
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.files import write_json
from rankstack.core.metrics import pooled
from rankstack.core.progress import say
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.core.spreadsheets import write_csv
from rankstack.heads.base import Head, HeadConfig, Reranker, Retriever, ScoreScope, Setup, TextHeadConfig
from rankstack.heads.losses import RankingLoss, Softmax
from rankstack.heads.passages import PassagesConfig
from rankstack.stages.base import (
    REPORT,
    Job,
    Model,
    RecallConfig,
    RerankConfig,
    RerankStage,
    Stage,
    StageConfig,
    Templates,
)
from rankstack.stages.common.cut_texts import mention_cut_texts
from rankstack.stages.common.head_models import PassOn, Recall, Rerank
from rankstack.stages.common.training import train_and_save
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.folds import first_groups
from rankstack.trainers.loop import TrainingPlan
from rankstack.trainers.negatives import Negatives, Positives, Sampler, Teacher
from rankstack.trainers.vetoes import suspected_labels

MINED_NEGATIVES = 3  # a retriever's default, where it has a stage to mine
SUSPECTED_LABELS = "suspected_labels.csv"


class RankerTrainConfig(TrainConfig):
    positives: Positives = "all"
    """An epoch trains on `all` of a query's positives, or on `one`, drawn in proportion to its grade."""
    negatives: Negatives = Negatives()
    teacher: Teacher | None = None
    """Distil an earlier stage's probabilities."""

    @property
    def vetoes(self) -> bool:
        return self.negatives.margin is not None or bool(self.teacher and self.teacher.veto_margin is not None)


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
        loss, teacher = self.ranking_loss, self.train and self.train.teacher
        distils = teacher and not teacher.only_vetoes
        if self.train and loss.teacher == ("unused" if distils else "required"):
            raise ValueError(f"the loss {loss.kind} {'takes no' if distils else 'needs a'} train.teacher.")
        return self


class RetrieverConfig(NeuralConfig, RecallConfig):
    keep_vectors: Annotated[bool, Affects.OUTPUT] = False
    """Store the vectors with the scores, for a `grid` or a `blend` of vectors."""

    @model_validator(mode="after")
    def _suits_a_retriever(self) -> Self:
        if self.keep_vectors and isinstance(self, PassagesConfig) and self.passages > 1:
            raise ValueError("keep_vectors keeps one vector an item, so it can't go with passages.")
        negatives = self.train.negatives if self.train else Negatives()
        if negatives.margin is not None and not (negatives.stage or self.ranking_loss.teacher == "required"):
            raise ValueError("train.negatives.margin goes by the mined stage's scores. Set train.negatives.stage.")
        return self


class RerankerConfig(NeuralConfig, RerankConfig):
    input: str
    """The stage whose ranking it changes."""
    combine: Annotated[bool, Affects.OUTPUT] = True
    """Add its scores to its input's, with [weights learnt out of fold](stages.md#combining-with-the-input). If false,
    they replace them."""


class NeuralStage[NeuralT: NeuralConfig](Stage[NeuralT]):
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

    @property
    def can_continue(self) -> bool:
        return self.config.train is not None

    def templates(self) -> Templates:
        return self.config.templates()

    def check(self, data: RankingSet, folds: pd.Series) -> None:
        config: object = self.config
        if self.config.train and self.config.train.vetoes and not self.head.needs_answer:
            raise UserError("it trains on its input's top items as they stand, so it takes no veto.")
        is_at_hand = self.backbone and self.backbone.is_pinned  # else `check_environment` says what is wrong
        if isinstance(config, TextHeadConfig) and is_at_hand and (checkpoint := self._first_checkpoint()):
            mention_cut_texts(self.name, data, config, checkpoint)

    def check_environment(self) -> None:
        super().check_environment()
        if checkpoint := self._first_checkpoint():
            starts_from_a_stage = bool(self.init_from) and not checkpoint.folder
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
                left_out = shutil.ignore_patterns(".*", REPORT, SUSPECTED_LABELS)
                shutil.copytree(job.start, folder, ignore=left_out, dirs_exist_ok=True)
            return
        if job.new_queries is not None:
            train = train.continued()
        rows, watched = self._split(job, train)
        samplers: list[Sampler] = []

        def evaluate(head: Head[Any], watched: Shard) -> float:
            scores = self.view(for_training=True).model(head)(watched.without_labels())
            return pooled(self.task.measure(watched.data, scores))

        def plan_for(head: Head[Any]) -> TrainingPlan[Any]:
            samplers.append(sampler := self._sampler(head, rows, train))
            weights = rows.data.queries["weight"].to_numpy()[sampler.rows]
            units = sampler.units(head.wants_siblings(rows.data))
            used = np.flatnonzero(job.trains_on(rows.data)[sampler.rows])
            steps = [used[step] for step in train.steps(units[used], weights[used], job.seed)]
            metric = partial(evaluate, head, watched) if watched else None
            return TrainingPlan(job.title, steps, sampler.batch, job.seed, self.task.metric, metric)

        build = partial(self.head, self.config, Setup(job.runtime, job.start, rows))
        if train_and_save(build, plan_for, train, job, folder) and train.vetoes:
            _save_vetoes(job.title, rows.data, samplers[0].vetoed, folder)

    def load(self, folder: Path, runtime: Runtime) -> Model:
        return self.model(self.head(self.config, Setup(runtime, folder)).eval(), folder)

    def average(self, folders: Sequence[Path], target: Path) -> None:
        self.head.average(folders, target)

    def model(self, head: Any, folder: Path | None = None) -> Recall | Rerank:
        raise NotImplementedError

    def _first_checkpoint(self) -> Checkpoint | None:
        """What it starts from, as far as that is known before any stage has trained."""
        start = Path(self.init_from) if self.init_from else None
        is_folder = start is not None and any(start.glob("*config.json"))
        return Checkpoint(self.backbone, start if is_folder else None) if self.backbone else None

    def _sampler(self, head: Head[Any], rows: Shard, train: RankerTrainConfig) -> Sampler:
        raise NotImplementedError

    def _split(self, job: Job, train: RankerTrainConfig) -> tuple[Shard, Shard | None]:
        """The rows to train on, and those to watch. A metric that decides anything never sees validation."""
        rows = job.rows()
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
        return Sampler(rows, negatives, count, train.teacher, loss=loss, positives=train.positives)


class RerankerStage(NeuralStage[RerankerConfig], RerankStage[RerankerConfig]):
    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys([self.config.input, *self.config.stages_read(), *self.vector_inputs]))

    @property
    def weighs(self) -> list[str]:
        is_the_heads_own = "combine" in self.head.Config.model_fields  # a plugin may mean something else by it
        return [self.config.input, self.name] if self.config.combine and not is_the_heads_own else []

    def without_labels(self) -> RerankerConfig:
        return self.config.model_copy(update={"combine": False}) if self.weighs else self.config

    @property
    def learns_from_scores(self) -> list[str]:
        return [*([self.config.input] if self.config.reads_prior else []), *self.config.stages_read()]

    @property
    def score_scope(self) -> ScoreScope:
        scope: ScoreScope = getattr(self.head, "score_scope", "siblings")
        return scope

    def load(self, folder: Path, runtime: Runtime) -> Model:
        return PassOn(self.config.input) if self.config.gate == 0 else super().load(folder, runtime)

    def model(self, head: Reranker[Any], folder: Path | None = None) -> Rerank:
        return Rerank(head, self.config, self.config.input)

    def trimmed(self, shard: Shard) -> Shard:
        train, name = self.config.train, self.config.input
        if not (train and self.head.needs_answer) or name == self.teacher:
            return shard
        depth = max(train.negatives.depth or 0, self.config.train_depth)
        return replace(shard, inputs={**shard.inputs, name: shard.inputs[name].top(depth)})

    def _sampler(self, head: Head[Any], rows: Shard, train: RankerTrainConfig) -> Sampler:
        given = train.negatives
        window = {"stage": given.stage or self.config.input, "depth": given.depth or self.config.train_depth}
        count = head.default_negatives(rows.data) if given.count is None else given.count
        negatives, loss = given.model_copy(update=window), self.config.ranking_loss
        return Sampler(rows, negatives, count, train.teacher, head.needs_answer, loss, train.positives)


def _save_vetoes(title: str, data: RankingSet, vetoed: pd.DataFrame, folder: Path) -> None:
    pairs, queries = len(vetoed.drop_duplicates(["query", "item"])), vetoed["query"].nunique()
    write_csv(suspected_labels(data, vetoed), folder / SUSPECTED_LABELS)
    write_json(folder / REPORT, {"vetoed_pairs": pairs, "vetoed_queries": queries})
    say(f"{title}: vetoed {pairs:,} negatives of {queries:,} queries, which may be missing labels")


@cache
def stage_for(head: type[Head[Any]]) -> type[Stage[Any]]:
    """The stage that trains and applies this head. Its settings are the head's and the stage's together."""
    base: Any = RetrieverStage if issubclass(head, Retriever) else RerankerStage
    settings: Any = (head.Config, RetrieverConfig if base is RetrieverStage else RerankerConfig)
    config = create_model(f"{head.__name__}StageConfig", __base__=settings)
    return type(f"{head.__name__}Stage", (base,), {"head": head, "Config": config, "version": head.version})
