"""A training's state as whole tensors on the first process, however they are sharded. All processes have to ask."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankstack.core.files import replacing


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    state: Any = get_model_state_dict(model, options=_options(cpu_offload=True, ignore_frozen_params=True))
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: tensor.clone() for name, tensor in state.items() if name in trained}


def optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    return get_optimizer_state_dict(model, optimizer, options=_options(cpu_offload=True))


def restore_optimizer(model: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> None:
    from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

    # torch makes the state to be filled only while no weight has a gradient.
    gradients = {weight: weight.grad for weight in model.parameters()}
    optimizer.zero_grad(set_to_none=True)
    # Not strict, since a weight that has had no gradient has no state.
    set_optimizer_state_dict(model, optimizer, state, options=_options(strict=False))
    for weight, gradient in gradients.items():
        weight.grad = gradient


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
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


def _options(**options: Any) -> Any:
    from torch.distributed.checkpoint.state_dict import StateDictOptions

    return StateDictOptions(full_state_dict=True, **options)
