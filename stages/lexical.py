"""Ranks by shared words (BM25) or shared character n-grams (TF-IDF)."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from rankstack.backbones.runtime import Runtime
from rankstack.core.arrays import Segments
from rankstack.core.data import SIDES, RankingSet
from rankstack.core.errors import UserError, unknown
from rankstack.core.files import read_json, write_json
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects, Share
from rankstack.core.shard import Shard
from rankstack.core.task import Task
from rankstack.core.templates import Draft, Template, plain_text, without_budgets
from rankstack.stages.base import (
    TRAIN,
    Final,
    Job,
    Model,
    RecallConfig,
    Stage,
    Templates,
)
from rankstack.stages.common.lexical_indexes import Bm25, CharacterTfidf, Coverage, Index
from rankstack.stages.common.search import PerCatalogue, search
from rankstack.stages.common.words import LANGUAGES, Analyzer, simple_words, unicode_words
from rankstack.trainers.linear import fit_linear_softmax

CALIBRATION_QUERIES = (200, 1000)  # the fewest and the most; between those, as many as make so many pairs
CALIBRATION_PAIRS = 10_000_000
CALIBRATION_DEPTH = 1000
UNLEARNT_TEMPERATURE = {"bm25": 1.0, "tfidf": 0.05}  # for sums of log-odds, and for cosines


class LexicalConfig(RecallConfig):
    final: Annotated[Final, Affects.NOTHING] = "refit"
    method: Literal["bm25", "tfidf", "coverage"] = "tfidf"
    """`coverage` is the share of an item's words that the query has. Term statistics come from the query's own pool."""
    tokenizer: Literal["unicode", "simple"] = "unicode"
    """`unicode` finds and folds words in any script. `simple` takes runs of letters and digits, in lower case."""
    language: str | None = "english"
    """For `bm25` and `coverage`: whose stop words and stemmer to use, such as `german`. `null` uses neither."""
    stem: bool = False
    """For those two: match words by stems. If not set, it is on in `retrieval`, and wherever `language` is set."""
    k1: NonNegativeFloat = 1.2
    """For `bm25`: how much a word's repeats add. At 0, they add nothing. The defaults are Lucene's."""
    b: Share = 0.75
    """For `bm25`: how far an item's length counts against it."""
    ngrams: tuple[PositiveInt, PositiveInt] = (3, 5)
    """The shortest and longest character n-gram, for `tfidf`."""
    first_mentions: bool = False
    """For `tfidf` in an ordered pool: an n-gram counts only in the first item that has it."""
    temperature: PositiveFloat | None = None
    """Probabilities are a softmax of the scores over this. If not set, it is learnt, given any labels."""
    query: str
    """The template of a query, with budgets in words. The task supplies one that reads whole fields."""
    item: str
    """The same for an item."""

    @field_validator("language")
    @classmethod
    def _is_known(cls, language: str | None) -> str | None:
        if language is not None and language not in LANGUAGES:
            raise ValueError(f"{unknown('language', language, LANGUAGES)} For any other language, use null.")
        return language

    @classmethod
    def defaults(cls, task: Task[Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The task's wording has budgets for the sake of neural models, so they are dropped."""
        templates = {side: without_budgets(task.wording[side]) for side in SIDES if side in task.wording}
        return templates | {"stem": task.stems_words or "language" in given}


class Lexical(Stage[LexicalConfig]):
    """All that it learns is the temperature that turns its scores into probabilities."""

    Config = LexicalConfig
    version = 4
    overfits = False

    def __init__(self, name: str, config: LexicalConfig, task: Task[Any], cache: Path) -> None:
        super().__init__(name, config, task, cache)
        self.index = PerCatalogue(partial(_index, config))  # no label shapes it, so all of its models share it
        self._calibration = PerCatalogue(partial(CalibrationScores, config, self.index))

    def view(self, for_training: bool) -> Self:
        view = super().view(for_training)
        view.index = self.index
        return view

    @property
    def training_sets(self) -> list[str]:
        return [] if self.config.temperature else [TRAIN]

    def without_labels(self) -> LexicalConfig:
        temperature = self.config.temperature or UNLEARNT_TEMPERATURE[self.config.method]
        return self.config.model_copy(update={"temperature": temperature})

    def templates(self) -> Templates:
        return [(Template(self.config.query, "query"), ("query",)), (Template(self.config.item, "item"), ("item",))]

    def check(self, data: RankingSet, folds: pd.Series) -> None:
        if self.config.first_mentions and not (data.ordered and self.config.method == "tfidf"):
            raise UserError("first_mentions needs method=tfidf and a task with ordered pools.")

    def fit(self, job: Job, folder: Path) -> None:
        if self.config.temperature:
            return
        data = RankingSet.concat([_calibration_sample(shard.data, job.size) for shard in job.shards()])
        scores = self._calibration(data).of(data)
        found = scores.find(data.labels["query"], data.labels["item"])
        pairs = scores.pairs.assign(right=np.isin(np.arange(len(scores.pairs)), found))
        pairs = pairs[pairs.groupby("query")["right"].transform("any")]
        sharpness = 1.0
        if len(pairs):
            segments, right = Segments(pairs["query"].to_numpy()), pairs["right"].to_numpy()
            target = right / segments.spread(segments.sum(right))
            sharpness = fit_linear_softmax(pairs[["score"]].to_numpy(), target, np.ones(len(pairs)), segments)[0]
        write_json(folder / "lexical.json", {"temperature": 1 / max(sharpness, 1e-3)})

    def load(self, folder: Path, runtime: Runtime) -> Model:
        temperature = self.config.temperature or read_json(folder / "lexical.json")["temperature"]
        return LexicalModel(self.config, temperature, self.index)


class LexicalModel(Model):
    def __init__(self, config: LexicalConfig, temperature: float, index: PerCatalogue[[], Index] | None = None) -> None:
        self.config, self.temperature = config, temperature
        self.index = index or PerCatalogue(partial(_index, config))

    def prepare(self, data: RankingSet) -> None:
        self.index(data).pool(slice(0, len(data.items)))

    def __call__(self, shard: Shard) -> Scores:
        data = shard.data
        drafts = Template(self.config.query, "query").drafts(data, data.queries.index)
        similarity = self.index(data).against(_texts(self.config, drafts))
        return search(
            data, lambda *rows: torch.from_numpy(similarity(*rows)), self.temperature, self.config.listed(data)
        )


class CalibrationScores:
    """Raw scores of training queries. The folds' samples overlap, and each query is searched only once."""

    def __init__(self, config: LexicalConfig, index: PerCatalogue[[], Index], _: RankingSet) -> None:
        self._model = LexicalModel(config.model_copy(update={"depth": CALIBRATION_DEPTH}), 1, index)
        self._known = Scores.empty()

    def of(self, data: RankingSet) -> Scores:
        if (is_new := ~data.queries.index.isin(self._known.outputs.index)).any():
            self._known = Scores.concat([self._known, self._model(Shard(data.select(is_new)))])
        return self._known.select(data.queries.index)


def _calibration_sample(data: RankingSet, total_queries: int) -> RankingSet:
    affordable = CALIBRATION_PAIRS / len(data.items) if data.shared else np.inf
    return data.select(data.thinned(np.clip(affordable, *CALIBRATION_QUERIES) / total_queries))


def _index(config: LexicalConfig, data: RankingSet) -> Index:
    texts = _texts(config, Template(config.item, "item").drafts(data, items=data.items.index))
    split = simple_words if config.tokenizer == "simple" else unicode_words
    if config.method == "tfidf":
        return CharacterTfidf(texts, config.ngrams, config.first_mentions, split)
    analyze = Analyzer(split, config.language, config.stem)
    return Bm25(texts, analyze, config.k1, config.b) if config.method == "bm25" else Coverage(texts, analyze)


def _texts(config: LexicalConfig, drafts: list[Draft]) -> list[str]:
    return [plain_text(draft, by_spaces=config.tokenizer == "simple") for draft in drafts]
