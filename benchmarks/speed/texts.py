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

ENCODER, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANDIDATES = 25
LENGTHS = {"all": (0, 1), "short": (0, 0.25), "long": (0.75, 1)}  # quantiles of a row's text


@dataclass
class Data:
    eedi_folder: Path
    notebook_folder: Path
    lengths: str = "all"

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

    def of_length(self, table):
        """The numbers of the rows whose text is as short or as long as was asked for."""
        characters = sum(column.str.len() for _, column in table.select_dtypes(exclude=["number", "bool"]).items())
        return np.flatnonzero(characters.between(*characters.quantile(LENGTHS[self.lengths])))

    @cached_property
    def eligible(self):
        return self.of_length(self.eedi.data.queries)

    def rows(self, *shape):
        """Random queries. They are seldom siblings, which would share more and so flatter rankstack."""
        return np.random.default_rng(0).choice(self.eligible, shape, replace=False)

    def batches(self, negatives):
        """A function from rows to a training batch, with the same mined negatives each time."""
        sampler = Sampler(self.eedi, Negatives(stage="words", depth=CANDIDATES), negatives, None)
        return lambda rows, _=None: sampler.batch(rows, np.random.default_rng(0))


def rendered(tokenizer, drafts):
    """Text with each field cut to its token budget."""
    return [text for (text,) in tokenizer.render(list(zip(drafts)))]


def slate_texts(head, data, slates):
    """Each slate's query, and its candidates."""
    drafts = head.drafts(data.eedi.data, slates, training=False)
    queries = rendered(head.tokenizer, [query for query, _ in drafts])
    return queries, [rendered(head.tokenizer, items) for _, items in drafts]


def pair_texts(head, data, rows):
    queries, candidates = slate_texts(head, data, [data.slates[row] for row in rows])
    return [(query, item) for query, items in zip(queries, candidates, strict=True) for item in items]
