"""Writes a text field for each query or item. Later templates read it under the stage's name."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import model_validator

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.generator import Generator, GeneratorConfig
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError
from rankstack.core.fields import Field
from rankstack.core.files import digest, read_json, write_json
from rankstack.core.shard import Shard
from rankstack.core.templates import Draft, Template
from rankstack.heads.language_modeling import Reasoner, Texts
from rankstack.stages.base import (
    TRAIN,
    FieldStage,
    Job,
    Model,
    StageConfig,
    Templates,
)
from rankstack.stages.common.training import train_and_save
from rankstack.trainers.config import TextTrainConfig, TrainConfig
from rankstack.trainers.loop import TrainingPlan

CATALOGUE, TUNED = "catalogue.json", "tuned"


class ReasonConfig(GeneratorConfig, StageConfig):
    drops_refused = False

    side: Side = "query"
    prompt: str
    """A template. It can read only its own side's fields, so it never sees a label."""
    target: str | None = None
    """With `train`, the text to imitate, such as a larger model's field."""
    train: TextTrainConfig | None = None

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        if (self.train is None) != (self.target is None) or (self.train and self.api):
            raise ValueError("train and target go together, and need a backbone.")
        return self


class Reason(FieldStage[ReasonConfig]):
    Config = ReasonConfig
    learns_labels = False

    @property
    def training_sets(self) -> list[str]:
        if self.config.train:
            return self.config.train.data
        return [TRAIN] if self.config.side == "item" else []

    def templates(self) -> Templates:
        return [(Template(self.config.prompt, self.config.side), (self.config.side,))]

    def fit_templates(self) -> Templates:
        side = self.config.side
        return [(Template(text, side), (side,)) for text in (self.config.prompt, self.config.target) if text]

    def check_environment(self) -> None:
        super().check_environment()
        self.config.check_environment()

    @property
    def side(self) -> Side:
        return self.config.side

    def fingerprint(self) -> object:
        return self.config.author()

    def checkpoint(self, folder: Path) -> Checkpoint | None:
        return super().checkpoint(folder / TUNED)

    def check_offline(self) -> None:
        super().check_offline()
        if self.config.api and self.config.side == "query":
            raise UserError("it calls a server for each query. Tune a local model on its text, with target and train.")

    def fit(self, job: Job, folder: Path) -> None:
        if self.config.train:
            self._tune(job, self.config.train, folder / TUNED)
        # A catalogue's texts are saved with the model, so that predicting needn't write them again.
        if self.config.side == "item" and (data := next(job.shards()).data).shared:
            with closing(ReasonModel(self, folder, job.runtime)) as reasoning:
                reasoning(Shard(data))
            write_json(folder / CATALOGUE, reasoning.known)

    def load(self, folder: Path, runtime: Runtime) -> Model:
        return ReasonModel(self, folder, runtime)

    def drafts(self, template: str, data: RankingSet, keys: Array) -> list[Draft]:
        return Template(template, self.config.side).own_drafts(data, keys)

    def _tune(self, job: Job, train: TrainConfig, folder: Path) -> None:
        config, data = self.config, job.rows().data
        assert config.backbone
        keys = data.table(config.side).index.to_numpy()

        def batch(rows: Array, rng: np.random.Generator) -> Texts:
            return Texts(
                self.drafts(config.prompt, data, keys[rows]), rng, self.drafts(config.target or "", data, keys[rows])
            )

        folder.mkdir(exist_ok=True)
        plan = TrainingPlan(job.title, train.steps(keys, np.ones(len(keys)), job.seed), batch, job.seed)
        build = partial(Reasoner, Checkpoint(config.backbone), config.max_new_tokens, job.runtime)
        train_and_save(build, lambda _: plan, train, job, folder)


class ReasonModel(Model):
    def __init__(self, stage: Reason, folder: Path, runtime: Runtime) -> None:
        self.stage = stage
        self.generator = Generator(
            stage.config, runtime, stage.cache, folder / TUNED if (folder / TUNED).is_dir() else None
        )
        self.known: dict[str, str] = read_json(folder / CATALOGUE) if (folder / CATALOGUE).is_file() else {}

    def close(self) -> None:
        self.generator.close()

    def prompts(self, shard: Shard) -> list[Tokens]:
        config, data = self.stage.config, shard.data
        assert config.backbone
        keys = data.table(config.side).index.to_numpy()[: len(data.queries)]
        return Tokenizer(Checkpoint(config.backbone)).chat(self.stage.drafts(config.prompt, data, keys))

    def __call__(self, shard: Shard) -> Field:
        config = self.stage.config
        keys = shard.data.table(config.side).index
        prompts = self.stage.drafts(config.prompt, shard.data, keys.to_numpy())
        names = list(map(digest, prompts))
        if new := {name: prompt for name, prompt in zip(names, prompts, strict=True) if name not in self.known}:
            replies = self.generator.generate(list(new.values()), self.stage.name)
            self.known |= {name: reply.text for name, reply in zip(new, replies, strict=True)}
        return Field(config.side, pd.Series([self.known[name] for name in names], keys, dtype=str))
