import re

import bm25s
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from rankstack.core.shard import Shard
from rankstack.stages.common import lexical_indexes, search, term_counts
from rankstack.stages.common.lexical_indexes import Bm25, CharacterTfidf, Coverage
from rankstack.stages.common.words import Analyzer, simple_words, unicode_words
from rankstack.stages.lexical import CALIBRATION_DEPTH, CalibrationScores, LexicalConfig, LexicalModel
from tests.support.building import catalogue_set, key


@pytest.mark.parametrize("ngrams", [(3, 5), (1, 2), (5, 6)])
def test_tfidf_equals_scikit_learns(ngrams):
    items = ["read_csv of the data", "plot the data data", "fit a model 模型 aaaaaa"]
    queries = ["model data 模型", "plot plot read a"]
    peer = TfidfVectorizer(
        analyzer="char_wb", ngram_range=ngrams, sublinear_tf=True, preprocessor=lambda text: re.sub("_", " ", text)
    )
    expected = (peer.fit(items).transform(queries) @ peer.transform(items).T).toarray()
    np.testing.assert_allclose(
        CharacterTfidf(items, ngrams, split=simple_words).against(queries)(slice(2), slice(3)), expected, atol=1e-6
    )


def test_first_mentions_credit_each_word_to_the_item_that_brings_it_in():
    items, queries = ["plot", "plot model", "model plot"], ["plot", "model"]
    every, first = (CharacterTfidf(items, (3, 5), only).against(queries)(slice(2), slice(3)) for only in (False, True))
    assert every[:, 2].all()
    np.testing.assert_array_equal(first, every * np.eye(2, 3))


@pytest.mark.parametrize("method", ["bm25", "tfidf"])
@pytest.mark.parametrize("items", [["adds fractions", "", "rounds decimals"], ["", "?", ""]])
def test_the_match_comes_first_and_empty_text_is_no_trouble(method, items):
    data = catalogue_set(["decimals", "", "the"], items)
    scores = LexicalModel(LexicalConfig(kind="lexical", method=method, query="{text}", item="{name}"), 1)(Shard(data))
    assert scores.segments.sum(scores.pairs["probability"].to_numpy()) == pytest.approx(1)
    matches = scores.pairs[scores.pairs["score"] > 0][["query", "item"]].to_numpy().tolist()
    assert matches == ([[key(data, "q0"), key(data, "i2")]] if items[0] else [])


def test_search_by_blocks_is_exact(monkeypatch):
    monkeypatch.setattr(search, "SCORES_A_BLOCK", 100)
    torch.manual_seed(0)
    queries, items = torch.randn(7, 4), torch.randn(40, 4)
    scores = search.search_vectors(catalogue_set([""] * 7, [""] * 40), queries, items, 0.5, 5)
    best = (queries @ items.T / 0.5).softmax(1).topk(5)
    pd.testing.assert_series_equal(scores.pairs["item"], pd.Series(best.indices.flatten(), name="item", dtype="int32"))
    np.testing.assert_allclose(scores.pairs["probability"], best.values.flatten(), rtol=1e-5)
    np.testing.assert_allclose(scores.outputs["rest"], 1 - best.values.sum(1), atol=1e-5)


def test_coverage_is_the_share_of_an_items_words_by_their_rarity_in_its_own_pool():
    index = Coverage(["red fox", "red red hen", "", "fox"], Analyzer(unicode_words, "english", stem=True))
    similarity = index.against(["the foxes and a fox, red or blue", "hen", ""])
    red, rare = np.log(4 / 2), np.log(4 / 1)
    whole = 1 + red + rare
    expected = [[(red + rare) / whole, red / whole, 0], [0, rare / whole, 0], [0, 0, 0]]
    np.testing.assert_allclose(similarity(slice(0, 3), slice(0, 3)), expected, rtol=1e-6)
    np.testing.assert_allclose(similarity(slice(0, 1), slice(3, 4)), [[np.log(2) / (1 + np.log(2))]], rtol=1e-6)


TEXTS = ["Red foxes,\tred-hens", "", "the", " ΟΔΟΣ  naïve ﬁsh\n", "東京タワー fox", "a hen\u00a0and a fish_cake", "fox"]


@pytest.mark.parametrize("words_a_block", [3, 1000])
def test_bm25_equals_the_bm25s_librarys(monkeypatch, words_a_block):
    monkeypatch.setattr(lexical_indexes, "WORDS_A_BLOCK", words_a_block)
    analyze, queries = Analyzer(unicode_words, "english", stem=True), ["fox fox hen owl", "東京 οδος fish"]
    reference = bm25s.BM25(k1=1.2, b=0.75)
    reference.index([words or ["_"] for words in analyze(TEXTS[1:])], show_progress=False)
    found = Bm25(TEXTS, analyze, 1.2, 0.75).against(queries)(slice(0, 2), slice(1, len(TEXTS)))
    np.testing.assert_allclose(found, [reference.get_scores(words) for words in analyze(queries)], rtol=1e-5)


@pytest.mark.parametrize("first_mentions", [False, True])
def test_tfidf_is_the_same_in_blocks(monkeypatch, first_mentions):
    def cosines():
        return CharacterTfidf(TEXTS, (3, 5), first_mentions).against(TEXTS)(*[slice(0, len(TEXTS))] * 2)

    whole = cosines()
    monkeypatch.setattr(lexical_indexes, "WORDS_A_BLOCK", 3)
    monkeypatch.setattr(term_counts, "WORDS_AT_ONCE", 2)
    np.testing.assert_array_equal(cosines(), whole)


@pytest.mark.parametrize("texts", [[""], ["!", "?"]])
def test_texts_without_words_score_0(texts):
    analyze, rows = Analyzer(unicode_words, "english", stem=True), slice(0, len(texts))
    for index in (Bm25(texts, analyze, 1.2, 0.75), Coverage(texts, analyze), CharacterTfidf(texts, (3, 5))):
        assert index.against(texts)(rows, rows).tolist() == [[0] * len(texts)] * len(texts)


def test_folds_calibrate_as_they_would_alone_and_search_each_query_once(run, monkeypatch):
    stages = {"words": {"kind": "lexical", "method": "bm25"}}
    searched, real = [], LexicalModel.__call__

    def counted(model, shard):
        if model.config.depth == CALIBRATION_DEPTH:
            searched.extend(shard.data.queries.index)
        return real(model, shard)

    monkeypatch.setattr(LexicalModel, "__call__", counted)
    shared = run(stages, "split.holdout=false")
    assert len(searched) == len(set(searched)) > 0
    monkeypatch.setattr(CalibrationScores, "of", lambda self, data: self._model(Shard(data)))
    alone = run(stages, "split.holdout=false", "cache=other", "output=alone")
    for name in ("validation", "test"):
        pd.testing.assert_frame_equal(
            *(pd.read_parquet(each.folder / "scores/words" / name) for each in (shared, alone))
        )
