"""Where and in what precision models run. A profile is a set of these settings."""

import gc
import os
from contextlib import AbstractContextManager
from typing import Annotated, Literal

import torch
from pydantic import PositiveInt

from rankstack.core.errors import UserError
from rankstack.core.settings import Affects, Settings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Runtime(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"
    """Of the backbone's matrix products; scores and losses are always float32. `auto` is bf16 where the
    hardware has it, else fp16 on a GPU and fp32 on a CPU."""
    batch_tokens: Annotated[PositiveInt, Affects.NOTHING] = 4096
    """The most tokens, padding included, in one forward pass. It trades speed for memory, not results."""
    processes: Annotated[PositiveInt, Affects.NOTHING] = 1
    """Train each model on this many of the machine's GPUs, or CPU processes. The gradient stays the same."""
    checkpoint_seconds: Annotated[float, Affects.NOTHING] = 300
    """How much training a crash can cost."""

    @property
    def device_type(self) -> str:
        if self.device == "auto":
            return "cuda" if torch.cuda.is_available() else "cpu"
        return self.device

    @property
    def dtype(self) -> torch.dtype:
        if self.precision != "auto":
            return DTYPES[self.precision]
        if self.device_type == "cuda":
            # is_bf16_supported() also says yes on a T4, which only emulates it.
            native = not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] >= 8
            return torch.bfloat16 if native else torch.float16
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32

    def torch_device(self) -> torch.device:
        if self.device_type == "cpu":
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise UserError("this profile needs a CUDA GPU, and torch finds none. Use profile=cpu to go without.")
        if self.processes > torch.cuda.device_count():
            raise UserError(f"runtime.processes is {self.processes}, but there are {torch.cuda.device_count()} GPUs.")
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))

    def free_memory(self) -> None:
        """Give a GPU's memory back once a model has been dropped, so that the next one fits."""
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def autocast(self) -> AbstractContextManager[None]:
        dtype = self.dtype
        context: AbstractContextManager[None] = torch.autocast(self.device_type, dtype, dtype != torch.float32)
        return context
