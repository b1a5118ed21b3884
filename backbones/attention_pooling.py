"""A learned weighted mean of the token states, as a sentence-transformers module."""

from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from safetensors.torch import save_file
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
            # Reading the lengths back from a GPU, or sorting by them there, would wait for it.
            lengths = features["host_lengths"] if "host_lengths" in features else mask.sum(1).cpu()
            is_sorted = bool((lengths.diff() <= 0).all())
            # Packed, so that the backward direction starts at a text's end and not in its padding.
            packed = pack_padded_sequence(states, lengths, batch_first=True, enforce_sorted=is_sorted)
            read, _lengths = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=mask.shape[1])
            states = states + self.lstm_gain * read
        weights = (self.hidden(states).tanh() @ self.attention).masked_fill(mask == 0, -torch.inf).softmax(1)
        return features | {"sentence_embedding": (weights[..., None] * states).sum(1)}

    def get_embedding_dimension(self) -> int:
        return self.embedding_dimension

    def save(self, output_path: str, **_: Any) -> None:
        self.save_config(output_path)
        # Copies, since cuDNN makes an LSTM's weights views of one buffer, which safetensors refuses.
        weights = {name: weight.cpu().clone() for name, weight in self.state_dict().items()}
        save_file(weights, Path(output_path) / "model.safetensors")

    @classmethod
    def load(cls, model_name_or_path: str, subfolder: str = "", revision: str | None = None, **_: Any) -> Self:
        where = {"model_name_or_path": model_name_or_path, "subfolder": subfolder, "revision": revision}
        module: Self = cls.load_torch_weights(model=cls(**cls.load_config(**where)), **where)
        return module
