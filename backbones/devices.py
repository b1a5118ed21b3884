"""Moves host arrays to a GPU without waiting for it, so that Python can queue the next kernels meanwhile."""

import ctypes
import platform
from typing import Any

import torch

HOST = torch.device("cpu")


def is_gpu(device: torch.device) -> bool:
    return device != HOST


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would wait for all queued work, so it goes through pinned memory."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if is_gpu(device) else tensor


def trim_heap() -> None:
    """Give the heap's holes back to the system. With glibc, a few hundred passes on a CPU leave gigabytes of them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
