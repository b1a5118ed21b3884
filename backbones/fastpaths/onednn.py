"""Float32 linear layers through oneDNN. Torch gives them to MKL, which leaves an AMD processor's AVX-512 unused."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from rankstack.backbones.devices import cpu_capabilities


@cache
def is_faster() -> bool:
    described = cpu_capabilities()
    return bool(described.get("avx512_f") and "AMD" in described["cpu_name"] and torch.backends.mkldnn.is_available())


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What `torch.nn.functional.linear` gives, with no gradient."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return result


def use_in(model: nn.Module) -> Callable[[], None]:
    """Returns a function that undoes it."""
    layers = [module for module in model.modules() if type(module) is nn.Linear]

    def become(kind: type[nn.Linear]) -> None:
        for layer in layers:
            layer.__class__ = kind

    become(Linear)
    return lambda: become(nn.Linear)


class Linear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        if rows.ndim < 2 or not rows.numel():
            return super().forward(rows)
        result: Tensor = _Product.apply(rows, self.weight, self.bias)
        return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (of_rows, of_weight, of_bias) = context.saved_tensors, context.needs_input_grad
        flat = gradient.flatten(0, -2)
        return (
            product(gradient, weight.T) if of_rows else None,
            _summed_outer_products(flat, rows.flatten(0, -2)) if of_weight else None,
            flat.sum(0) if of_bias else None,
        )


def _summed_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """oneDNN copies a transposed first operand, so that should be the narrower one."""
    return product(left.T, right.T) if left.shape[1] <= right.shape[1] else product(right.T, left.T).T
