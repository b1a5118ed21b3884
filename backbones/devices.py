"""Moves host arrays to a GPU without waiting for it, so that Python can queue the next kernels meanwhile."""

import ctypes
import platform
from functools import cache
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


def cpu_capabilities() -> dict[str, Any]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())  # torch 2.10 lacks it


@cache
def cpu_gains_from_bf16() -> bool:
    """Intel's processors do only with AMX. Their AVX-512 takes twice as long over bf16 as over float32."""
    if "Intel" in cpu_capabilities().get("cpu_name", ""):
        return bool(cpu_capabilities().get("amx_bf16"))
    return torch.cpu._is_avx512_bf16_supported()
