"""Reads many short texts as one sequence, and gives a vector for each."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rankstack.backbones.batching import in_original_order, pad
from rankstack.backbones.devices import to_device
from rankstack.backbones.engines.transformers import Transformer
from rankstack.backbones.tokenizer import Tokenizer, Tokens, fair_cap
from rankstack.core.arrays import Array

Spans = list[list[int]]


def lay_out(tokenizer: Tokenizer, texts: Spans) -> Spans:
    """Share the token limit among the texts, and close each with a separator. Long ones get what short ones leave."""
    special = tokenizer.pretrained
    cap = fair_cap(list(map(len, texts)), tokenizer.limit - len(texts) - 1)
    spans = [[*ids[:cap], special.sep_token_id] for ids in texts]
    return [[special.cls_token_id, *spans[0]], *spans[1:]]


def span_states(encoder: Transformer, sequences: Sequence[Spans], is_span: Array, hints: Tensor) -> Tensor:
    """The mean state of each span: [sequences, slots, width].

    A sequence's spans take the slots where its row of `is_span` holds. Each slot's hint is added to the embedding
    of each of its tokens.
    """
    ids = [np.concatenate(spans) for spans in sequences]
    owners = [np.flatnonzero(own).repeat(list(map(len, spans))) for own, spans in zip(is_span, sequences, strict=True)]
    device = encoder.device
    slots = torch.arange(is_span.shape[1], device=device)

    def forward(group: Array) -> Tensor:
        inputs = encoder.inputs([Tokens(ids[row].tolist()) for row in group])
        owner = pad([owners[row] for row in group], -1, device)  # [batch, tokens]
        members = (owner[:, None] == slots[:, None]).float()  # [batch, slots, tokens]
        words = encoder.model.get_input_embeddings()(inputs.pop("input_ids"))
        with encoder.runtime.autocast():
            hinted = words + (members.mT @ hints.index_select(0, to_device(group, device))).to(words.dtype)
            states: Tensor = encoder.model(inputs_embeds=hinted, **inputs).last_hidden_state
        return members @ states.float() / members.sum(2, keepdim=True).clamp(min=1)

    groups, results = encoder.in_micro_batches(list(map(len, ids)), forward)
    return in_original_order(results, groups)
