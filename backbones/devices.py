"""Moves host arrays to a GPU without waiting for it, so that Python can queue the next kernels meanwhile."""

from typing import Any

import torch

HOST = torch.device("cpu")


def is_gpu(device: torch.device) -> bool:
    return device != HOST


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would wait for all queued work, so it goes through pinned memory."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if is_gpu(device) else tensor
