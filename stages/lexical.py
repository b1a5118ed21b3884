"""Ranks by shared words (BM25) or shared character n-grams (TF-IDF)."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveInt

from rankstack.backbones.runtime import Runtime
from rankstack.core.arrays import Array, Runs
from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.core.templates import Template, plain_text
from rankstack.stages.base import TRAIN, Final, Job, Model, RecallConfig, Stage
from rankstack.stages.search import PerCatalogue, search
from rankstack.trainers.gbdt import fit_linear_softmax

WORD = r"[^\W_]+"  # snake_case names count as their words
CALIBRATION_QUERIES = 1000
CALIBRATION_DEPTH = 1000

Similarity = Callable[[slice, slice], Array]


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

    def _index(self, data: RankingSet) -> "Bm25 | CharacterTfidf":
        config = self.config
        texts = list(map(plain_text, Template(config.item, "item").drafts(data, items=data.items.index)))
        return Bm25(texts) if config.method == "bm25" else CharacterTfidf(texts, config.ngrams, config.first_mentions)


class Bm25:
    def __init__(self, items: list[str]) -> None:
        self.items = self._words(items)
        self.pool_index = lru_cache(1)(self._index)

    def against(self, queries: list[str]) -> Similarity:
        words = self._words(queries)

        def similarity(rows: slice, pool: slice) -> Array:
            index = self.pool_index(pool.start, pool.stop)
            return np.stack([index.get_scores(query or [" "]) for query in words[rows]])

        return similarity

    def _index(self, start: int, stop: int) -> Any:
        import bm25s

        index = bm25s.BM25()
        # bm25s can't index a pool without words, and no query holds this one.
        index.index([words or ["_"] for words in self.items[start:stop]], show_progress=False)
        return index

    @staticmethod
    def _words(texts: list[str]) -> list[list[str]]:
        import bm25s

        return list(bm25s.tokenize(texts, token_pattern=WORD, return_ids=False, show_progress=False, allow_empty=True))


class CharacterTfidf:
    def __init__(self, items: list[str], ngrams: tuple[int, int], first_mentions: bool = False) -> None:
        self.ngrams, self.first_mentions = ngrams, first_mentions
        self.items = self._counts(items)

    def against(self, queries: list[str]) -> Similarity:
        counts = self._counts(queries)
        return lambda rows, pool: _cosines(counts[rows], self.items[pool], self.first_mentions)

    def _counts(self, texts: list[str]) -> Any:
        """Each distinct word is cut into n-grams once, which is many times faster than cutting each text."""
        from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer

        words = CountVectorizer(token_pattern=WORD, dtype=np.float32)
        word_counts = words.fit_transform([*texts, "nonempty"])[:-1]
        ngrams = HashingVectorizer(
            analyzer="char_wb",
            ngram_range=tuple(sorted(self.ngrams)),
            n_features=2**22,
            norm=None,
            alternate_sign=False,
            dtype=np.float32,
        )
        # Sorted, so that sums, and with them ties, don't depend on which other texts are here.
        return (word_counts @ ngrams.transform(words.get_feature_names_out())).sorted_indices()


def _cosines(queries: Any, items: Any, first_mentions: bool) -> Array:
    """Sublinear TF-IDF cosines, as scikit-learn defines them, with document frequencies from the items."""
    from scipy.sparse import csr_array

    terms, columns = np.unique(np.r_[queries.indices, items.indices], return_inverse=True)
    frequency = np.bincount(columns[queries.nnz :], minlength=len(terms))
    idf = (np.log((1 + items.shape[0]) / (1 + frequency)) + 1).astype(np.float32)

    def unit_rows(counts: Any, own_columns: Array) -> Any:
        weights = (1 + np.log(counts.data)) * idf[own_columns]
        rows = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        weights /= np.sqrt(np.bincount(rows, weights**2))[rows]
        return csr_array((weights, own_columns, counts.indptr), shape=(counts.shape[0], len(terms)))

    query_rows, item_rows = unit_rows(queries, columns[: queries.nnz]), unit_rows(items, columns[queries.nnz :])
    if first_mentions:
        item_rows.data[pd.Index(item_rows.indices).duplicated()] = 0
    return np.asarray((query_rows @ item_rows.T).toarray())
