"""FSDP: each process holds a share of the backbone's layers. The embeddings and the head stay whole."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rankstack.core.errors import UserError
from rankstack.heads.base import BatchT, Loss, Process
from rankstack.trainers.team import Scale, Team


class Sharded(Team[BatchT]):
    """Every pass through a layer fetches its weights from all processes, so all must take the same passes."""

    def losses(self, batch: BatchT) -> list[Loss]:
        return super().losses(batch) or [_idle(self.model.losses(batch, Process())[0])]

    def backward(self, losses: list[Loss], scale: Scale) -> float:
        return super().backward(losses + [_idle(losses[-1])] * (self.most(len(losses)) - len(losses)), scale)

    def clip(self, weights: list[nn.Parameter], most: float) -> None:
        kinds = [[weight for weight in weights if _is_sharded(weight) == sharded] for sharded in (True, False)]
        gradients = [[weight.grad for weight in kind if weight.grad is not None] for kind in kinds]
        norm = torch.hypot(*(_whole(nn.utils.get_total_norm(each)).to(self.device) for each in gradients))
        for kind in kinds:
            nn.utils.clip_grads_with_norm_(kind, most, norm)

    def collected(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, tensor in tensors.items():  # one at a time, since a card can't hold them all
            found |= super().collected({name: _whole(tensor.detach())})
        return found

    def disband(self) -> None:
        for module, name, original in self._originals:
            original.data = self.collected({name: getattr(module, name)}).get(name, original.data)
            setattr(module, name, original)
        for module, kind in self._classes.items():
            module.__class__ = kind
        self.model.cpu()

    def _distribute(self) -> None:
        # Not through accelerate's FSDP plugin, which shards the head too and refuses a CPU, where this is tested.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        backbones = self.model.transformers()
        if any(each.checkpoint.quantization or each.runtime.dtype == torch.float16 for each in backbones):
            raise UserError("runtime.fsdp needs weights that aren't quantised, and bf16 or fp32.")
        mesh = init_device_mesh(self.device.type, (self.process.total,))
        layers = [layer for backbone in backbones for layer in _layers(backbone.model)]
        self._classes = {module: type(module) for module in (self.model, *layers)}
        self._originals: list[tuple[nn.Module, str, nn.Parameter]] = []
        for layer in layers:
            own = [(module, *each) for module in layer.modules() for each in module.named_parameters(recurse=False)]
            fully_shard(layer, mesh=mesh)
            for _, _, weight in own:  # it was moved to the card whole
                weight.data = weight.data.new_empty(0, device="cpu")
            self._originals += own
        self._whole = [weight for weight in self.model.parameters() if not _is_sharded(weight)]
        for tensor in (*self._whole, *self.model.buffers()):
            tensor.data = tensor.data.to(self.device)
        fully_shard(self.model, mesh=mesh, ignored_params=set(self._whole))
        for backbone in backbones:
            backbone.most_of_all = self.most

    def _average_gradients(self) -> None:
        for weight in self._whole:
            if weight.requires_grad:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = self.accelerator.reduce(gradient, "mean")


def laid_out_like(weight: Any, tensor: Tensor) -> Tensor:
    """A whole tensor of optimiser state, on the weight's device and cut as the weight is."""
    if not (_is_sharded(weight) and tensor.ndim):
        return tensor.to(weight.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)


def _layers(model: Any) -> list[nn.Module]:
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))


def _idle(loss: Loss) -> Loss:
    return lambda: 0 * loss()


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def _whole(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if _is_sharded(tensor) else tensor
    return whole
