"""Indexes that score queries against the items of one pool by the terms that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from rankstack.core.arrays import Array, chunks
from rankstack.stages.common.term_counts import TermCounts, count_ngrams, count_words
from rankstack.stages.common.words import Analyzer, Splitter, unicode_words

WORDS_A_BLOCK = 2**17  # of items that are weighted at once, which bounds the memory beyond the postings' own

Similarity = Callable[[slice, slice], Array]


class Pool(NamedTuple):
    rows: slice
    terms: pd.Index  # the numbers of those that its items have
    idf: Array  # of each, and last of any other term
    postings: list[csr_array]  # [terms + 1, items], for each block of items


class Index(ABC):
    """A score is the dot product of a query's term weights with an item's. Statistics come from the query's pool."""

    first_mentions = False

    def __init__(self, items: list[str]) -> None:
        self.items = self.count(items)
        self._pool: Pool | None = None

    @abstractmethod
    def count(self, texts: list[str]) -> TermCounts: ...

    @abstractmethod
    def idf(self, frequencies: Array, item_count: int) -> Array: ...

    @abstractmethod
    def item_weights(self, counts: csr_array, idf: Array, mean_length: float) -> Array:
        """For each entry of `counts`, as `idf` is. The pool's items have this `mean_length` in words."""

    @abstractmethod
    def query_weights(self, counts: csr_array, idf: Array) -> Array: ...

    def against(self, queries: list[str]) -> Similarity:
        asked = self.count(queries)
        all_counts, as_items_term = asked.of(slice(None)).sorted_indices(), self.items.terms.get_indexer(asked.terms)

        def similarity(rows: slice, item_rows: slice) -> Array:
            pool, counts = self.pool(item_rows), all_counts[rows]
            columns = pool.terms.get_indexer(as_items_term[counts.indices]) % len(pool.idf)
            weights = _like(counts, self.query_weights(counts, pool.idf[columns]), columns, len(pool.idf))
            return np.hstack([(weights @ block).toarray() for block in pool.postings])

        return similarity

    def pool(self, rows: slice) -> Pool:
        """The last one is kept, since a catalogue is the same for every query."""
        if not (self._pool and self._pool.rows == rows):
            self._pool = self._indexed(rows)
        return self._pool

    def _indexed(self, rows: slice) -> Pool:
        items = self.items._replace(words=self.items.words[rows])
        lengths = items.words.sum(1).clip(1)
        blocks = list(map(items.of, chunks(lengths, WORDS_A_BLOCK)))
        terms = pd.Index(pd.unique(np.concatenate([pd.unique(block.indices) for block in blocks])))
        frequencies = np.zeros(len(terms) + 1, int)
        for number, block in enumerate(blocks):
            blocks[number] = _like(block, block.data, terms.get_indexer(block.indices), len(frequencies))
            frequencies += np.bincount(blocks[number].indices, minlength=len(frequencies))
        idf, mentioned = self.idf(frequencies, len(lengths)).astype(np.float32), np.zeros(len(frequencies), bool)
        for number, block in enumerate(blocks):
            block.data = self.item_weights(block, idf[block.indices], float(lengths.mean())).astype(np.float32)
            if self.first_mentions:
                block.data[mentioned[block.indices] | pd.Index(block.indices).duplicated()] = 0
                mentioned[block.indices] = True
            blocks[number] = block.T.tocsr()
        return Pool(rows, terms, idf, blocks)


class WordIndex(Index):
    def __init__(self, items: list[str], analyze: Analyzer) -> None:
        self.analyze = analyze
        super().__init__(items)

    def count(self, texts: list[str]) -> TermCounts:
        return count_words(texts, self.analyze)


class Bm25(WordIndex):
    """As Lucene defines it."""

    def __init__(self, items: list[str], analyze: Analyzer, k1: float, b: float) -> None:
        super().__init__(items, analyze)
        self.k1, self.b = k1, b

    def idf(self, frequencies: Array, item_count: int) -> Array:
        return np.asarray(np.log1p((item_count - frequencies + 0.5) / (frequencies + 0.5)))

    def item_weights(self, counts: csr_array, idf: Array, mean_length: float) -> Array:
        saturation = self.k1 * (1 - self.b + self.b * _row_sums(counts, counts.data) / mean_length)
        return np.asarray(idf * counts.data / (counts.data + saturation))

    def query_weights(self, counts: csr_array, idf: Array) -> Array:
        return np.asarray(counts.data)


class Coverage(WordIndex):
    """The share of an item's words that the query has, each weighted by its inverse document frequency."""

    def idf(self, frequencies: Array, item_count: int) -> Array:
        return np.asarray(np.log((1 + item_count) / frequencies.clip(1)))

    def item_weights(self, counts: csr_array, idf: Array, mean_length: float) -> Array:
        """Some weight is held back, so that an item of one rare word counts for more than one of a common word."""
        return np.asarray(idf / (1 + _row_sums(counts, idf)))

    def query_weights(self, counts: csr_array, idf: Array) -> Array:
        return np.ones_like(idf)


class CharacterTfidf(Index):
    """Cosines of sublinear TF-IDF, as scikit-learn defines it."""

    def __init__(
        self, items: list[str], ngrams: tuple[int, int], first_mentions: bool = False, split: Splitter = unicode_words
    ) -> None:
        self.ngrams, self.first_mentions, self.split = ngrams, first_mentions, split
        super().__init__(items)

    def count(self, texts: list[str]) -> TermCounts:
        return count_ngrams(count_words(texts, lambda runs: list(map(self.split, runs))), *sorted(self.ngrams))

    def idf(self, frequencies: Array, item_count: int) -> Array:
        return np.asarray(np.log((1 + item_count) / (1 + frequencies)) + 1)

    def item_weights(self, counts: csr_array, idf: Array, mean_length: float) -> Array:
        return self.query_weights(counts, idf)

    def query_weights(self, counts: csr_array, idf: Array) -> Array:
        weights = (1 + np.log(counts.data)) * idf
        return np.asarray(weights / np.sqrt(_row_sums(counts, weights**2)))


def _row_sums(counts: csr_array, values: Array) -> Array:
    """For each entry, the sum of the values in its row."""
    rows = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    return np.asarray(np.bincount(rows, values)[rows])


def _like(counts: csr_array, values: Array, columns: Array, width: int) -> csr_array:
    """The same rows, with other values and columns."""
    parts = (values.astype(np.float32, copy=False), columns.astype(counts.indptr.dtype), counts.indptr)
    return csr_array(parts, (counts.shape[0], width))
