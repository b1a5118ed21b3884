"""Real rows under the bundled prompts, as rankstack takes them and as the peers do."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rankstack.core.shard import Shard
from rankstack.stages.lexical import LexicalConfig, Matcher
from rankstack.stages.shortlist import slates_of
from rankstack.tasks.ai4code import AI4Code, AI4CodeConfig
from rankstack.tasks.eedi import Eedi, EediConfig
from rankstack.trainers.negatives import Negatives, Sampler

CANDIDATES = 25


@dataclass
class Data:
    eedi_folder: Path
    notebook_folder: Path

    @cached_property
    def eedi(self):
        data = Eedi(EediConfig()).read_train(self.eedi_folder).labelled()
        words = LexicalConfig(kind="lexical", query=Eedi.wording["query"], item=Eedi.wording["item"])
        return Shard(data, {"words": Matcher(words, 1)(Shard(data))})

    @cached_property
    def notebooks(self):
        return AI4Code(AI4CodeConfig()).read_train(self.notebook_folder).labelled()

    @cached_property
    def slates(self):
        return slates_of(self.eedi.inputs["words"].top(CANDIDATES).pairs)

    def rows(self, *shape):
        """Random queries. They are seldom siblings, which would share more and so flatter rankstack."""
        return np.random.default_rng(0).choice(len(self.eedi.data.queries), shape, replace=False)

    def batches(self, negatives):
        """A function from rows to a training batch, with the same mined negatives each time."""
        sampler = Sampler(self.eedi, Negatives(stage="words", depth=CANDIDATES), negatives, None)
        return lambda rows, _=None: sampler.batch(rows, np.random.default_rng(0))


def rendered(tokenizer, drafts):
    """Text with each field cut to its token budget."""
    return [text for (text,) in tokenizer.render(list(zip(drafts)))]


def slate_texts(head, data, slates):
    """Each slate's query, and its candidates."""
    drafts = head.drafts(data, slates, training=False)
    return rendered(head.tokenizer, [query for query, _ in drafts]), [
        rendered(head.tokenizer, items) for _, items in drafts
    ]


def pair_texts(head, data, slates):
    return [(query, item) for query, items in zip(*slate_texts(head, data, slates), strict=True) for item in items]
