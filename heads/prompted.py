"""What pairwise and listwise rerankers share: text for each candidate, and a loss over each slate."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from rankstack.backbones.tokenizer import Tokens
from rankstack.core.arrays import chunks
from rankstack.core.data import RankingSet, Side
from rankstack.core.templates import Draft, Template
from rankstack.heads.base import Batch, Loss, Process, Reranker, Setup, Slate, TextHeadConfig, pairs_of, slate_loss
from rankstack.heads.examples import Examples, ExamplesConfig, join_examples


class PromptedConfig(TextHeadConfig):
    instruction: str
    """Opens a language model's prompt. The task supplies one."""
    examples: ExamplesConfig | None = None
    """Show training queries that have the candidate as a positive."""

    def templates(self) -> list[tuple[Template, tuple[Side, ...]]]:
        query, (item, _) = super().templates()
        examples = [Template(self.examples.template, "query")] if self.examples else []
        return [query, (item, ("item", "query")), *((template, ("query",)) for template in examples)]


class PromptedReranker[ConfigT: PromptedConfig](Reranker[ConfigT]):
    def __init__(self, config: ConfigT, setup: Setup) -> None:
        super().__init__(config, setup)
        self.query_template, self.item_template = Template(config.query, "query"), Template(config.item, "item")
        self.examples = None
        if config.examples and setup.training:
            self.examples = Examples.collect(config.examples, setup.training.data)
        elif config.examples:
            self.examples = Examples.load(config.examples, setup.start)

    @abstractmethod
    def sequences(self, data: RankingSet, slates: Sequence[Slate], training: bool) -> list[list[Tokens]]:
        """The model's input for each slate."""

    @abstractmethod
    def logits(self, sequences: Sequence[list[Tokens]], slates: Sequence[Slate]) -> Sequence[Tensor]:
        """One logit for each item of each slate."""

    def cost(self, sequences: list[Tokens]) -> int:
        return sum(len(each.ids) for each in sequences)

    def prompts(self, data: RankingSet, slates: Sequence[Slate]) -> list[Tokens]:
        return [each[row % len(each)] for row, each in enumerate(self.sequences(data, slates, training=False))]

    def losses(self, batch: Batch, process: Process) -> list[Loss]:
        # Whole slates go to a process, in runs that keep siblings together.
        rows = np.array_split(np.arange(len(batch.slates)), process.total)[process.rank]
        slates = [batch.slates[row] for row in rows]
        if not slates:
            return []
        sequences = self.sequences(batch.shard.data, slates, training=True)
        order = np.argsort([len(each[0].ids) for each in sequences], kind="stable")
        costs = np.array([self.cost(sequences[row]) for row in order])

        def loss(members: Sequence[int]) -> Tensor:
            chosen = [slates[row] for row in members]
            logits = self.logits([sequences[row] for row in members], chosen)
            return process.mean(slate_loss(logits, chosen), len(batch.slates))

        return [partial(loss, order[cut].tolist()) for cut in chunks(costs, self.transformers()[0].batch_tokens)]

    def drafts(self, data: RankingSet, slates: Sequence[Slate], training: bool) -> list[tuple[Draft, list[Draft]]]:
        """For each slate, its query's draft and its items'."""
        pairs = pairs_of(slates, 0.0)
        items = self.item_template.drafts(data, pairs["query"], pairs["item"])
        if self.examples:
            items = [a + b for a, b in zip(items, self.examples.drafts(data, pairs, training), strict=True)]
        queries = self.query_template.drafts(data, [slate.query for slate in slates])
        return list(zip(queries, _by_slate(items, slates), strict=True))

    def save(self, folder: Path) -> None:
        self.transformers()[0].save(folder)
        if self.examples:
            self.examples.save(folder)

    @classmethod
    def average(cls, folders: Sequence[Path], target: Path) -> None:
        super().average(folders, target)
        join_examples(folders, target)


def _by_slate[T](values: list[T], slates: Sequence[Slate]) -> list[list[T]]:
    ends = np.cumsum([len(slate.items) for slate in slates])
    return [values[end - len(slate.items) : end] for slate, end in zip(slates, ends, strict=True)]
