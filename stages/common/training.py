"""Takes a model through the training loop for a stage, and saves it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rankstack.core.files import write_json
from rankstack.heads.base import Trainable
from rankstack.stages.base import Job
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.loop import Trainer, TrainingPlan

PROBED_STEPS = 4
HISTORY = "history.json"


def train_and_save[ModelT: Trainable[Any]](
    build: Callable[[], ModelT],
    plan_for: Callable[[ModelT], TrainingPlan[Any]],
    config: TrainConfig,
    job: Job,
    folder: Path,
) -> bool:
    """`build` makes the untrained model, and `plan_for` says what that model is to learn from.

    Returns whether this process is the one that saved it.
    """
    torch.manual_seed(job.seed)
    model = build()
    plan = plan_for(model)
    probed = replace(plan, steps=(plan.steps * PROBED_STEPS)[:PROBED_STEPS], evaluate=None)
    trainer = Trainer(model, probed if job.probe else plan, config, job.runtime, job.work)
    history = trainer.train()
    if job.probe:  # the first step warms up
        seconds_a_row = sum(trainer.seconds[1:]) / sum(map(len, probed.steps[1:]))
        job.probe(seconds_a_row * sum(map(len, plan.steps)))
    if (final := trainer.final_model(build)) is not None:
        final.save(folder)
        write_json(folder / HISTORY, history)
        final.close()
    return final is not None
