"""A simulated GPU, for a machine that has none. It raises where CUDA would, and counts kernels and host syncs.

Values stay in host memory. A tensor is on the GPU if its storage is marked so, and its device then reads `cpu:1`.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch
import torch.utils._device
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from rankstack.backbones.runtime import Runtime

aten, Plain = torch.ops.aten, torch._C.TensorBase

GPU = torch.device("cpu", 1)
# Where a storage is. What C++ code creates could be on either side, since the device's index doesn't reach it.
HOST, PINNED, DEVICE, UNKNOWN = "host", "pinned", "device", "unknown"

FACTORIES = ("arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm", "zeros")
LIKE_FACTORIES = ("empty_like", "full_like", "ones_like", "zeros_like")
MAY_MIX = {aten.copy_, aten._to_copy, aten.set_, aten._has_compatible_shallow_copy_type, aten._pack_padded_sequence}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READ_BACK = {aten._local_scalar_dense, aten.equal, aten.masked_select, aten.nonzero, aten._unique2, aten.is_nonzero}
NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}


@contextmanager
def simulated_gpu():
    """Every runtime gets this device. Yields the running counts of `kernels` and `syncs`."""
    gpu = _Gpu()
    torch.utils._device._device_constructors()  # cached before the patches, for `with torch.device("meta")`
    with pytest.MonkeyPatch.context() as patch, gpu:
        methods = {
            "device": property(lambda tensor: GPU if _place(tensor) == DEVICE else Plain.device.__get__(tensor)),
            "to": lambda *args, **kwargs: gpu.to(*args, **kwargs),
            "cpu": lambda tensor: gpu.to(tensor, "cpu"),
            "tolist": lambda tensor: _numpy(gpu.to(tensor.detach(), "cpu")).tolist(),
            "pin_memory": _pin,
            "numpy": _numpy,
        }
        for name, method in methods.items():
            patch.setattr(torch.Tensor, name, method, raising=False)
        for name in (*FACTORIES, *LIKE_FACTORIES, "tensor", "as_tensor"):
            patch.setattr(torch, name, gpu.factory(name))
        patch.setattr(varlen, "varlen_attn", gpu.varlen_attention)
        patch.setattr(Runtime, "torch_device", lambda _: GPU)
        yield gpu.counts


class _Gpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter(kernels=0, syncs=0)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kind, operands = operator.overloadpacket, _tensors((args, kwargs))
        if kind in MAY_MIX:
            operands = operands[:1]
        elif kind in INDEXING:
            indices = _tensors(args[1])
            on_host = [each for each in indices if _place(each) == HOST]  # allowed, at the price of a copy
            operands = [each for each in operands if all(each is not index for index in on_host)]
            has_mask = any(each.dtype == torch.bool for each in indices)
            self.counts["syncs"] += _place(args[0]) == DEVICE and bool(on_host or has_mask)
        place = _common_place(operator, operands)

        result = operator(*args, **kwargs or {})
        if place in (DEVICE, UNKNOWN) and kind in READ_BACK:
            self.counts["syncs"] += 1
        elif place in (DEVICE, UNKNOWN) and not (operator.is_view or kind in NO_KERNEL):
            self.counts["kernels"] += 1
        for tensor in () if operator.is_view else _tensors(result):
            if not operator._schema.is_mutable or _place(tensor) == UNKNOWN:
                _mark(tensor, place)
        if kind is aten._pack_padded_sequence:
            _mark(result[1], HOST)
        return result

    def to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if tensor.is_meta or (device is not None and device.type != "cpu"):
            return Plain.to(tensor, *args, copy=copy, **kwargs)
        source, dtype = _place(tensor), dtype or tensor.dtype
        if device is None or (device == GPU) == (source == DEVICE):
            return Plain.to(tensor, dtype, copy=copy)
        self.counts["syncs"] += source != UNKNOWN and not (source == PINNED and non_blocking)
        moved = _mark(Plain.to(tensor, dtype, copy=True), _place_of(device))
        if moved.grad_fn:  # its gradient goes back the same way
            moved.grad_fn.register_hook(lambda grads, _: tuple(_mark(each.clone(), source) for each in grads))
        return moved

    def factory(self, name):
        real = getattr(torch, name)

        def make(*args, **kwargs):
            device = kwargs.get("device")
            if device is not None and torch.device(device).type != "cpu":
                return real(*args, **kwargs)
            result = real(*args, **kwargs | ({} if device is None else {"device": "cpu"}))
            if name.endswith("tensor") and args and isinstance(args[0], torch.Tensor):
                return result if device is None else self.to(result, device)
            if name in LIKE_FACTORIES and device is None:
                return result
            self.counts["syncs"] += name.endswith("tensor") and _place_of(device) == DEVICE
            return _mark(result, _place_of(device))

        return make

    def varlen_attention(
        self, query, key, value, query_bounds, key_bounds, longest_query, longest_key, window_size=None
    ):
        """What FlashAttention's kernel asks of its arguments, and what it computes."""
        assert {query.dtype, key.dtype, value.dtype} in ({torch.bfloat16}, {torch.float16})
        assert query_bounds.dtype == key_bounds.dtype == torch.int32
        assert {_place(each) for each in (query, key, value, query_bounds, key_bounds)} == {DEVICE}
        before = self.counts.copy()
        rows, columns = ([slice(*each) for each in pairwise(bounds.tolist())] for bounds in (query_bounds, key_bounds))
        visible = torch.zeros(len(query), len(key), dtype=torch.bool, device=GPU)
        for own_rows, own_columns in zip(rows, columns, strict=True):
            assert own_rows.stop - own_rows.start <= longest_query
            assert own_columns.stop - own_columns.start <= longest_key
            visible[own_rows, own_columns].fill_(True)
        if window_size:
            visible = visible.triu(-window_size[0]).tril(window_size[1])
        by_head = (each.transpose(0, 1)[None] for each in (query, key, value))
        self.counts.subtract(self.counts - before)
        return torch.nn.functional.scaled_dot_product_attention(*by_head, visible)[0].transpose(0, 1)


def _common_place(operator, operands):
    """A host tensor with no dimensions counts as a number, and so may go with any other."""
    places = {HOST if _place(each) == PINNED else _place(each): each.ndim for each in sorted(operands, key=Plain.dim)}
    if DEVICE in places and places.get(HOST):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found cuda:0 and cpu!")
    if DEVICE in places:
        return DEVICE
    return HOST if places.get(HOST) or places.keys() == {HOST} else UNKNOWN


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _place_of(device):
    return DEVICE if device is not None and torch.device(device) == GPU else HOST


def _place(tensor):
    return UNKNOWN if tensor.is_sparse or tensor.is_meta else getattr(tensor.untyped_storage(), "place", HOST)


def _mark(tensor, place):
    if not (tensor.is_sparse or tensor.is_meta):
        tensor.untyped_storage().place = place
    return tensor


def _pin(tensor):
    if _place(tensor) == DEVICE:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return _mark(tensor.clone(), PINNED)


def _numpy(tensor, force=False):
    if _place(tensor) == DEVICE and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    with _disable_current_modes():
        return Plain.numpy(tensor, force=force)
