"""Splits text in any script into the words that a lexical stage matches."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache

import regex
import Stemmer

from rankstack.core.templates import UNSPACED

Splitter = Callable[[str], list[str]]

UNSTEMMED = ("burmese", "chinese", "japanese", "khmer", "korean", "lao", "thai", "vietnamese")
LANGUAGES = (*Stemmer.algorithms(), *UNSTEMMED)

ALPHANUMERIC = re.compile(r"[^\W_]+")  # snake_case names count as their words
PAIRED = rf"[{UNSPACED}\p{{Hangul}}]"  # Korean has spaces, but joins particles to its words
CHARACTER = rf"{PAIRED}\p{{M}}*+"
WORD = regex.compile(rf"[[\p{{L}}\p{{N}}]--{PAIRED}][[\p{{L}}\p{{N}}\p{{M}}]--{PAIRED}]*|{CHARACTER}", regex.V1)
BIGRAM = regex.compile(CHARACTER * 2, regex.V1)
OPTIONAL = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}--\u200b]"  # soft hyphens and joiners; a zero-width space parts words
    r"|[\p{Mn}&&[\p{scx=Arabic}\p{Hebrew}]]|\u0640"  # vowel points and the tatweel, which queries seldom have
    r"|(?<=i)\u0307",  # the dot that folding leaves of a Turkish capital I
    regex.V1,
)


def simple_words(text: str) -> list[str]:
    return ALPHANUMERIC.findall(text.lower())


def unicode_words(text: str) -> list[str]:
    """Folded words. Unspaced text gives its characters and their pairs, as Lucene's CJK bigram filter can."""
    if text.isascii():  # the same words, sooner
        return simple_words(text)
    text = _fold(text)
    words: list[str] = WORD.findall(text) + BIGRAM.findall(text, overlapped=True)
    return words


def _fold(text: str) -> str:
    text = unicodedata.normalize("NFKC", text.replace("™", " "))  # or it would join its word as TM
    return unicodedata.normalize("NFKC", OPTIONAL.sub("", text.casefold()))


class Analyzer:
    """Splits a text, drops the language's stop words, and stems the rest."""

    def __init__(self, split: Splitter, language: str | None, stem: bool) -> None:
        self._split, self._turkish = split, language == "turkish"
        self._stop_words = set(map(_fold, _stop_words(language)))
        self._stem = Stemmer.Stemmer(language).stemWord if stem and language in Stemmer.algorithms() else str

    def __call__(self, texts: list[str]) -> list[list[str]]:
        stem = cache(self._stem)  # it also makes equal words share one string
        if self._turkish:  # the one language in which I is not the capital of i
            texts = [text.replace("I", "\u0131") for text in texts]
        return [[stem(word) for word in self._split(text) if word not in self._stop_words] for text in texts]


def _stop_words(language: str | None) -> tuple[str, ...]:
    from bm25s import stopwords

    if language is None or language in UNSTEMMED:  # their lists hold whole words, which bigrams aren't
        return ()
    return getattr(stopwords, "STOPWORDS_EN" if language == "english" else f"STOPWORDS_{language.upper()}", ())
