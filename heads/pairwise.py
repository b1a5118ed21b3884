"""Scores a query with one item at a time: a cross-encoder, or a language model's yes minus no."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.cross_encoder import CrossEncoder, is_cross_encoder
from rankstack.backbones.engines import check_engine, load_engine
from rankstack.backbones.engines.decoder import Decoder
from rankstack.backbones.fastpaths.packing import distinct_prefixes
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.shard import Shard
from rankstack.core.templates import Piece
from rankstack.heads.base import Setup, Slate, Verdict, pairs_of
from rankstack.heads.prompted import PromptedConfig, PromptedReranker, by_slate


class PairwiseConfig(PromptedConfig):
    readout: Literal["auto", "answers", "scalar"] = "auto"
    """For a causal model. `answers` asks the `question`, and takes the first answer's logit minus the second's.
    `scalar` asks it, and trains a new linear head. `auto` is a trained reranker's own way, or else `answers`."""
    answers: tuple[str, str] | None = None
    """If not set, a trained reranker's own, or else `Yes` and `No`."""
    question: str = "Is this candidate right? Answer Yes or No.\nCandidate: "
    """Between the query and the item. All that comes before the item is computed once a query."""
    prompt: str | None = None
    """Replaces a trained reranker's own default prompt. Such a model reads no `instruction` or `question`."""
    token_types: bool | None = None
    """Whether an encoder is told which tokens are the item's. If not set, as its tokenizer says."""

    def cross_encoder(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> CrossEncoder | None:
        """None for a language model that has to be asked the question."""
        if checkpoint.is_causal and not (self.readout == "auto" and is_cross_encoder(checkpoint, tokenizer)):
            return None
        if self.token_types is not None:
            tokenizer.marks_segments = self.token_types
        return CrossEncoder(checkpoint, tokenizer, self.prompt, self.answers)

    def answer_ids(self, tokenizer: Tokenizer) -> list[int]:
        return [] if self.readout == "scalar" else tokenizer.single_tokens(self.answers or ("Yes", "No"))

    def check_checkpoint(self, checkpoint: Checkpoint, trained: bool) -> None:
        tokenizer = Tokenizer(checkpoint)
        if (cross_encoder := self.cross_encoder(checkpoint, tokenizer)) is None:
            check_engine(checkpoint, "token_logits")
            self.answer_ids(tokenizer)
            tokenizer.chat([])
        elif not trained:
            cross_encoder.check_trained()


class Pairwise(PromptedReranker[PairwiseConfig]):
    Config = PairwiseConfig
    version = 2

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

    def default_negatives(self, data: RankingSet) -> int:
        return 23 if self.causal else 7

    def wants_siblings(self, data: RankingSet) -> bool:
        return self.causal and data.shared

    def sequences(self, data: RankingSet, slates: Sequence[Slate], training: bool) -> list[list[Tokens]]:
        pairs = [(query, item) for query, items in self.drafts(data, slates, training) for item in items]
        if self.cross_encoder:
            return by_slate(self.cross_encoder.tokenise(*zip(*pairs, strict=True)), slates)
        opening, question = Piece(f"{self.config.instruction}\n\n"), Piece(f"\n\n{self.config.question}")
        return by_slate(self.tokenizer.chat([[opening, *query, question, *item] for query, item in pairs]), slates)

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
