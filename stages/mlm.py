"""Continued masked-language training on the task's text, for later stages to start from."""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.core.arrays import Array
from rankstack.core.data import Side
from rankstack.core.templates import Template
from rankstack.heads.base import TextHeadConfig
from rankstack.heads.language import MaskedLanguageModel, Texts
from rankstack.stages.base import Job, Stage, StageConfig
from rankstack.stages.neural import train_and_save
from rankstack.trainers.loop import Course
from rankstack.trainers.schedule import Schedule, TextSchedule


class MlmConfig(TextHeadConfig, StageConfig):
    mask_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    train: TextSchedule = Schedule()
    """Its batch size counts texts."""


class Mlm(Stage[MlmConfig]):
    """It reads no labels and no order, so one model serves every fold."""

    Config = MlmConfig
    makes = "a backbone"
    learns_labels = False

    @property
    def training_sets(self) -> list[str]:
        return self.config.train.data

    @property
    def distributes(self) -> bool:
        return True

    def templates(self) -> list[tuple[Template, tuple[Side, ...]]]:
        return self.config.templates()

    def fit(self, job: Job, folder: Path) -> None:
        data, config = job.rows().data, self.config
        (query, _), (item, _) = self.templates()
        queries, items = data.queries.index.to_numpy(), data.items.index.to_numpy()

        def batch(rows: Array, rng: np.random.Generator) -> Texts:
            drafts = query.drafts(data, queries[rows[rows < len(queries)]])
            return Texts(drafts + item.drafts(data, items=items[rows[rows >= len(queries)] - len(queries)]), rng)

        texts = np.arange(len(queries) + len(items))
        torch.manual_seed(job.seed)
        model = MaskedLanguageModel(Checkpoint(config.backbone), config.mask_share, job.runtime)
        steps = config.train.steps(texts, np.ones(len(texts)), job.seed)
        train_and_save(model, Course(job.title, steps, batch, job.seed), config.train, job, folder)
