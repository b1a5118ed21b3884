"""Runs a BERT-like encoder's layers on one flat stream of tokens, so that its matrix products skip the padding.

Only attention needs to know where sequences end. A recent GPU has a variable-length kernel for that. Elsewhere the
stream is laid out in buckets of sequences of nearly one length, so that attention can view each as an ordinary batch.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from rankstack.backbones.batching import by_length
from rankstack.backbones.devices import is_gpu, to_device
from rankstack.core.arrays import Array

ATTENTION = "rankstack_unpadded"
LENGTHS = "sequence_lengths"  # an input on the host. Without it they are read off the mask, which waits for a GPU
CPU_BUCKET_COST, GPU_BUCKET_COST = 48, 2048  # the padding that takes about as long as one more call to attention


class Layout:
    """Where the stream's tokens lie in the padded batch, and how attention runs over them."""

    def __init__(self, mask: Tensor, stream: Array) -> None:
        self.shape = mask.shape  # of the padded batch
        self.tokens = to_device(stream, mask.device)  # where in that batch each token of the stream lies
        self.firsts = to_device(np.flatnonzero(stream % mask.shape[1] == 0), mask.device)  # each sequence's start

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scaling: float) -> Tensor:
        """All are [tokens, heads, head width], except that `query` may have only each sequence's first token."""
        raise NotImplementedError


class Buckets(Layout):
    def __init__(self, mask: Tensor, lengths: Array) -> None:
        buckets = by_length(lengths, mask.numel(), GPU_BUCKET_COST if is_gpu(mask.device) else CPU_BUCKET_COST)
        places = [rows[:, None] * mask.shape[1] + np.arange(lengths[rows[0]]) for rows in buckets]
        super().__init__(mask, np.concatenate(places, axis=None))
        real = mask.flatten()[self.tokens].bool().split([each.size for each in places])
        self.masks = [each.view(len(rows), 1, 1, -1) for each, rows in zip(real, buckets, strict=True)]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scaling: float) -> Tensor:
        attended = []
        for mask, *pieces in zip(self.masks, *map(self._split, (query, key, value)), strict=True):
            q, k, v = (piece.unflatten(0, (len(mask), -1)).transpose(1, 2) for piece in pieces)
            if q.requires_grad and fused_backward_is_slow(q.device, q.dtype):
                weights = ((q * scaling) @ k.mT).masked_fill_(~mask, -torch.inf).softmax(-1)
                result = torch.nn.functional.dropout(weights, dropout) @ v
            else:
                result = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scaling)
            attended.append(result.transpose(1, 2).flatten(0, 1))
        return torch.cat(attended)

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Rows that stand for the stream's tokens, or for its sequences."""
        whole = len(rows) == len(self.tokens)
        return tuple(rows.split([mask.numel() if whole else len(mask) for mask in self.masks]))


class Ragged(Layout):
    """For FlashAttention's variable-length kernel: no padding, one call, and no plan to make for each new shape."""

    def __init__(self, mask: Tensor, lengths: Array) -> None:
        super().__init__(mask, np.flatnonzero(np.arange(mask.shape[1]) < lengths[:, None]))
        self.longest = int(lengths.max())
        self.bounds = to_device(np.r_[0, lengths.cumsum()].astype(np.int32), mask.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scaling: float) -> Tensor:
        """The kernel has no dropout, and scales as these models do."""
        bounds, longest = self.bounds, self.longest
        if len(query) < len(key):
            bounds, longest = torch.arange(len(bounds), dtype=bounds.dtype, device=bounds.device), 1
        return cast(Tensor, varlen.varlen_attn(query, key, value, bounds, self.bounds, longest, self.longest))


def unpad(model: Any, first_tokens_only: bool, has_flash_attention: bool = False) -> Callable[[], None]:
    """From outside, the model still takes and gives right-padded batches. Returns a function that undoes it.

    A classifier reads only each sequence's first token, so most of its last layer can skip the others.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(ATTENTION, _attend)
    AttentionMaskInterface.register(ATTENTION, lambda attention_mask, **_: attention_mask)
    undo, encoder = ExitStack(), model.base_model.encoder
    undo.callback(model.set_attn_implementation, model.config._attn_implementation)
    model.set_attn_implementation(ATTENTION)
    restore_shape = _as_batch if first_tokens_only else _unflatten
    undo.enter_context(encoder.register_forward_pre_hook(partial(_flatten, has_flash_attention), with_kwargs=True))
    undo.enter_context(encoder.register_forward_hook(restore_shape, with_kwargs=True))
    if first_tokens_only:
        last = encoder.layer[-1].attention
        last.forward = partial(_attend_from_first_tokens, last)
        undo.callback(delattr, last, "forward")
    return undo.close


def _flatten(
    has_flash_attention: bool, encoder: Any, args: tuple[Tensor], kwargs: dict[str, Any]
) -> tuple[tuple[Tensor], dict[str, Any]]:
    mask = kwargs["attention_mask"]
    lengths = (kwargs.pop(LENGTHS) if LENGTHS in kwargs else mask.sum(1).cpu()).numpy()
    drops_out = encoder.training and encoder.config.attention_probs_dropout_prob
    layout = (Ragged if has_flash_attention and is_gpu(mask.device) and not drops_out else Buckets)(mask, lengths)
    return (args[0].flatten(0, 1).index_select(0, layout.tokens)[None],), kwargs | {"attention_mask": layout}


def _unflatten(_: object, args: object, kwargs: dict[str, Any], output: Any) -> None:
    layout, stream = kwargs["attention_mask"], output.last_hidden_state[0]
    padded = stream.new_zeros(layout.shape.numel(), stream.shape[1]).index_copy_(0, layout.tokens, stream)
    output.last_hidden_state = padded.view(*layout.shape, -1)


def _as_batch(_: object, args: object, kwargs: dict[str, Any], output: Any) -> None:
    layout = kwargs["attention_mask"]
    output.last_hidden_state = output.last_hidden_state.transpose(0, 1)[layout.tokens[layout.firsts].argsort()]


def _attend_from_first_tokens(block: Any, stream: Tensor, layout: Layout, **_: object) -> tuple[Tensor, None]:
    own, firsts = block.self, stream.index_select(1, layout.firsts)
    query, key, value = (
        each.unflatten(2, (own.num_attention_heads, -1)).transpose(1, 2)
        for each in (own.query(firsts), own.key(stream), own.value(stream))
    )
    attended = _attend(own, query, key, value, layout, own.dropout.p * own.training, own.scaling)[0]
    return block.output(attended.flatten(2), firsts), None


def _attend(
    _: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    dropout: float,
    scaling: float,
    **unused: object,
) -> tuple[Tensor, None]:
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return layout.attend(q, k, v, dropout, scaling)[None], None


def fused_backward_is_slow(device: torch.device, dtype: torch.dtype) -> bool:
    """On a CPU in bf16, it takes several times as long as plain matrix products do."""
    return not is_gpu(device) and dtype == torch.bfloat16
