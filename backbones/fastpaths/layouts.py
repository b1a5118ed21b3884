"""How a batch's tokens lie in one flat stream, and how attention runs over that.

Only attention needs to know where sequences end. A recent GPU has a variable-length kernel for that. Elsewhere the
stream is laid out in buckets of sequences of nearly one length, so that attention can view each as an ordinary batch.
"""

import copy
from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from rankstack.backbones.batching import by_length
from rankstack.backbones.devices import is_gpu, to_device
from rankstack.core.arrays import Array

CPU_BUCKET_COST, GPU_BUCKET_COST = 48, 2048  # the padding that takes about as long as one more call to attention

Bias = Callable[[Tensor, Tensor], Tensor]
"""From a bucket's q and k, [sequences, heads, tokens, head width], what to add to their attention logits."""


class Layout:
    def __init__(self, mask: Tensor, stream: Array) -> None:
        self.shape = mask.shape  # of the padded batch
        self.tokens = to_device(stream, mask.device)  # where in that batch each token of the stream lies
        self.firsts = to_device(np.flatnonzero(stream % mask.shape[1] == 0), mask.device)  # each sequence's start

    def flatten(self, batch: Tensor) -> Tensor:
        """From [sequences, length, …] to [1, tokens, …]."""
        return batch.flatten(0, 1).index_select(0, self.tokens)[None]

    def unflatten(self, stream: Tensor) -> Tensor:
        padded = stream.new_zeros(self.shape.numel(), stream.shape[-1]).index_copy_(0, self.tokens, stream[0])
        return padded.view(*self.shape, -1)

    def within(self, window: int) -> Self:
        """The same layout, where a token attends only to those at most this far away."""
        raise NotImplementedError

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scaling: float) -> Tensor:
        """All are [tokens, heads, head width], except that `query` may have only each sequence's first token."""
        raise NotImplementedError


class Buckets(Layout):
    def __init__(self, mask: Tensor, lengths: Array) -> None:
        buckets = by_length(lengths, mask.numel(), GPU_BUCKET_COST if is_gpu(mask.device) else CPU_BUCKET_COST)
        places = [rows[:, None] * mask.shape[1] + np.arange(lengths[rows[0]]) for rows in buckets]
        super().__init__(mask, np.concatenate(places, axis=None))
        self.sizes = [each.size for each in places]
        real = mask.flatten()[self.tokens].bool().split(self.sizes)
        self.masks = [each.view(len(rows), 1, 1, -1) for each, rows in zip(real, buckets, strict=True)]

    def within(self, window: int) -> Self:
        def narrowed(mask: Tensor) -> Tensor:
            place = torch.arange(mask.shape[-1], device=mask.device)
            distance = (place[:, None] - place).abs()
            return (mask & (distance <= window)) | (distance == 0)  # padding has to attend to something

        local = copy.copy(self)
        local.masks = [narrowed(mask) if mask.shape[-1] > window + 1 else mask for mask in self.masks]
        return local

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scaling: float, bias: Bias | None = None
    ) -> Tensor:
        attended = []
        for mask, *pieces in zip(self.masks, *map(self._split, (query, key, value)), strict=True):
            q, k, v = (piece.unflatten(0, (len(mask), -1)).transpose(1, 2) for piece in pieces)
            added = bias(q, k).to(q.dtype) if bias else None
            if q.requires_grad and fused_backward_is_slow(q.device, q.dtype):
                logits = (q * scaling) @ k.mT
                weights = (logits if added is None else logits + added).masked_fill_(~mask, -torch.inf).softmax(-1)
                result = torch.nn.functional.dropout(weights, dropout) @ v
            else:
                mask = mask if added is None else torch.where(mask, added, -torch.inf)
                result = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scaling)
            attended.append(result.transpose(1, 2).flatten(0, 1))
        return torch.cat(attended)

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Rows that stand for the stream's tokens, or for its sequences."""
        return tuple(rows.split(self.sizes if len(rows) == len(self.tokens) else list(map(len, self.masks))))


class Ragged(Layout):
    """For FlashAttention's variable-length kernel: no padding, one call, and no plan to make for each new shape."""

    def __init__(self, mask: Tensor, lengths: Array) -> None:
        super().__init__(mask, np.flatnonzero(np.arange(mask.shape[1]) < lengths[:, None]))
        self.longest = int(lengths.max())
        self.bounds = to_device(np.r_[0, lengths.cumsum()].astype(np.int32), mask.device)
        self.options: dict[str, Any] = {}

    def within(self, window: int) -> Self:
        local = copy.copy(self)
        local.options = {"window_size": (window, window)}
        return local

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scaling: float) -> Tensor:
        """The kernel has no dropout, and scales as these models do."""
        from torch.nn.attention import varlen  # it takes a second to import

        bounds, longest = self.bounds, self.longest
        if len(query) < len(key):
            bounds, longest = torch.arange(len(bounds), dtype=bounds.dtype, device=bounds.device), 1
        attended = varlen.varlen_attn(query, key, value, bounds, self.bounds, longest, self.longest, **self.options)
        return cast(Tensor, attended)


def fused_backward_is_slow(device: torch.device, dtype: torch.dtype) -> bool:
    """On a CPU in bf16, it takes several times as long as plain matrix products do."""
    return not is_gpu(device) and dtype == torch.bfloat16
