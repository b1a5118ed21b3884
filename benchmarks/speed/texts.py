"""Real rows under the bundled prompts, as rankstack takes them and as the peers do."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rankstack.core.shard import Shard
from rankstack.stages.common.shortlist import slates_of
from rankstack.stages.lexical import LexicalConfig, LexicalModel
from rankstack.tasks.ai4code import AI4Code, AI4CodeConfig
from rankstack.tasks.eedi import Eedi, EediConfig
from rankstack.trainers.negatives import Negatives, Sampler

CANDIDATES = 25
LENGTHS = {"all": (0, 1), "short": (0, 0.25), "long": (0.75, 1)}  # quantiles of a row's text


@dataclass
class Data:
    eedi_folder: Path
    notebook_folder: Path
    scifact_folder: Path | None = None
    lengths: str = "all"

    @cached_property
    def eedi(self):
        data = Eedi(EediConfig()).read_train(self.eedi_folder).labelled()
        words = LexicalConfig(kind="lexical", query=Eedi.wording["query"], item=Eedi.wording["item"])
        return Shard(data, {"words": LexicalModel(words, 1)(Shard(data))})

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
        return np.resize(np.random.default_rng(0).permutation(self.eligible), shape)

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


def pair_texts(head, data, samples, as_query=str, as_item=str):
    """A function from a sample to its pairs, which are made beforehand so that no peer is timed on them."""
    pairs = {}
    for rows in samples:
        slates = zip(*slate_texts(head, data, [data.slates[row] for row in rows]), strict=True)
        pairs[tuple(rows)] = [(as_query(query), as_item(item)) for query, items in slates for item in items]
    return lambda rows: pairs[tuple(rows)]


def chat_prompt(head, query, item):
    """A pairwise language model's whole prompt, around these two placeholders."""
    message = f"{head.config.instruction}\n\n{query}\n\n{head.config.question}{item}"
    messages = [{"role": "user", "content": message}]
    return head.tokenizer.pretrained.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
