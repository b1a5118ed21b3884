"""Times several ways to do the same work, turn and turn about, and counts the tokens that each computes."""

import tempfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from transformers import PrinterCallback, TrainerCallback

from benchmarks.speed.rig import RIG
from rankstack.backbones.adapters import projections
from rankstack.backbones.fastpaths import onednn
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.loop import Trainer, TrainingPlan

STANDSTILL = 1e-12  # a rate at which each step does all its work, and both sides keep the same weights
# Passes over the weights that a token takes: forward; back to the inputs as well; and to the weights too.
SCORING, LORA, FULL = 1, 2, 3


@dataclass
class Side:
    model: torch.nn.Module | None  # of transformers, where its tokens can be counted
    work: Callable  # from a sample, its seconds and its output


def timed(work):
    def run(*arguments):
        started = RIG.now()
        output = work(*arguments)
        return RIG.now() - started, output

    return run


def at_best_batch(name, model, work, sample, sizes):
    """A peer, named and at the batch size under which its work on this sample takes least."""
    work(sample, sizes[0])
    best = min(sizes, key=lambda size: timed(work)(sample, size)[0])
    return {f"{name}, batch {best}": Side(model, timed(partial(work, size=best)))}


def race(ours, peers, samples, passes, tolerance):
    """`ours` against the fastest of the named `peers`. The first sample warms up.

    With a `tolerance`, all sides' outputs have to agree.
    """
    sides = [ours, *peers.values()]
    seconds, tokens = np.zeros((2, len(sides), len(samples)))
    for number, sample in enumerate(samples):
        outputs = []
        for row, side in enumerate(sides):
            with _counting_tokens(side.model) as counts:
                seconds[row, number], output = side.work(sample)
            tokens[row, number] = sum(counts)
            outputs.append(output)
            if tolerance:
                np.testing.assert_allclose(output, outputs[0], atol=tolerance)
    seconds, tokens = seconds[:, 1:].sum(1), tokens[:, 1:].sum(1)
    ratios = dict(zip(peers, seconds[1:] / seconds[0], strict=True))
    fastest = 1 + np.argmin(seconds[1:])
    gflops = 2 * passes * _weights_used(ours.model) * tokens[0] / seconds[0] / 1e9 if tokens[0] else 0
    return {
        "peer": list(peers)[fastest - 1],
        "ratio": seconds[fastest] / seconds[0],
        "token_ratio": tokens[fastest] / tokens[0] if tokens[fastest] else None,
        "seconds": seconds[0],
        "peer_seconds": seconds[fastest],
        "gflops": gflops,
        "share_of_limit": gflops / processor_limit(RIG.dtype) or None,
        "ratios": ratios,
        "precision": str(RIG.dtype).removeprefix("torch."),
    }


@contextmanager
def _counting_tokens(model):
    counts = []
    if model is None:
        yield counts
        return
    first_projection = model.get_submodule(projections(model)[0])
    with first_projection.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:-1].numel())):
        yield counts


def _weights_used(model):
    """By each token. In the last layer of a classifier, all but the first need only a key and a value."""
    names = [name for name in projections(model) if "lora_" not in name and "pooler" not in name]
    if hasattr(model, "classifier"):
        names = names[:-6] + names[-5:-3]
    return sum(model.get_submodule(name).weight.numel() for name in names)


def our_scoring(data, head):
    @torch.no_grad()
    def score(rows):
        return head.eval().rescore(data.eedi, [data.slates[row] for row in rows]).pairs["score"].to_numpy()

    return Side(getattr(head.backbone, "model", None), timed(score))


def our_training(head, make_batch, rate=STANDSTILL):
    """Work that takes a sample's steps in rankstack's own loop, and gives their mean loss."""

    def work(steps):
        with tempfile.TemporaryDirectory() as folder:
            course = TrainingPlan("rankstack", list(steps), make_batch, 0)
            seconds, history = timed(
                Trainer(head, course, TrainConfig(rate=rate, head_rate=rate), RIG.runtime, Path(folder)).train
            )()
        return seconds, np.mean([row["loss"] for row in history])

    return work


class Stopwatch(TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        self.started = RIG.now()

    def on_epoch_end(self, *_, **__):
        self.seconds = RIG.now() - self.started


def their_training(trainer_class, arguments_class, batch_size, dataset, settings=(), **parts):
    """The seconds of an epoch of a trainer built on transformers', without its setting up, and the mean loss."""
    with tempfile.TemporaryDirectory() as folder:
        common = {
            "report_to": [],
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": not RIG.on_gpu,
            "bf16": RIG.dtype == torch.bfloat16,
            "fp16": RIG.dtype == torch.float16,
            "num_train_epochs": 1,
            "per_device_train_batch_size": batch_size,
            "learning_rate": STANDSTILL,
        }
        arguments, watch = arguments_class(folder, **common | dict(settings)), Stopwatch()
        trainer = trainer_class(args=arguments, train_dataset=dataset, callbacks=[watch], **parts)
        trainer.remove_callback(PrinterCallback)
        loss = trainer.train().training_loss
    return watch.seconds, loss


def in_passes(queries, most):
    """The settings under which a peer takes a step of so many queries, holding at most `most` at once."""
    size = min(queries, most)
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": queries // size}


@cache
def processor_limit(dtype):
    """In GFLOP/s: the best of some large matrix products, by any of torch's libraries."""
    rows, width = RIG.sized((4096, 1536), (16384, 8192))
    left, right = (torch.randn(count, width, dtype=dtype, device=RIG.device) for count in (rows, width))
    has_onednn = onednn.is_faster() and dtype == torch.float32 and not RIG.on_gpu
    products = [torch.nn.functional.linear, *([onednn.product] if has_onednn else [])]
    return 2 * rows * width**2 / min(timed(product)(left, right)[0] for product in products * 12) / 1e9
