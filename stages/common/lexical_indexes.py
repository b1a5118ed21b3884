"""Indexes that score queries against the items of one pool by the terms that they share."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array
from rankstack.stages.common.words import Analyzer, Splitter, unicode_words

HASH_BITS = 30
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # Knuth's multiplier, which stirs the high bits well

Similarity = Callable[[slice, slice], Array]


class Bm25:
    def __init__(self, items: list[str], analyze: Analyzer, k1: float, b: float) -> None:
        self.analyze, self.k1, self.b = analyze, k1, b
        self.items = analyze(items)
        self.pool_index = lru_cache(1)(self._index)

    def against(self, queries: list[str]) -> Similarity:
        words = self.analyze(queries)

        def similarity(rows: slice, pool: slice) -> Array:
            index = self.pool_index(pool.start, pool.stop)
            return np.stack([index.get_scores(query or [" "]) for query in words[rows]])

        return similarity

    def _index(self, start: int, stop: int) -> Any:
        import bm25s

        index = bm25s.BM25(k1=self.k1, b=self.b)
        # bm25s can't index a pool without words, and no query holds this one.
        index.index([words or ["_"] for words in self.items[start:stop]], show_progress=False)
        return index


class Coverage:
    """The share of an item's words that the query has, each weighted by its inverse document frequency."""

    def __init__(self, items: list[str], analyze: Analyzer) -> None:
        from sklearn.feature_extraction.text import CountVectorizer

        self.analyze, self.vectorizer = analyze, CountVectorizer(analyzer=list, binary=True, dtype=np.float32)
        self.items = self.vectorizer.fit_transform([*analyze(items), ["_"]])[:-1]  # it refuses to have no words
        self.pool_shares = lru_cache(1)(self._shares)

    def against(self, queries: list[str]) -> Similarity:
        words = self.vectorizer.transform(self.analyze(queries))
        return lambda rows, pool: (words[rows] @ self.pool_shares(pool.start, pool.stop)).toarray()

    def _shares(self, start: int, stop: int) -> Any:
        """Each word's share of each item: [words, items]. Some weight is held back, so that a rare word counts more."""
        items = self.items[start:stop]
        _, words, frequencies = np.unique(items.indices, return_inverse=True, return_counts=True)
        items.data = np.log((1 + stop - start) / frequencies[words]).astype(np.float32)
        return items.multiply(1 / (1 + np.asarray(items.sum(1)))).T.tocsr()


class CharacterTfidf:
    def __init__(
        self, items: list[str], ngrams: tuple[int, int], first_mentions: bool = False, split: Splitter = unicode_words
    ) -> None:
        self.ngrams, self.split = ngrams, split
        self.items = self._counts(items)
        self.pool_index = lru_cache(1)(lambda start, stop: _TfidfIndex(self.items[start:stop], first_mentions))

    def against(self, queries: list[str]) -> Similarity:
        counts = self._counts(queries)
        return lambda rows, pool: self.pool_index(pool.start, pool.stop).cosines(counts[rows])

    def _counts(self, texts: list[str]) -> Any:
        """Each distinct word is cut into n-grams once, which is many times faster than cutting each text."""
        from scipy.sparse import csr_array
        from sklearn.feature_extraction.text import CountVectorizer

        vectorizer = CountVectorizer(analyzer=self.split, dtype=np.float32)
        # Sorted, so that sums, and with them ties, don't depend on which other texts are here.
        words = vectorizer.fit_transform([*texts, "nonempty"])[:-1].sorted_indices()
        owners, hashes = _hashed_ngrams(vectorizer.get_feature_names_out(), *sorted(self.ngrams))
        terms, columns = np.unique(hashes, return_inverse=True)  # a narrow table multiplies faster
        counts = words @ csr_array((np.ones(len(owners), np.float32), (owners, columns)), (words.shape[1], len(terms)))
        return csr_array((counts.data, terms[counts.indices], counts.indptr), (len(texts), 2**HASH_BITS))


def _hashed_ngrams(words: Array, shortest: int, longest: int) -> tuple[Array, Array]:
    """Each n-gram of scikit-learn's `char_wb`, as its word's number and a hash. All words are cut at once."""
    characters = np.frombuffer(f" {'  '.join(words)} ".encode("utf-32-le"), np.uint32)
    sizes = np.fromiter(map(len, words), int) + 2
    owners = np.repeat(np.arange(len(words), dtype=np.int32), sizes)
    starts, hashes, found = np.arange(len(characters)), np.zeros(len(characters), np.uint64), []
    room = np.repeat(sizes.cumsum(), sizes) - starts
    for size in range(1, longest + 1):
        fits = room[starts] >= size
        starts = starts[fits]
        hashes = (hashes[fits] + characters[starts + size - 1]) * GOLDEN_RATIO
        kept = (size >= shortest) | (sizes[owners[starts]] == size)  # a short word counts once, whole
        found.append((owners[starts[kept]], (hashes[kept] >> np.uint64(64 - HASH_BITS)).astype(np.int32)))
    owners, hashes = map(np.concatenate, zip(*found, strict=True))
    return owners, hashes


class _TfidfIndex:
    """Sublinear TF-IDF, as scikit-learn defines it, with document frequencies from the items."""

    def __init__(self, items: Any, first_mentions: bool) -> None:
        columns, terms = pd.factorize(items.indices)
        self.terms = pd.Index(terms)
        frequency = np.bincount(columns, minlength=len(terms) + 1)  # the last is for terms that only queries have
        self.idf = (np.log((1 + items.shape[0]) / (1 + frequency)) + 1).astype(np.float32)
        item_rows = self._unit_rows(items, columns)
        if first_mentions:
            item_rows.data[pd.Index(item_rows.indices).duplicated()] = 0
        self.postings = item_rows.T.tocsr()

    def cosines(self, queries: Any) -> Array:
        columns = self.terms.get_indexer(queries.indices) % len(self.idf)
        return np.asarray((self._unit_rows(queries, columns) @ self.postings).toarray())

    def _unit_rows(self, counts: Any, columns: Array) -> Any:
        from scipy.sparse import csr_array

        weights = (1 + np.log(counts.data)) * self.idf[columns]
        rows = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
        weights /= np.sqrt(np.bincount(rows, weights**2))[rows]
        return csr_array((weights, columns, counts.indptr), shape=(counts.shape[0], len(self.idf)))
