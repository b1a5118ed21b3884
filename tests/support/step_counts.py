"""Counts the kernels and the host syncs of one training step of each head, on the simulated GPU."""

from pathlib import Path

import numpy as np

from rankstack.backbones.runtime import Runtime
from rankstack.core.shard import Shard
from rankstack.testing import random_scores
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.loop import Trainer, TrainingPlan
from tests.support.building import make_batch, make_head
from tests.support.simulated_gpu import simulated_gpu

# By title: the kind of head, and the architecture of its backbone.
HEADS = {
    "two_tower on BERT": ("two_tower", "bert"),
    "two_tower on MPNet": ("two_tower", "mpnet"),
    "two_tower on Qwen2": ("two_tower", "qwen2"),
    "late_interaction on BERT": ("late_interaction", "bert"),
    "pairwise on BERT": ("pairwise", "bert"),
    "pairwise on DeBERTa": ("pairwise", "deberta-v2"),
    "pairwise on Qwen2": ("pairwise", "qwen2"),
    "listwise on Qwen2": ("listwise", "qwen2"),
    "context on BERT": ("context", "bert"),
    "context on DeBERTa": ("context", "deberta-v2"),
    "context on ModernBERT": ("context", "modernbert"),
    "grid": ("grid", None),
    "joint on BERT": ("joint", "bert"),
    "joint on MPNet": ("joint", "mpnet"),
}


def settings_of(title, tiny):
    kind, architecture = HEADS[title]
    if not architecture:
        return kind, {}
    return kind, {"backbone": {"model": tiny[architecture], "lora": {} if architecture == "qwen2" else None}}


def count_step(kind, settings, notebooks, batch_tokens):
    """Of a whole step over these notebooks, with the optimiser's work. An earlier step has made its state."""
    shard = Shard(notebooks, {"earlier": random_scores(notebooks)})
    runtime = Runtime(device="cpu", precision="bf16", batch_tokens=batch_tokens)
    with simulated_gpu() as counts:
        head = make_head(kind, "ai4code", shard, runtime=runtime, **settings)
        rows, before = np.arange(len(notebooks.queries)), []

        def batch(rows, _):
            return make_batch(head, shard, rows=rows)

        trainer = Trainer(head, TrainingPlan("step", [rows[:1], rows], batch, 0), TrainConfig(), runtime, Path())
        trainer.optimizer.register_step_post_hook(lambda *_: before.append(counts.copy()))
        trainer.train()
        return counts - before[0]
