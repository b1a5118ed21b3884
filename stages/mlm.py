"""Continued masked-language training on the task's text, for later stages to start from."""

from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.core.arrays import Array
from rankstack.heads.base import TextHeadConfig
from rankstack.heads.language_modeling import MaskedLanguageModel, Texts
from rankstack.stages.base import (
    BackboneStage,
    Job,
    StageConfig,
    Templates,
)
from rankstack.stages.common.training import train_and_save
from rankstack.trainers.config import TextTrainConfig, TrainConfig
from rankstack.trainers.loop import TrainingPlan


class MlmConfig(TextHeadConfig, StageConfig):
    mask_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    train: TextTrainConfig = TrainConfig()
    """Its batch size counts texts."""


class Mlm(BackboneStage[MlmConfig]):
    """It reads no labels and no order, so one model serves every fold."""

    Config = MlmConfig
    learns_labels = False

    @property
    def distributes(self) -> bool:
        return True

    def fit_templates(self) -> Templates:
        return self.config.templates()

    def fit(self, job: Job, folder: Path) -> None:
        data, config = job.rows().data, self.config
        (query, _), (item, _) = self.fit_templates()
        queries, items = data.queries.index.to_numpy(), data.items.index.to_numpy()

        def batch(rows: Array, rng: np.random.Generator) -> Texts:
            drafts = query.drafts(data, queries[rows[rows < len(queries)]])
            return Texts(drafts + item.drafts(data, items=items[rows[rows >= len(queries)] - len(queries)]), rng)

        texts = np.arange(len(queries) + len(items))
        plan = TrainingPlan(job.title, config.train.steps(texts, np.ones(len(texts)), job.seed), batch, job.seed)
        build = partial(MaskedLanguageModel, Checkpoint(config.backbone), config.mask_share, job.runtime)
        train_and_save(build, lambda _: plan, config.train, job, folder)
