"""The data-parallel strategy, through accelerate: each process holds the whole model, and gradients are averaged."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rankstack.backbones.devices import is_gpu, to_device
from rankstack.backbones.runtime import Runtime
from rankstack.heads.base import AllOutOfMemoryError, Loss, Process, Trainable

Scale = Callable[[Tensor], Tensor]


class DataParallel[BatchT]:
    def __init__(self, model: Trainable[BatchT], runtime: Runtime) -> None:
        from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

        self.model, self.runtime, self.device = model, runtime, runtime.torch_device()
        handlers = [DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)]
        if runtime.device_type == "cuda":  # the others wait while the first writes a large checkpoint
            handlers.append(InitProcessGroupKwargs(timeout=timedelta(hours=2)))
        # Backbones autocast by themselves: accelerate would do it around the similarities and losses too.
        self.accelerator = Accelerator(
            cpu=runtime.device_type == "cpu" and (runtime.trainer_count > 1 or not torch.cuda.is_available()),
            mixed_precision="no",
            device_placement=False,
            log_with=runtime.trackers or None,
            project_dir=runtime.log_dir,
            kwargs_handlers=handlers,
        )
        self.process = Process(self.accelerator.process_index, self.accelerator.num_processes)
        self.is_first = self.process.rank == 0
        self._distribute()

    def losses(self, batch: BatchT) -> list[Loss]:
        return self.model.losses(batch, self.process)

    def backward(self, losses: list[Loss], scale: Scale) -> float:
        """Add the gradient of the whole batch to the weights', and return its loss."""
        total, failed = torch.zeros((), device=self.device), False
        try:
            for loss in losses:
                value = self.call(loss)
                scale(value).backward()
                total += value.detach()
        except AllOutOfMemoryError:
            raise
        except torch.OutOfMemoryError:
            if self.runtime.shards_weights:  # the others are waiting inside a layer
                raise
            failed = True
        self.process.sync_out_of_memory(self.device, failed)
        if self.process.total > 1:
            self._average_gradients()
        return float(self.accelerator.reduce(total, "mean"))

    def call[T](self, work: Callable[[], T]) -> T:
        result: T = self.model(work)
        return result

    def clip(self, weights: list[nn.Parameter], max_norm: float) -> None:
        nn.utils.clip_grad_norm_(weights, max_norm, foreach=True)

    def all_reduce_mean(self, value: float) -> float:
        return float(self.accelerator.reduce(to_device(np.float64(value), self.device), "mean"))

    def all_reduce_max(self, value: int) -> int:
        if self.process.total == 1:  # reading it back would wait for the GPU
            return int(value)
        return int(self.accelerator.gather(to_device([int(value)], self.device)).max())

    @contextmanager
    def tracking(self, title: str, settings: dict[str, Any]) -> Iterator[Callable[[dict[str, float], int], None]]:
        name = re.sub(r"\W+", "-", title)
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
        self.accelerator.project_configuration.logging_dir = self.runtime.log_dir / name
        self.accelerator.init_trackers("rankstack", plain, {"wandb": {"name": name, "dir": self.runtime.log_dir}})
        try:
            yield self.accelerator.log
        finally:
            for tracker in self.accelerator.trackers:
                tracker.finish()

    def _distribute(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers`")  # older torch lacks its successor
            self._parallel = self.accelerator.prepare_model(self.model)
        # DDP would expect the gradient to stay sparse, and a GPU would be waited for to find the rows.
        if self.process.total == 1 and not is_gpu(self.device):
            for backbone in self.model.transformers():
                _accumulate_sparsely(backbone.model.get_input_embeddings())

    def _average_gradients(self) -> None:
        """DDP sees only this pass, which adds nothing. So a process may take more passes than another, or none,
        and may start again after it ran out of memory."""
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._parallel(lambda: 0 * torch.stack([weight.sum() for weight in weights]).sum()).backward()


def _accumulate_sparsely(embedding: nn.Embedding) -> None:
    """Add the rows that a pass used to a standing gradient, in place of making a vocabulary-sized one each pass."""
    if embedding.weight.requires_grad:
        embedding.sparse, embedding.weight.grad = True, torch.zeros_like(embedding.weight)
