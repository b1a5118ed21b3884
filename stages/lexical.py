"""Ranks by shared words (BM25) or shared character n-grams (TF-IDF)."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveInt

from rankstack.backbones.runtime import Runtime
from rankstack.core.arrays import Runs
from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.core.templates import Template, plain_text
from rankstack.stages.base import TRAIN, Final, Job, Model, RecallConfig, Stage
from rankstack.stages.search import PerCatalogue, search
from rankstack.stages.terms import Bm25, CharacterTfidf
from rankstack.trainers.gbdt import fit_linear_softmax

CALIBRATION_QUERIES = 1000
CALIBRATION_DEPTH = 1000


class LexicalConfig(RecallConfig):
    final: Annotated[Final, Affects.NOTHING] = "refit"
    method: Literal["bm25", "tfidf"] = "tfidf"
    """Term statistics come from the query's own pool."""
    ngrams: tuple[PositiveInt, PositiveInt] = (3, 5)
    """The shortest and longest character n-gram, for `tfidf`."""
    first_mentions: bool = False
    """For `tfidf` in an ordered pool: an n-gram counts only in the first item that has it."""
    query: str
    """The template of a query, with budgets in words. The task supplies one."""
    item: str
    """The same for an item."""


class Lexical(Stage[LexicalConfig]):
    """All that it learns is the temperature that turns its scores into probabilities."""

    Config = LexicalConfig
    version = 2

    @property
    def training_sets(self) -> list[str]:
        return [TRAIN]

    def templates(self) -> list[tuple[Template, tuple[Side, ...]]]:
        return [(Template(self.config.query, "query"), ("query",)), (Template(self.config.item, "item"), ("item",))]

    def check(self, data: RankingSet, folds: pd.Series) -> None:
        if self.config.first_mentions and not (data.ordered and self.config.method == "tfidf"):
            raise UserError("first_mentions needs method=tfidf and a task with ordered pools.")

    def fit(self, job: Job, folder: Path) -> None:
        share = CALIBRATION_QUERIES / job.size
        data = RankingSet.concat([shard.data.select(shard.data.thinned(share)) for shard in job.shards()])
        scores = Matcher(self.config.model_copy(update={"depth": CALIBRATION_DEPTH}), 1)(Shard(data))
        found = scores.find(data.labels["query"], data.labels["item"])
        pairs = scores.pairs.assign(right=np.isin(np.arange(len(scores.pairs)), found))
        pairs = pairs[pairs.groupby("query")["right"].transform("any")]
        sharpness = 1.0
        if len(pairs):
            runs, right = Runs(pairs["query"].to_numpy()), pairs["right"].to_numpy()
            target = right / runs.spread(runs.sum(right))
            sharpness = fit_linear_softmax(pairs[["score"]].to_numpy(), target, np.ones(len(pairs)), runs)[0]
        write_json(folder / "lexical.json", {"temperature": 1 / max(sharpness, 1e-3)})

    def load(self, folder: Path, runtime: Runtime) -> Model:
        return Matcher(self.config, read_json(folder / "lexical.json")["temperature"])


class Matcher(Model):
    def __init__(self, config: LexicalConfig, temperature: float) -> None:
        self.config, self.temperature = config, temperature
        self.index = PerCatalogue(self._index)

    def __call__(self, shard: Shard) -> Scores:
        data = shard.data
        drafts = Template(self.config.query, "query").drafts(data, data.queries.index)
        similarity = self.index(data).against(list(map(plain_text, drafts)))
        return search(
            data,
            lambda *rows: torch.tensor(similarity(*rows), dtype=torch.float32),
            self.temperature,
            self.config.listed(data),
        )

    def _index(self, data: RankingSet) -> Bm25 | CharacterTfidf:
        config = self.config
        texts = list(map(plain_text, Template(config.item, "item").drafts(data, items=data.items.index)))
        return Bm25(texts) if config.method == "bm25" else CharacterTfidf(texts, config.ngrams, config.first_mentions)
