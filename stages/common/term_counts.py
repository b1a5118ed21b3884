"""Counts the terms of many texts, as sparse matrices. Python sees each distinct word once, and no text."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from rankstack.core.arrays import Array

HASH_BITS = 30
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # Knuth's multiplier, which stirs the high bits well
WORDS_AT_ONCE = 2**16


class TermCounts(NamedTuple):
    words: csr_array  # [texts, distinct words]
    terms: pd.Index  # ascending, so that sums, and with them ties, don't depend on which other texts are here
    terms_of_words: csr_array | None = None  # [distinct words, terms], unless the words are the terms

    def of(self, rows: slice) -> csr_array:
        """[texts, terms]."""
        return self.words[rows] if self.terms_of_words is None else self.words[rows] @ self.terms_of_words


def count_words(texts: list[str], analyze: Callable[[list[str]], list[list[str]]]) -> TermCounts:
    """No word holds a space, so `analyze` needs to see only the distinct runs of text between spaces."""
    split = pc.ascii_split_whitespace(pa.array(texts, pa.large_string()))
    runs = split.flatten().dictionary_encode()
    words = analyze(runs.dictionary.to_pylist())
    columns, vocabulary = pd.factorize(np.fromiter(chain.from_iterable(words), object), sort=True)
    runs_of_texts = _ones(runs.indices.to_numpy(), split.offsets.to_numpy(), len(words))
    words_of_runs = _ones(columns, np.cumsum([0, *map(len, words)]), len(vocabulary))
    return TermCounts(runs_of_texts @ words_of_runs, pd.Index(vocabulary, object))


def count_ngrams(counts: TermCounts, shortest: int, longest: int) -> TermCounts:
    """From the counts of words, those of their hashed character n-grams."""
    words, sizes, hashes = counts.terms.to_numpy(), [np.zeros(1, int)], [np.empty(0, np.int32)]
    for start in range(0, len(words), WORDS_AT_ONCE):
        owners, own_hashes = _hashed_ngrams(words[start : start + WORDS_AT_ONCE], shortest, longest)
        sizes.append(np.bincount(owners))
        hashes.append(own_hashes[np.argsort(owners, kind="stable")])
    terms = pd.Index(np.unique(np.concatenate(list(map(pd.unique, hashes)))))
    columns = np.concatenate([terms.get_indexer(each).astype(np.int32) for each in hashes])
    return TermCounts(counts.words, terms, _ones(columns, np.concatenate(sizes).cumsum(), len(terms)))


def _ones(columns: Array, bounds: Array, width: int) -> csr_array:
    """A column that a row lists twice counts twice. Indices are narrow, or scipy would keep all products' wide."""
    narrow: Any = np.int32 if len(columns) < 2**31 else np.int64
    parts = (np.ones(len(columns), np.float32), columns.astype(narrow), bounds.astype(narrow))
    return csr_array(parts, (len(bounds) - 1, width))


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
