"""A learned weighted mean of the token states, as a sentence-transformers module."""

from typing import Any, ClassVar, Self

import torch
from sentence_transformers.base.modules import Module
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class AttentionPooling(Module):  # type: ignore[misc]
    """It starts as the plain mean, so a pretrained embedder loses nothing by it."""

    config_keys: ClassVar[list[str]] = ["embedding_dimension", "pooling_mode"]

    def __init__(self, embedding_dimension: int, pooling_mode: str) -> None:
        super().__init__()
        self.embedding_dimension, self.pooling_mode = embedding_dimension, pooling_mode
        width = embedding_dimension
        self.lstm = None
        if pooling_mode == "lstm_attention":
            self.lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
            self.lstm_gain = nn.Parameter(torch.zeros(width))
        self.hidden = nn.Linear(width, width // 4)
        self.attention = nn.Parameter(torch.zeros(width // 4))

    def forward(self, features: dict[str, Any], **_: Any) -> dict[str, Any]:
        states, mask = features["token_embeddings"], features["attention_mask"]
        if self.lstm is not None:
            # Packed, so that the backward direction starts at a text's end and not in its padding.
            packed = pack_padded_sequence(states, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
            read, _lengths = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=mask.shape[1])
            states = states + self.lstm_gain * read
        weights = (self.hidden(states).tanh() @ self.attention).masked_fill(mask == 0, -torch.inf).softmax(1)
        return features | {"sentence_embedding": (weights[..., None] * states).sum(1)}

    def get_embedding_dimension(self) -> int:
        return self.embedding_dimension

    def save(self, output_path: str, **_: Any) -> None:
        self.save_config(output_path)
        self.save_torch_weights(output_path)

    @classmethod
    def load(cls, model_name_or_path: str, subfolder: str = "", revision: str | None = None, **_: Any) -> Self:
        where = {"model_name_or_path": model_name_or_path, "subfolder": subfolder, "revision": revision}
        module: Self = cls.load_torch_weights(model=cls(**cls.load_config(**where)), **where)
        return module
