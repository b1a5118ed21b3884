"""A causal model reads lettered options, and the letters' logits are the scores."""

from collections.abc import Sequence
from dataclasses import replace
from string import ascii_lowercase, ascii_uppercase
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from scipy.special import logsumexp
from torch import Tensor

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.engines import check_engine, load_engine
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.core.templates import Piece
from rankstack.heads.base import Batch, Loss, Process, Setup, Slate, Verdict, pairs_of
from rankstack.heads.prompted import PromptedConfig, PromptedReranker

LETTERS = ascii_uppercase + ascii_lowercase


class ListwiseConfig(PromptedConfig):
    options: Annotated[int, Field(ge=2, le=len(LETTERS))] = 25
    """The most options in a prompt. A longer list is read in windows that slide up from its end."""
    min_options: Annotated[int, Field(ge=2)] = 2
    """Training shows a random number of options from this up, in a random order."""
    carried: Annotated[PositiveInt | None, Affects.OUTPUT] = None
    """How many of a window's best go on into the next; half if not set."""
    orders: Annotated[PositiveInt, Affects.OUTPUT] = 1
    """Average over this many orders of the options: as ranked, reversed, then shuffled."""
    question: str = "Which candidate is right? Answer with its letter."

    @model_validator(mode="after")
    def _fits_a_window(self) -> Self:
        if self.min_options > self.options or (self.carried or 0) >= self.options:
            raise ValueError("min_options may be at most options, and carried must be below it.")
        return self

    def check_checkpoint(self, checkpoint: Checkpoint, trained: bool) -> None:
        check_engine(checkpoint, "token_logits")
        tokenizer = Tokenizer(checkpoint)
        tokenizer.single_tokens(list(LETTERS[: self.options]))
        tokenizer.chat([])


class Listwise(PromptedReranker[ListwiseConfig]):
    Config = ListwiseConfig
    version = 2
    score_scope = "query"

    def __init__(self, config: ListwiseConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        checkpoint = Checkpoint(config.backbone, setup.start)
        self.tokenizer = Tokenizer(checkpoint)
        self.backbone = load_engine(checkpoint, self.tokenizer, "token_logits", setup.runtime, setup.trainable)
        self.letter_ids = self.tokenizer.single_tokens(list(LETTERS[: config.options]))

    def default_negatives(self, data: RankingSet) -> int:
        return self.config.options - 1

    def wants_siblings(self, data: RankingSet) -> bool:
        return False

    def sequences(self, data: RankingSet, slates: Sequence[Slate], training: bool) -> list[list[Tokens]]:
        prompts = []
        for query, items in self.drafts(data, slates, training):
            prompt = [Piece(f"{self.config.instruction}\n\n"), *query, Piece("\n")]
            for letter, item in zip(LETTERS, items, strict=False):
                prompt += [Piece(f"\n{letter}. "), *(_on_one_line(piece) if piece.budget else piece for piece in item)]
            prompts.append([*prompt, Piece(f"\n\n{self.config.question}")])
        return [[tokens] for tokens in self.tokenizer.chat(prompts)]

    def logits(self, sequences: Sequence[list[Tokens]], slates: Sequence[Slate]) -> Sequence[Tensor]:
        letters = self.letter_ids[: max(len(slate.items) for slate in slates)]
        rows = self.backbone.token_logits([prompt for (prompt,) in sequences], letters)
        sizes = np.array([len(slate.items) for slate in slates])
        shown = self.tensor(np.flatnonzero(np.arange(len(letters)) < sizes[:, None]), torch.long)
        return list(rows.flatten().index_select(0, shown).split(sizes.tolist()))

    def losses(self, batch: Batch, process: Process) -> list[Loss]:
        return super().losses(self.shuffled(batch), process)

    def shuffled(self, batch: Batch) -> Batch:
        """With a random number of each slate's options, in a random order."""

        def shuffle(slate: Slate) -> Slate:
            most = min(len(slate.items), self.config.options)
            count = batch.rng.integers(min(self.config.min_options, most), most + 1)
            others = 1 + batch.rng.permutation(len(slate.items) - 1)[: count - 1]
            shown = batch.rng.permutation(np.r_[0, others])
            return slate.select(shown)

        return replace(batch, slates=list(map(shuffle, batch.slates)))

    def rescore(self, shard: Shard, slates: Sequence[Slate]) -> Verdict:
        size = self.config.options
        carry = self.config.carried or size // 2
        logits = [np.zeros(len(slate.items)) for slate in slates]
        windows = {row: np.arange(len(slate.items))[-size:] for row, slate in enumerate(slates)}
        carried: dict[int, Array] = {}
        while windows:
            answers = self._ask(shard, [slates[row].select(window) for row, window in windows.items()])
            following = {}
            for (row, window), answer in zip(windows.items(), answers, strict=True):
                if row in carried:  # the items that both windows showed put their logits on one scale
                    answer = answer + logsumexp(logits[row][carried[row]]) - logsumexp(answer[-carry:])
                logits[row][window] = answer
                if window[0] > 0:
                    carried[row] = window[np.argsort(-answer, kind="stable")[:carry]]
                    following[row] = np.r_[np.arange(window[0])[carry - size :], carried[row]]
            windows = following
        return Verdict(pairs_of(slates, np.concatenate(logits)))

    def _ask(self, shard: Shard, slates: list[Slate]) -> list[Array]:
        """Each option's log-probability, averaged over the orders."""
        orders = [[_order(len(slate.items), nth) for nth in range(self.config.orders)] for slate in slates]
        shown = [slate.select(order) for slate, own in zip(slates, orders, strict=True) for order in own]
        logits = self.logits(self.sequences(shard.data, shown, shard.is_training), shown)
        answers = iter(torch.cat(list(logits)).cpu().split(list(map(len, logits))))  # one wait for the GPU
        averaged = []
        for own in orders:
            as_ranked = [next(answers).log_softmax(0).numpy()[np.argsort(order)] for order in own]
            averaged.append(logsumexp(as_ranked, axis=0, b=1 / len(own)))
        return averaged


def _on_one_line(field: Piece) -> Piece:
    """So that no text can pass for another option."""
    return field._replace(text=" ".join(field.text.splitlines()))


def _order(count: int, nth: int) -> Array:
    if nth >= 2:
        return np.random.default_rng(nth).permutation(count)
    return np.arange(count)[::-1] if nth else np.arange(count)
