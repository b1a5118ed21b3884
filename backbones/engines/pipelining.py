"""Keeps every GPU of a model that is split by layers busy, each on another micro-batch.

A micro-batch runs on a thread of its own, and holds one GPU at a time: it takes the next before it gives up the last.
So they stay in order, and no GPU holds the activations of two. torch.distributed.pipelining would need fixed shapes.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Self

import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn


class Partition(NamedTuple):
    device: torch.device
    layers: list[nn.Module]


def partitions(model: Any) -> list[Partition]:
    """The model's layers by the device that they are on, in order."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [each for each in model.get_decoder().modules() if isinstance(each, GradientCheckpointingLayer)]
    by_device = groupby(layers, lambda layer: next(layer.parameters()).device)
    return [Partition(device, list(group)) for device, group in by_device]


class Pipeline:
    """A context in which forward passes overlap. They compute no gradients."""

    def __init__(self, parts: Sequence[Partition]) -> None:
        self._parts, self._locks = parts, [threading.Lock() for _ in parts]
        self._pass = threading.local()  # the partition that this thread holds, and the tensors that it has moved there
        self._error: BaseException | None = None
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        for number, part in enumerate(self._parts):
            for layer in part.layers:
                hook = layer.register_forward_pre_hook(partial(self._before_layer, number), with_kwargs=True)
                self._exit.enter_context(hook)
        self._threads = self._exit.enter_context(ThreadPoolExecutor(len(self._parts) + 1))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def submit(self, forward: Callable[..., Tensor], *arguments: object) -> Future[Tensor]:
        """Start a forward pass, once the first GPU is free. If an earlier one has failed, raise its error instead."""
        self._locks[0].acquire()
        if self._error:
            self._locks[0].release()
            raise self._error
        return self._threads.submit(self._run, forward, *arguments)

    @torch.no_grad()
    def _run(self, forward: Callable[..., Tensor], *arguments: object) -> Tensor:
        self._pass.part, self._pass.moved = 0, {}
        try:
            return forward(*arguments)
        except BaseException as error:
            self._error = error
            raise
        finally:
            self._pass.moved = {}
            self._locks[self._pass.part].release()

    def _before_layer(self, part: int, _: nn.Module, args: Any, kwargs: Any) -> Any:
        held = self._pass.part
        if part != held:
            self._locks[part].acquire()
            self._pass.part, self._pass.moved = part, {}
        try:
            return recursively_apply(partial(self._moved, self._parts[part].device), (args, kwargs))
        finally:
            if part != held:
                self._locks[held].release()

    def _moved(self, device: torch.device, tensor: Tensor) -> Tensor:
        """accelerate would copy the mask and the positions for every layer, and each copy makes both GPUs wait."""
        if tensor.device == device:
            return tensor
        moved: dict[Tensor, Tensor] = self._pass.moved  # tensors hash by identity
        if tensor not in moved:
            moved[tensor] = tensor.to(device)
        return moved[tensor]
