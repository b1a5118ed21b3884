"""Scores a query with one item at a time: a cross-encoder, or a language model's yes minus no."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.decoder import load_engine
from rankstack.backbones.packing import can_pack, distinct_prefixes
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.backbones.transformer import Transformer
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.shard import Shard
from rankstack.core.templates import Piece
from rankstack.heads.base import Setup, Slate, Verdict, pairs_of
from rankstack.heads.prompted import PromptedConfig, PromptedReranker, by_slate


class PairwiseConfig(PromptedConfig):
    readout: Literal["answers", "scalar"] = "answers"
    """For a causal model: the first answer's logit minus the second's, or a new linear head."""
    answers: tuple[str, str] = ("Yes", "No")
    question: str = "Is this candidate right? Answer Yes or No.\nCandidate: "
    """Between the query and the item. All that comes before the item is computed once a query."""


class Pairwise(PromptedReranker[PairwiseConfig]):
    Config = PairwiseConfig

    def __init__(self, config: PairwiseConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        checkpoint = Checkpoint(config.backbone, setup.start)
        self.tokenizer, self.architecture = Tokenizer(checkpoint), checkpoint.architecture
        self.causal = checkpoint.is_causal
        self.backbone: Any
        self.scalar = None
        if not self.causal:
            self.backbone = _cross_encoder(checkpoint, self.tokenizer, setup)
        elif config.readout == "answers":
            self.answer_ids = self.tokenizer.single_tokens(config.answers)
            self.backbone = load_engine(checkpoint, self.tokenizer, "tokens", setup.runtime, setup.trainable)
        else:
            head = nn.Linear(self.architecture.hidden_size, 1, bias=False)
            nn.init.zeros_(head.weight)  # a language model's states are large, so any noise here is loud
            self.scalar = self.own_layers(head, setup)
            if not setup.trainable and not self.scalar.weight.any():
                raise UserError("readout=scalar has a new head, so the stage has to train.")
            self.backbone = load_engine(checkpoint, self.tokenizer, "states", setup.runtime, setup.trainable)

    def default_negatives(self, data: RankingSet) -> int:
        return 23 if self.causal else 7

    def wants_siblings(self, data: RankingSet) -> bool:
        return self.causal and data.shared

    def sequences(self, data: RankingSet, slates: Sequence[Slate], training: bool) -> list[list[Tokens]]:
        pairs = [(query, item) for query, items in self.drafts(data, slates, training) for item in items]
        if not self.causal:
            return by_slate(self.tokenizer.encode(*zip(*pairs, strict=True)), slates)
        opening, question = Piece(f"{self.config.instruction}\n\n"), Piece(f"\n\n{self.config.question}")
        return by_slate(self.tokenizer.chat([[opening, *query, question, *item] for query, item in pairs]), slates)

    def cost(self, sequences: list[Tokens]) -> int:
        ids = [each.ids for each in sequences]
        return distinct_prefixes(ids) if can_pack(self.architecture, max(map(len, ids))) else super().cost(sequences)

    def logits(self, sequences: Sequence[list[Tokens]], slates: Sequence[Slate]) -> Sequence[Tensor]:
        flat = [each for slate in sequences for each in slate]
        if not self.causal:
            scores = self.backbone.run(flat, lambda output, *_: output.logits[:, 0])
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
        if self.scalar is not None:
            self.save_layers(self.scalar, folder)


def _cross_encoder(checkpoint: Checkpoint, tokenizer: Tokenizer, setup: Setup) -> Transformer:
    if checkpoint.config.engine == "vllm":
        raise UserError("backbone.engine=vllm serves causal models only.")
    checkpoint.architecture.num_labels = 1
    model = Transformer(checkpoint, tokenizer, "AutoModelForSequenceClassification", setup.runtime, setup.trainable)
    if model.untrained and not setup.trainable:
        raise UserError(f"'{checkpoint.config.model}' is not a cross-encoder yet, so the stage has to train.")
    # In half precision, logits of close candidates would tie.
    *_, classifier = (each for each in model.modules() if isinstance(each, nn.Linear) and each.out_features == 1)
    classifier.register_forward_hook(
        lambda layer, inputs, _: (inputs[0].float() * layer.weight.float()).sum(-1, True) + layer.bias
    )
    return model
