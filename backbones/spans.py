"""Reads many short texts as one sequence, and gives a vector for each."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rankstack.backbones.batching import pad
from rankstack.backbones.engines.transformers import Transformer
from rankstack.backbones.tokenizer import Tokenizer, fair_cap
from rankstack.core.arrays import Array

Spans = list[list[int]]


def lay_out(tokenizer: Tokenizer, texts: Spans) -> Spans:
    """Share the token limit among the texts, and close each with a separator. Long ones get what short ones leave."""
    special = tokenizer.pretrained
    cap = fair_cap(list(map(len, texts)), tokenizer.limit - len(texts) - 1)
    spans = [[*ids[:cap], special.sep_token_id] for ids in texts]
    return [[special.cls_token_id, *spans[0]], *spans[1:]]


def span_states(encoder: Transformer, sequences: Sequence[Spans], hints: Sequence[Tensor]) -> list[Tensor]:
    """The mean state of each span. A span's hint is added to the embedding of each of its tokens."""
    ids = [np.concatenate(spans) for spans in sequences]
    owners = [np.repeat(np.arange(len(spans)), list(map(len, spans))) for spans in sequences]
    device = encoder.device

    def forward(group: Array) -> Tensor:
        owner = pad([owners[row] for row in group], -1, device)  # [batch, tokens]
        hint = torch.nn.utils.rnn.pad_sequence([hints[row] for row in group], batch_first=True)  # [batch, spans, width]
        members = (
            owner[:, None] == torch.arange(hint.shape[1], device=device)[:, None]
        ).float()  # [batch, spans, tokens]
        words = encoder.model.get_input_embeddings()(pad([ids[row] for row in group], encoder.tokenizer.pad_id, device))
        with encoder.runtime.autocast():
            hinted = words + (members.mT @ hint).to(words.dtype)
            states: Tensor = encoder.model(inputs_embeds=hinted, attention_mask=(owner >= 0).long()).last_hidden_state
        return members @ states.float() / members.sum(2, keepdim=True).clamp(min=1)

    groups, results = encoder.in_micro_batches(list(map(len, ids)), forward)
    by_row = dict(zip(np.concatenate(groups), (means for result in results for means in result), strict=True))
    return [by_row[row][: len(spans)] for row, spans in enumerate(sequences)]
