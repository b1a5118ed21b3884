"""A training's state as whole tensors on the first process, however they are sharded. All processes have to ask."""

import signal
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankstack.core.files import replacing


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    weights: dict[str, Any] = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if _is_sharded(model):
        options = _options(cpu_offload=True, ignore_frozen_params=True)
        whole = _distributed().get_model_state_dict(model, options=options)
        weights = {name: tensor for name, tensor in whole.items() if name in weights}
    return {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}


def optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """By the weight's name, so that another number of processes can resume from it."""
    if _is_sharded(model):
        whole = _distributed().get_optimizer_state_dict(model, optimizer, options=_options(cpu_offload=True))
        return dict(whole.get("state", {}))
    return {name: optimizer.state[weight] for name, weight in model.named_parameters() if weight in optimizer.state}


def restore_optimizer(model: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
    names = {weight: name for name, weight in model.named_parameters()}
    groups = [group | {"params": [names[weight] for weight in group["params"]]} for group in optimizer.param_groups]
    if not _is_sharded(model):
        optimizer.load_state_dict({"state": state, "param_groups": groups})
        return
    # torch makes the state to be filled only while no weight has a gradient.
    gradients = {weight: weight.grad for weight in names}
    optimizer.zero_grad(set_to_none=True)
    # Not strict, since a weight that has had no gradient has no state.
    saved = {"state": state, "param_groups": groups}
    _distributed().set_optimizer_state_dict(model, optimizer, saved, options=_options(strict=False))
    for weight, gradient in gradients.items():
        weight.grad = gradient


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    with _uninterrupted(), replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(state, file)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged. torch writes a CRC for each tensor, but checks none as it loads."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return {}
    except (zipfile.BadZipFile, OSError, ValueError, EOFError, RuntimeError):
        return {}
    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))  # every process reads it


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C. If it lands inside `torch.save`, the writer outlives its file and aborts the process."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def _is_sharded(model: nn.Module) -> bool:
    return any(hasattr(weight, "full_tensor") for weight in model.parameters())


def _distributed() -> Any:
    """It is slow to import, and only sharded weights need it."""
    from torch.distributed.checkpoint import state_dict

    return state_dict


def _options(**options: Any) -> Any:
    return _distributed().StateDictOptions(full_state_dict=True, **options)
