"""Times several ways to do the same work, turn and turn about, and counts the tokens that each computes."""

import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import PrinterCallback, TrainerCallback

from rankstack.backbones import onednn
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
    model: torch.nn.Module | None  # of transformers, where its tokens can be counted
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
    fastest_peer = 1 + np.argmin(seconds[1:])
    return {
        "peer": min(ratios, key=ratios.get),
        "ratio": min(ratios.values()),
        "token_ratio": tokens[fastest_peer] / tokens[0] if tokens[fastest_peer] else None,
        "seconds": seconds[0],
        "peer_seconds": seconds[fastest_peer],
        "gflops": 2 * passes * _weights_used(ours.model) * tokens[0] / seconds[0] / 1e9 if tokens[0] else 0,
        "ratios": ratios,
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
        trainer = trainer_class(args=arguments, train_dataset=dataset, callbacks=[watch], **parts)
        trainer.remove_callback(PrinterCallback)
        loss = trainer.train().training_loss
    return watch.seconds, loss


def processor_limit():
    """In GFLOP/s: the best of some large float32 matrix products, by either of torch's libraries."""
    left, right = torch.randn(4096, 1536), torch.randn(1536, 1536)
    products = [torch.nn.functional.linear, *([onednn.product] if onednn.is_faster() else [])]
    return 2 * 4096 * 1536**2 / min(timed(product)(left, right)[0] for product in products * 12) / 1e9
