"""Runs an encoder's layers on one flat stream of tokens, so that its matrix products skip the padding.

From outside, the model still takes and gives right-padded batches. Each architecture has its own way in.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankstack.backbones.devices import is_gpu
from rankstack.backbones.families import Unpadding
from rankstack.backbones.fastpaths.layouts import Buckets, Layout, Ragged
from rankstack.core.arrays import Array

ATTENTION = "rankstack_unpadded"
LENGTHS = "sequence_lengths"  # an input on the host. Without it they are read off the mask, which waits for a GPU

Inputs = dict[str, Any]


def unpad(model: Any, way: Unpadding, first_tokens_only: bool, has_flash_attention: bool) -> Callable[[], None]:
    """Returns a function that undoes it.

    A classifier reads only each sequence's first token, so most of a BERT's last layer can skip the others.
    """
    body = model.base_model
    with ExitStack() as undo:

        def replace_forward(module: nn.Module, forward: Callable[..., Any], *arguments: object) -> None:
            vars(module)["forward"] = partial(forward, module, *arguments)
            undo.callback(delattr, module, "forward")

        if way in ("bert", "modernbert"):
            _register_attention()
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation(ATTENTION)
        match way:
            case "bert":
                flatten, restore = (
                    partial(_flatten, has_flash_attention),
                    _as_batch if first_tokens_only else _unflatten,
                )
                undo.enter_context(body.encoder.register_forward_pre_hook(flatten, with_kwargs=True))
                undo.enter_context(body.encoder.register_forward_hook(restore, with_kwargs=True))
                if first_tokens_only:
                    replace_forward(body.encoder.layer[-1].attention, _attend_from_first_tokens)
            case "modernbert":
                replace_forward(body, _modernbert, has_flash_attention)
            case "mpnet":
                replace_forward(body, _mpnet)
                for layer in body.encoder.layer:
                    replace_forward(layer.attention.attn, _mpnet_attention)
            case "deberta":
                replace_forward(body, _deberta)
                for layer in body.encoder.layer:
                    replace_forward(layer.attention.self, _deberta_attention)
        return undo.pop_all().close


def _lengths(inputs: Inputs) -> Array:
    lengths: Tensor = inputs.pop(LENGTHS) if LENGTHS in inputs else inputs["attention_mask"].sum(1).cpu()
    return lengths.numpy()


def _layout(inputs: Inputs, may_be_ragged: bool) -> Layout:
    mask = inputs["attention_mask"]
    return (Ragged if may_be_ragged and is_gpu(mask.device) else Buckets)(mask, _lengths(inputs))


def _tokens(input_ids: Tensor | None, inputs: Inputs) -> dict[str, Tensor]:
    return {"inputs_embeds": inputs["inputs_embeds"]} if input_ids is None else {"input_ids": input_ids}


def _by_head(projection: nn.Module, states: Tensor, heads: int) -> Tensor:
    """[tokens, heads, head width]."""
    by_head: Tensor = projection(states).flatten(0, -2).unflatten(1, (heads, -1))
    return by_head


# BERT and ModernBERT call whatever attention is registered with transformers.


def _register_attention() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(ATTENTION, _attend)
    AttentionMaskInterface.register(ATTENTION, lambda attention_mask, **_: attention_mask)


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


def _flatten(has_flash_attention: bool, encoder: Any, args: tuple[Tensor], inputs: Inputs) -> tuple[Any, Inputs]:
    drops_out = encoder.training and encoder.config.attention_probs_dropout_prob
    layout = _layout(inputs, has_flash_attention and not drops_out)
    return (layout.flatten(args[0]),), inputs | {"attention_mask": layout}


def _unflatten(_: object, args: object, inputs: Inputs, output: Any) -> None:
    output.last_hidden_state = inputs["attention_mask"].unflatten(output.last_hidden_state)


def _as_batch(_: object, args: object, inputs: Inputs, output: Any) -> None:
    layout = inputs["attention_mask"]
    output.last_hidden_state = output.last_hidden_state.transpose(0, 1)[layout.tokens[layout.firsts].argsort()]


def _attend_from_first_tokens(block: Any, stream: Tensor, layout: Layout, **_: object) -> tuple[Tensor, None]:
    own, firsts = block.self, stream.index_select(1, layout.firsts)
    read = ((own.query, firsts), (own.key, stream), (own.value, stream))
    q, k, v = (_by_head(projection, states, own.num_attention_heads) for projection, states in read)
    attended = layout.attend(q, k, v, own.dropout.p * own.training, own.scaling)
    return block.output(attended.flatten(1)[None], firsts), None


def _modernbert(body: Any, has_flash_attention: bool, input_ids: Tensor | None = None, **inputs: Any) -> Any:
    layout = _layout(inputs, has_flash_attention and not (body.training and body.config.attention_dropout))
    masks = {"full_attention": layout, "sliding_attention": layout.within(body.config.local_attention // 2)}
    positions = layout.tokens[None] % layout.shape[1]
    tokens = {name: layout.flatten(batch) for name, batch in _tokens(input_ids, inputs).items()}
    output = type(body).forward(body, **tokens, attention_mask=masks, position_ids=positions)
    output.last_hidden_state = layout.unflatten(output.last_hidden_state)
    return output


# MPNet and DeBERTa add relative positions to the attention logits, which the variable-length kernel can't.


def _mpnet(body: Any, input_ids: Tensor | None = None, **inputs: Any) -> Any:
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    layout, embedded = _layout(inputs, may_be_ragged=False), body.embeddings(**_tokens(input_ids, inputs))
    stream, bias = layout.flatten(embedded), body.encoder.compute_position_bias(embedded[:1])
    for layer in body.encoder.layer:
        stream = layer(stream, layout, bias)[0]
    states = layout.unflatten(stream)
    return BaseModelOutputWithPooling(states, body.pooler and body.pooler(states))


def _mpnet_attention(own: Any, stream: Tensor, layout: Buckets, bias: Tensor, **_: object) -> tuple[Tensor]:
    def bias_of(q: Tensor, k: Tensor) -> Tensor:
        return bias[:, :, : q.shape[2], : q.shape[2]]

    q, k, v = (_by_head(projection, stream, own.num_attention_heads) for projection in (own.q, own.k, own.v))
    attended = layout.attend(q, k, v, own.dropout.p * own.training, q.shape[-1] ** -0.5, bias_of)
    return (own.o(attended.flatten(1)[None]),)


def _deberta(body: Any, input_ids: Tensor | None = None, **inputs: Any) -> Any:
    """Of the table of relative positions, only the rows that texts this long can reach are projected."""
    from transformers.modeling_outputs import BaseModelOutput

    layout, encoder = _layout(inputs, may_be_ragged=False), body.encoder
    types, mask = inputs.get("token_type_ids"), inputs["attention_mask"]
    embedded = body.embeddings(**_tokens(input_ids, inputs), token_type_ids=types, mask=mask)
    if encoder.conv or {*body.config.pos_att_type} != {"c2p", "p2c"}:
        raise ValueError("only the usual DeBERTa unpads")
    table = encoder.get_rel_embedding()
    middle, reach = len(table) // 2, min(len(table) // 2, mask.shape[1])
    rows = (encoder.get_rel_pos(embedded)[0] + reach).clamp(0, 2 * reach - 1)  # [length, length]
    stream = layout.flatten(embedded)
    for layer in encoder.layer:
        stream = layer(stream, layout, relative_pos=rows, rel_embeddings=table[middle - reach : middle + reach])[0]
    return BaseModelOutput(layout.unflatten(stream))


def _deberta_attention(
    own: Any,
    stream: Tensor,
    layout: Buckets,
    *_: object,
    relative_pos: Tensor,
    rel_embeddings: Tensor,
    **unused: object,
) -> tuple[Tensor, None]:
    heads, table = own.num_attention_heads, own.pos_dropout(rel_embeddings)
    q, k, v = (_by_head(projection, stream, heads) for projection in (own.query_proj, own.key_proj, own.value_proj))
    scaling = (3 * q.shape[-1]) ** -0.5
    projections = (own.query_proj, own.key_proj) if own.share_att_key else (own.pos_query_proj, own.pos_key_proj)
    # [heads, head width, relative positions]
    position_q, position_k = (scaling * _by_head(each, table, heads).permute(1, 2, 0) for each in projections)

    def bias_of(q: Tensor, k: Tensor) -> Tensor:
        rows = relative_pos[: q.shape[2], : q.shape[2]].expand(*q.shape[:2], -1, -1)
        content_to_position = torch.einsum("shtd,hdr->shtr", q, position_k).gather(-1, rows)
        position_to_content = torch.einsum("shtd,hdr->shtr", k, position_q).gather(-1, rows.mT).mT
        return content_to_position + position_to_content

    return layout.attend(q, k, v, own.dropout.p * own.training, scaling, bias_of).flatten(1)[None], None
