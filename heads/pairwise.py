"""Scores a query with one item at a time: a cross-encoder, or a language model's yes minus no."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor, nn

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.cross_encoder import CrossEncoder, is_cross_encoder
from rankstack.backbones.engines import check_engine, load_engine
from rankstack.backbones.engines.decoder import Decoder
from rankstack.backbones.fastpaths.packing import distinct_prefixes
from rankstack.backbones.input_format import InputFormat, passage_rows
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError
from rankstack.core.shard import Shard
from rankstack.core.templates import Draft, Piece
from rankstack.heads.base import Setup, Slate, Verdict, pairs_of
from rankstack.heads.passages import PassagesConfig
from rankstack.heads.prompted import PromptedConfig, PromptedReranker


class PairwiseConfig(PromptedConfig, PassagesConfig):
    readout: Literal["auto", "answers", "scalar"] = "auto"
    """For a causal model. `answers` asks the `question`, and takes the first answer's logit minus the second's.
    `scalar` asks it, and trains a new linear head. `auto` is a trained reranker's own way, or else `answers`."""
    append_eos: bool = False
    """With `readout: scalar`: end the prompt in the end token, and have the head read that."""
    answers: tuple[str, str] | None = None
    """If not set, a trained reranker's own, or else `Yes` and `No`."""
    question: str = "Is this candidate right? Answer Yes or No.\nCandidate: "
    """Between the query and the item. All that comes before the item is computed once a query."""
    prompt: str | None = None
    """Replaces a trained reranker's own default prompt. Such a model reads no `instruction` or `question`."""
    token_types: bool | None = None
    """Whether an encoder is told which tokens are the item's. If not set, as its tokenizer says."""

    @model_validator(mode="after")
    def _has_a_head_for_eos(self) -> Self:
        if self.append_eos and self.readout != "scalar":
            raise ValueError("append_eos needs readout=scalar, since no answer follows the end token.")
        return self

    def cross_encoder(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> CrossEncoder | None:
        """None for a language model that has to be asked the question."""
        if checkpoint.is_causal and not (self.readout == "auto" and is_cross_encoder(checkpoint, tokenizer)):
            return None
        if self.token_types is not None:
            tokenizer.marks_segments = self.token_types
        return CrossEncoder(checkpoint, tokenizer, self.prompt, self.answers)

    def answer_ids(self, tokenizer: Tokenizer) -> list[int]:
        return [] if self.readout == "scalar" else tokenizer.single_tokens(self.answers or ("Yes", "No"))

    def pair_format(self, tokenizer: Tokenizer, cross_encoder: CrossEncoder | None) -> InputFormat:
        tokenise = cross_encoder.tokenise if cross_encoder else partial(self._ask, tokenizer)
        return InputFormat(tokenizer, tokenise, tokenizer.limit, is_paired=True)

    def formats(self, checkpoint: Checkpoint) -> dict[Side, InputFormat]:
        tokenizer = Tokenizer(checkpoint)
        pairs = self.pair_format(tokenizer, self.cross_encoder(checkpoint, tokenizer))
        return {"query": InputFormat.plain(tokenizer), "item": pairs}

    def _ask(self, tokenizer: Tokenizer, queries: Sequence[Draft], items: Sequence[Draft]) -> list[Tokens]:
        opening, question = Piece(f"{self.instruction}\n\n"), Piece(f"\n\n{self.question}")
        prompts = [[opening, *query, question, *item] for query, item in zip(queries, items, strict=True)]
        ending = [tokenizer.pretrained.eos_token_id] if self.append_eos else []
        return [Tokens(each.ids + ending) for each in tokenizer.chat(prompts, reserve=len(ending))]

    def check_checkpoint(self, checkpoint: Checkpoint, trained: bool) -> None:
        tokenizer = Tokenizer(checkpoint)
        if self.append_eos and not (checkpoint.is_causal and tokenizer.pretrained.eos_token):
            raise UserError("append_eos needs a causal model that has an end token.")
        if (cross_encoder := self.cross_encoder(checkpoint, tokenizer)) is None:
            check_engine(checkpoint, "token_logits")
            self.answer_ids(tokenizer)
            tokenizer.chat([])
        elif not trained:
            cross_encoder.check_trained()


class Pairwise(PromptedReranker[PairwiseConfig]):
    Config = PairwiseConfig
    version = 3
    score_scope = "pair"

    def __init__(self, config: PairwiseConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        checkpoint = Checkpoint(config.backbone, setup.start)
        self.tokenizer, self.causal = Tokenizer(checkpoint), checkpoint.is_causal
        self.backbone: Any
        self.scalar = None
        cross_encoder = config.cross_encoder(checkpoint, self.tokenizer)
        if cross_encoder is not None:
            if not setup.trainable:
                cross_encoder.check_trained()
            cross_encoder.load(setup.runtime, setup.trainable)
            self.backbone = cross_encoder.backbone
        elif config.readout == "scalar":
            head = nn.Linear(checkpoint.text_architecture.hidden_size, 1, bias=False)
            nn.init.zeros_(head.weight)  # a language model's states are large, so any noise here is loud
            self.scalar = self.own_layers(head, setup)
            if not setup.trainable and not self.scalar.weight.any():
                raise UserError("readout=scalar has a new head, so the stage has to train.")
            self.backbone = load_engine(checkpoint, self.tokenizer, "last_state", setup.runtime, setup.trainable)
        else:
            self.answer_ids = config.answer_ids(self.tokenizer)
            self.backbone = load_engine(checkpoint, self.tokenizer, "token_logits", setup.runtime, setup.trainable)
        self.cross_encoder = cross_encoder
        self.format = config.pair_format(self.tokenizer, cross_encoder)

    def default_negatives(self, data: RankingSet) -> int:
        return 23 if self.causal else 7

    def wants_siblings(self, data: RankingSet) -> bool:
        return self.causal and data.shared

    def sequences(self, data: RankingSet, slates: Sequence[Slate], training: bool) -> list[list[Tokens]]:
        pairs = [(query, item) for query, items in self.drafts(data, slates, training) for item in items]
        sequences = self.format.passages(*zip(*pairs, strict=True), most=self.config.passages)
        last_pairs = np.cumsum([len(slate.items) for slate in slates]) - 1
        ends = passage_rows(sequences)[last_pairs, -1] + 1
        return [sequences[start:end] for start, end in pairwise([0, *ends])]

    def cost(self, sequences: list[Tokens]) -> int:
        if isinstance(self.backbone, Decoder) and self.backbone.packs(sequences):
            return distinct_prefixes([each.ids for each in sequences])
        return super().cost(sequences)

    def logits(self, sequences: Sequence[list[Tokens]], slates: Sequence[Slate]) -> Sequence[Tensor]:
        flat = [each for slate in sequences for each in slate]
        if self.cross_encoder:
            scores = self.cross_encoder(flat)
        elif self.scalar is not None:
            scores = self.scalar(self.backbone.final_states(flat).to(self.device))[:, 0]
        else:
            yes, no = self.backbone.token_logits(flat, self.answer_ids).unbind(1)
            scores = yes - no
        if self.config.passages > 1:
            scores = scores[self.tensor(passage_rows(flat), torch.long)].amax(1)
        return list(scores.split([len(slate.items) for slate in slates]))

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        logits = self.logits(self.sequences(shard.data, slates, shard.is_training), slates)
        return Verdict(pairs_of(slates, torch.cat(list(logits)).cpu().numpy()))

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.cross_encoder:
            self.cross_encoder.save_settings(folder)
        if self.scalar is not None:
            self.save_layers(self.scalar, folder)
