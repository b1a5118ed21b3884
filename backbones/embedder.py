"""`Embedder`: one vector a text. It reads and writes sentence-transformers' checkpoint layout."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from rankstack.backbones.chat import Chat, find_chat
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.devices import to_device
from rankstack.backbones.engines import check_engine, load_engine
from rankstack.backbones.engines.base import Output
from rankstack.backbones.input_format import InputFormat
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.sbert_config import SbertConfig
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array
from rankstack.core.data import SIDES, Side
from rankstack.core.templates import Draft, Piece

Pooling = Literal["auto", "mean", "cls", "lasttoken", "attention", "lstm_attention"]
Similarity = Literal["auto", "cosine", "dot"]


class Embedder(nn.Module):
    """Its vectors' dot product is the checkpoint's similarity. It has no transformer until `load`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        pooling: Pooling = "auto",
        similarity: Similarity = "auto",
        append_eos: bool | None = None,
    ) -> None:
        super().__init__()
        checkpoint.check_body()
        self.checkpoint, self.config = checkpoint, SbertConfig.read(checkpoint, "SentenceTransformer")
        self.tokenizer = Tokenizer(checkpoint)
        self.tokenizer.follow(self.config.transformer)
        self.chats = {side: self._chat(side) for side in SIDES}

        saved = self._saved_modules()
        keeps_saved = bool(saved) and pooling in ("auto", saved[0].pooling_mode)
        self.pooling, *after = saved if keeps_saved else [self._new_pooling(pooling)]
        self.after_pooling = nn.Sequential(*after)
        self.dimensions: int | None = self.config.model.get("truncate_dim") if keeps_saved else None
        ends_normalised = bool(after) and type(after[-1]).__name__ == "Normalize" and not self.dimensions
        self.similarity = self._similarity(ends_normalised) if similarity == "auto" else similarity
        self.has_unit_vectors = self.similarity == "cosine" or ends_normalised

        self._reads_last_token = checkpoint.is_causal and self.pooling.pooling_mode == "lasttoken"
        if append_eos is None:
            append_eos = not keeps_saved or self._was_trained_with_eos()
        self._appends_eos = self._reads_last_token and append_eos
        if self._appends_eos:
            self.tokenizer.end_with_eos()
        self._output: Output = "last_state" if self._reads_last_token else "token_states"
        check_engine(checkpoint, self._output)

    def load(self, runtime: Runtime, trainable: bool) -> None:
        self.to(runtime.torch_device())
        self.backbone = load_engine(self.checkpoint, self.tokenizer, self._output, runtime, trainable)

    def format(self, side: Side) -> InputFormat:
        return InputFormat(self.tokenizer, partial(self.tokenise, side=side), self._limit(side))

    def tokenise(self, drafts: Sequence[Draft], side: Side) -> list[Tokens]:
        limit = self._limit(side)
        if chat := self.chats[side]:
            return self.tokenizer.converse(chat, drafts, limit=limit)
        prompt = Piece(self.config.prompt(side))
        sequences = self.tokenizer.encode([[prompt, *draft] for draft in drafts], limit=limit)
        if not prompt.text or getattr(self.pooling, "include_prompt", True):
            return sequences
        ids = self.tokenizer.encode([[prompt]])[0].ids
        unpooled = len(ids) - (ids[-1] in self.tokenizer.pretrained.all_special_ids)
        return [each._replace(unpooled=unpooled) for each in sequences]

    def forward(self, sequences: Sequence[Tokens]) -> Tensor:
        """[sequences, dimensions]. Queries and items may come together."""

        def pool(output: Any, mask: Tensor, group: Array) -> Tensor:
            states = output.last_hidden_state.float().to(mask.device)  # [batch, tokens, width]
            lengths = torch.tensor([len(sequences[row].ids) for row in group])
            prompts, own = np.unique([sequences[row].unpooled for row in group], return_inverse=True)
            ways = [self._pooled(states, mask, lengths, int(each)) for each in prompts]
            if len(ways) == 1:
                return ways[0]
            return torch.cat(ways).index_select(0, to_device(own * len(group) + np.arange(len(group)), mask.device))

        pooled = self.backbone.final_states(sequences) if self._reads_last_token else self.backbone.run(sequences, pool)
        vectors: Tensor = self.after_pooling({"sentence_embedding": pooled})["sentence_embedding"][:, : self.dimensions]
        return nn.functional.normalize(vectors) if self.similarity == "cosine" else vectors

    def save(self, folder: Path) -> None:
        self.backbone.save(folder)
        modules = [self.pooling, *self.after_pooling]
        if self.similarity == "cosine":
            modules.append(_module_class("Normalize")())
        model = {
            "prompts": {"query": self.config.prompt("query"), "document": self.config.prompt("item")},
            "similarity_fn_name": self.similarity,
            "truncate_dim": self.dimensions,
            "append_eos": self._appends_eos,
        }
        transformer = self.config.transformer | {"max_seq_length": self.tokenizer.limit}
        if self.checkpoint.config.max_tokens:
            transformer = {
                key: value for key, value in transformer.items() if key not in ("query_length", "document_length")
            }
        replace(self.config, transformer=transformer, model=model).write(folder, modules)

    def _limit(self, side: Side) -> int:
        return self.checkpoint.config.max_tokens or self.config.max_tokens(side) or self.tokenizer.limit

    def _pooled(self, states: Tensor, mask: Tensor, lengths: Tensor, unpooled: int) -> Tensor:
        # A copy, since some versions of sentence-transformers write into the mask.
        features = {"token_embeddings": states, "attention_mask": mask.clone(), "prompt_length": unpooled}
        pooled: Tensor = self.pooling(features | {"host_lengths": lengths})["sentence_embedding"]
        return pooled

    def _chat(self, side: Side) -> Chat | None:
        config = self.config
        if not config.message_format:
            return None
        options = {"task": "query" if side == "query" else "document"} | config.chat_options
        system = config.prompt(side)
        if chat := find_chat(self.tokenizer.pretrained, ("user",), system, config.message_format, **options):
            return chat
        raise config.unsupported("a chat template that drops a user's message")

    def _was_trained_with_eos(self) -> bool:
        """transformers ignores add_eos_token for some tokenizers."""
        tokenizer_config = self.checkpoint.json("tokenizer_config.json") or {}
        return bool(self.config.model.get("append_eos") or tokenizer_config.get("add_eos_token"))

    def _similarity(self, ends_normalised: bool) -> str:
        saved = self.config.model.get("similarity_fn_name") or "cosine"
        if saved == "euclidean" and ends_normalised:  # between unit vectors, it ranks as the cosine does
            return "cosine"
        if saved not in ("cosine", "dot"):
            raise self.config.unsupported(f"the similarity_fn_name {saved}")
        return str(saved)

    def _saved_modules(self) -> list[Any]:
        """The checkpoint's pooling, and what follows it."""
        modules = []
        for entry in self.config.modules:
            kind = _module_class(entry["type"].rpartition(".")[2])
            modules.append(module := self.config.load_module(kind, entry, "sentence_embedding"))
            if hasattr(module, "pooling_mode") != (len(modules) == 1):
                raise self.config.unsupported(
                    f"{kind.__name__} as module {len(modules)}, where one pooling comes first"
                )
        return modules

    def _new_pooling(self, pooling: str) -> Any:
        if pooling == "auto":
            pooling = "lasttoken" if self.checkpoint.is_causal and not self.checkpoint.is_bidirectional else "mean"
        kind = _module_class("AttentionPooling" if pooling.endswith("attention") else "Pooling")
        return kind(self.checkpoint.text_architecture.hidden_size, pooling)


def _module_class(name: str) -> Any:
    from sentence_transformers.sentence_transformer import modules

    from rankstack.backbones.attention_pooling import AttentionPooling

    return AttentionPooling if name == "AttentionPooling" else getattr(modules, name)
