"""Takes one step's gradient for each head, alone or under a launcher, and saves it."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from rankstack.backbones.engines.transformers import within_memory
from rankstack.distributed.worker import leave
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.loop import Trainer, TrainingPlan
from tests.support.building import CPU, disturb, limit_memory, make_batch, make_head, shard_of


def _step(trainer, shard, size):
    return trainer.accumulate(0, trainer.strategy.losses(make_batch(trainer.model, shard, rows=np.arange(size))))


def one_step(data, heads, folder, most_tokens=None):
    shard, found = shard_of("eedi", Path(data)), {}
    for kind, settings in heads.items():
        for size in (9, 1):  # neither splits evenly, and the second leaves a process with nothing to do
            head = disturb(make_head(kind, "eedi", shard, **settings))
            trainer = Trainer(head, TrainingPlan("test", [], None, 0), TrainConfig(), CPU, Path(folder))
            with pytest.MonkeyPatch.context() as patch:
                if most_tokens:
                    limit_memory(patch.setattr, most_tokens)
                loss = within_memory(head.transformers(), partial(_step, trainer, shard, size))
            weights = trainer.weights.items()
            found[f"{kind} {size}"] = (
                loss,
                {name: each.grad for name, each in weights if each.grad is not None and each.grad.any()},
            )
    return trainer.strategy.process, found


if __name__ == "__main__":
    most_tokens = 70 if os.environ["RANK"] == "1" else None  # and the other has to start again with it
    process, found = one_step(*json.loads(sys.argv[1]), most_tokens)
    torch.save(found, f"{process.rank} of {process.total}.pt")
    leave()
