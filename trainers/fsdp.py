"""FSDP: each process holds a share of the backbone's layers. The embeddings and the head stay whole."""

from typing import Any

import torch
from torch import Tensor, nn

from rankstack.backbones.families import layers_of
from rankstack.core.errors import UserError
from rankstack.heads.base import Loss, Process
from rankstack.trainers.ddp import DataParallel, Scale


class FullySharded[BatchT](DataParallel[BatchT]):
    """Every pass through a layer fetches its weights from all processes, so all must take the same passes."""

    def losses(self, batch: BatchT) -> list[Loss]:
        return super().losses(batch) or [_dummy_pass(self.model.losses(batch, Process())[0])]

    def backward(self, losses: list[Loss], scale: Scale) -> float:
        lacking = self.all_reduce_max(len(losses)) - len(losses)
        return super().backward(losses + [_dummy_pass(losses[-1])] * lacking, scale)

    def clip(self, weights: list[nn.Parameter], max_norm: float) -> None:
        """torch can't take the norm of sharded and whole gradients together."""
        kinds = [[weight for weight in weights if _is_sharded(weight) == sharded] for sharded in (True, False)]
        norms: list[Any] = [nn.utils.get_total_norm([w.grad for w in kind if w.grad is not None]) for kind in kinds]
        norm = torch.hypot(*((each.full_tensor() if _is_sharded(each) else each).to(self.device) for each in norms))
        for kind in kinds:
            nn.utils.clip_grads_with_norm_(kind, max_norm, norm)

    def _distribute(self) -> None:
        # Not through accelerate's FSDP plugin, which shards the head too and refuses a CPU, where this is tested.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        backbones = self.model.transformers()
        if any(each.checkpoint.quantization or each.runtime.dtype == torch.float16 for each in backbones):
            raise UserError("runtime.fsdp needs weights that aren't quantised, and bf16 or fp32.")
        mesh = init_device_mesh(self.device.type, (self.process.total,))
        for backbone in backbones:
            backbone.all_reduce_max = self.all_reduce_max
            for layer in layers_of(backbone.model):
                fully_shard(layer, mesh=mesh)
        self._whole = [weight for weight in self.model.parameters() if not _is_sharded(weight)]
        for tensor in (*self._whole, *self.model.buffers()):
            tensor.data = tensor.data.to(self.device)
        fully_shard(self.model, mesh=mesh, ignored_params=set(self._whole))

    def _average_gradients(self) -> None:
        for weight in self._whole:
            if weight.requires_grad:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = self.accelerator.reduce(gradient, "mean")


def _dummy_pass(loss: Loss) -> Loss:
    return lambda: 0 * loss()


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")
