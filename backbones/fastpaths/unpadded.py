"""Runs a BERT-like encoder's layers on one flat stream of tokens, so that its matrix products skip the padding.

Only attention needs to know where sequences end. The stream is laid out in buckets of sequences of nearly one
length, so that attention can view each bucket as an ordinary batch.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankstack.backbones.batching import by_length

ATTENTION = "rankstack_unpadded"
PADDING_A_BUCKET = {"cpu": 48, "cuda": 2048}  # about what one more call to attention costs


@dataclass(frozen=True)
class Layout:
    shape: torch.Size  # of the padded batch
    tokens: Tensor  # where in that batch each token of the stream lies
    firsts: Tensor  # where in the stream each sequence begins
    masks: list[Tensor]  # one a bucket: sequences by 1 by 1 by length

    @classmethod
    def of(cls, mask: Tensor) -> "Layout":
        lengths = mask.sum(1).cpu().numpy()
        buckets = by_length(lengths, mask.numel(), PADDING_A_BUCKET[mask.device.type])
        places = [rows[:, None] * mask.shape[1] + np.arange(lengths[rows[0]]) for rows in buckets]
        stream = np.concatenate(places, axis=None)
        firsts = np.flatnonzero(stream % mask.shape[1] == 0)
        tokens = torch.from_numpy(stream).to(mask.device)
        real = mask.flatten()[tokens].bool().split([each.size for each in places])
        masks = [each.view(len(rows), 1, 1, -1) for each, rows in zip(real, buckets, strict=True)]
        return cls(mask.shape, tokens, torch.from_numpy(firsts).to(mask.device), masks)

    def in_buckets(self, rows: Tensor) -> list[Tensor]:
        """Split rows that stand for the stream's tokens, or for its sequences."""
        whole = len(rows) == len(self.tokens)
        return list(rows.split([mask.numel() if whole else len(mask) for mask in self.masks]))


def unpad(model: Any, first_tokens_only: bool) -> Callable[[], None]:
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
    undo.enter_context(encoder.register_forward_pre_hook(_flatten, with_kwargs=True))
    undo.enter_context(encoder.register_forward_hook(restore_shape, with_kwargs=True))
    if first_tokens_only:
        last = encoder.layer[-1].attention
        last.forward = partial(_attend_from_first_tokens, last)
        undo.callback(delattr, last, "forward")
    return undo.close


def _flatten(_: object, args: tuple[Tensor], kwargs: dict[str, Any]) -> tuple[tuple[Tensor], dict[str, Any]]:
    layout = Layout.of(kwargs["attention_mask"])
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
    streams = [layout.in_buckets(each.squeeze(0).transpose(0, 1)) for each in (query, key, value)]
    attended = []
    for mask, *pieces in zip(layout.masks, *streams, strict=True):
        q, k, v = (piece.unflatten(0, (len(mask), -1)).transpose(1, 2) for piece in pieces)
        if q.requires_grad and fused_backward_is_slow(q.device.type, q.dtype):
            weights = ((q * scaling) @ k.mT).masked_fill_(~mask, -torch.inf).softmax(-1)
            result = torch.nn.functional.dropout(weights, dropout) @ v
        else:
            result = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scaling)
        attended.append(result.transpose(1, 2).flatten(0, 1))
    return torch.cat(attended)[None], None


def fused_backward_is_slow(device_type: str, dtype: torch.dtype) -> bool:
    """On a CPU in bf16, it takes several times as long as plain matrix products do."""
    return device_type == "cpu" and dtype == torch.bfloat16
