"""Where and in what precision models run. A profile is a set of these settings."""

import gc
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rankstack.backbones.devices import cpu_gains_from_bf16, trim_heap
from rankstack.core.errors import UserError, require_extra
from rankstack.core.settings import Settings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
GIB = 2**30
RENTED_GPU_GIB = 79  # what `plan` assumes on a machine that has no GPU

Address = Annotated[str, Field(pattern=r"^[\w.-]+:\d{1,5}$")]


class Runtime(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"
    """Of the backbone's matrix products; scores and losses are always float32. `auto` is bf16 where the
    hardware is faster in it, else fp16 on a GPU and fp32 on a CPU."""
    batch_tokens: PositiveInt = 4096
    """The most tokens, padding included, in one forward pass. It trades speed for memory, not results, and is
    halved whenever a GPU runs out."""
    processes: PositiveInt | None = None
    """How many of a machine's GPUs, or CPU processes, share the training and scoring. If not set, every GPU, or
    one CPU process."""
    machines: PositiveInt = 1
    """How many machines train and score. All but the first run `rankstack join`."""
    coordinator: Address | None = None
    """With several machines, the first one's `HOST:PORT`. The next port is used too."""
    fsdp: bool = False
    """Spread each backbone's layers, with their gradients and optimiser state, over the training processes."""
    gpu_memory: PositiveFloat | None = None
    """The GiB of a GPU to plan for, if not the GPU's own."""
    tflops: PositiveFloat | None = None
    """The TFLOP/s that one device sustains in matrix products. `plan` estimates hours if it is set."""
    bandwidth: PositiveFloat | None = None
    """The GB/s that one device's memory sustains, for the same estimate."""
    quantize_to_fit: bool = False
    """Score in 4 bits with a model that all the GPUs together can't hold otherwise."""
    fast_paths: bool = True
    """`false` runs every model as plain transformers does: no packing, unpadding, oneDNN or partial output layer.
    Each of those is checked against the plain path whenever a model loads, and left out if they differ."""
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Where to log each step's loss, rate and metric."""
    log_dir: Path = Path("runs/logs")
    """The trackers' folder."""
    checkpoint_seconds: float = 300
    """How much training a crash can cost."""

    @model_validator(mode="after")
    def _can_meet(self) -> Self:
        if self.machines > 1 and not self.coordinator:
            raise ValueError("several machines need a coordinator, the first one's HOST:PORT.")
        return self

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
            return torch.float16 if self.is_before_ampere else torch.bfloat16
        return torch.bfloat16 if cpu_gains_from_bf16() else torch.float32

    @property
    def is_before_ampere(self) -> bool:
        """Such a GPU, as a T4 is, lacks bf16 and FlashAttention, though is_bf16_supported() says otherwise."""
        return self.device_type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 8

    @property
    def process_count(self) -> int:
        """On this machine."""
        return self.processes or (max(torch.cuda.device_count(), 1) if self.device_type == "cuda" else 1)

    @property
    def trainer_count(self) -> int:
        return self.process_count * self.machines

    @property
    def shards_weights(self) -> bool:
        """Whether this very process is one of several that train under FSDP."""
        return self.fsdp and int(os.environ.get("WORLD_SIZE", 1)) > 1

    @property
    def gpu_bytes(self) -> float:
        if self.gpu_memory or not torch.cuda.is_available():
            return (self.gpu_memory or RENTED_GPU_GIB) * GIB
        return float(torch.cuda.get_device_properties(0).total_memory)

    def torch_device(self) -> torch.device:
        if self.device_type == "cpu":
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise UserError("this profile needs a CUDA GPU, and torch finds none. Use profile=cpu to go without.")
        if self.process_count > torch.cuda.device_count():
            raise UserError(f"runtime.processes is {self.processes}, but there are {torch.cuda.device_count()} GPUs.")
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))

    def check_machine(self) -> None:
        self.torch_device()
        for tracker in self.trackers:
            require_extra(tracker, tracker, "runtime.trackers")

    def free_memory(self) -> None:
        """Give memory back once a model has been dropped, so that the next one fits."""
        trim_heap()
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def autocast(self) -> AbstractContextManager[None]:
        # Its cache would hold a copy of every weight, and a pass uses each only once.
        dtype = self.dtype
        context: AbstractContextManager[None] = torch.autocast(
            self.device_type, dtype, enabled=dtype != torch.float32, cache_enabled=False
        )
        return context
