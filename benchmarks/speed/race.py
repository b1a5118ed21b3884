"""Times two ways to do the same work, turn and turn about, and counts the tokens that each computes."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import TrainerCallback

from rankstack.backbones.adapters import projections
from rankstack.backbones.runtime import Runtime
from rankstack.trainers.loop import Course, Trainer
from rankstack.trainers.schedule import Schedule

CPU = Runtime(device="cpu")
STANDSTILL = 1e-12  # a rate at which each step does all its work, and both sides keep the same weights
# Passes over the weights that a token takes: forward; back to the inputs as well; and to the weights too.
SCORING, LORA, FULL = 1, 2, 3


@dataclass
class Side:
    model: torch.nn.Module  # of transformers
    work: Callable  # from a sample, its seconds and its output


def timed(work):
    def run(*arguments):
        started = time.perf_counter()
        output = work(*arguments)
        return time.perf_counter() - started, output

    return run


def fastest(choices, work):
    """The choice, such as a batch size, under which the work takes least."""
    work(choices[0])
    return min(choices, key=lambda choice: timed(work)(choice)[0])


def race(peer, ours, theirs, samples, passes, tolerance):
    """The first sample warms up. With a `tolerance`, the two sides' outputs have to agree."""
    seconds, tokens = np.zeros((2, len(samples))), np.zeros((2, len(samples)))
    for number, sample in enumerate(samples):
        outputs = []
        for row, side in enumerate((ours, theirs)):

            def count(_, inputs, place=(row, number)):
                tokens[place] += inputs[0].shape[:-1].numel()

            with _first_projection(side.model).register_forward_pre_hook(count):
                seconds[row, number], output = side.work(sample)
            outputs.append(output)
        if tolerance:
            np.testing.assert_allclose(*outputs, atol=tolerance)
    (own_seconds, peer_seconds), (own_tokens, peer_tokens) = seconds[:, 1:].sum(1), tokens[:, 1:].sum(1)
    weights = sum(
        ours.model.get_submodule(name).weight.numel() for name in projections(ours.model) if "lora_" not in name
    )
    return {
        "peer": peer,
        "ratio": peer_seconds / own_seconds,
        "token_ratio": peer_tokens / own_tokens,
        "seconds": own_seconds,
        "peer_seconds": peer_seconds,
        "gflops": 2 * passes * weights * own_tokens / own_seconds / 1e9,
    }


def our_training(head, make_batch, rate=STANDSTILL):
    """Work that takes a sample's steps in rankstack's own loop, and gives their mean loss."""

    def work(steps):
        with tempfile.TemporaryDirectory() as folder:
            course = Course("rankstack", list(steps), make_batch, 0)
            seconds, history = timed(
                Trainer(head, course, Schedule(rate=rate, head_rate=rate), CPU, Path(folder)).train
            )()
        return seconds, np.mean([row["loss"] for row in history])

    return work


class Stopwatch(TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_epoch_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.started


def their_training(trainer_class, arguments_class, batch_size, dataset, settings=(), **parts):
    """The seconds of an epoch of a trainer built on transformers', without its setting up, and the mean loss."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {
            "report_to": [],
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        common = {"num_train_epochs": 1, "per_device_train_batch_size": batch_size, "learning_rate": STANDSTILL}
        arguments, watch = arguments_class(folder, **quiet | common | dict(settings)), Stopwatch()
        loss = trainer_class(args=arguments, train_dataset=dataset, callbacks=[watch], **parts).train().training_loss
    return watch.seconds, loss


def processor_limit():
    """In GFLOP/s: the best of some large float32 matrix products."""
    left, right = torch.randn(4096, 1536), torch.randn(1536, 1536)
    return 2 * 4096 * 1536**2 / min(timed(torch.nn.functional.linear)(left, right)[0] for _ in range(12)) / 1e9


def _first_projection(model):
    return model.get_submodule(projections(model)[0])
