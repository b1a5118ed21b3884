"""Templates turn fields into model input.

    {question}        a field
    {question:128}    at most its first 128 tokens; `:-128` keeps the last
    {code:30+10}      its first 30 tokens and its last 10
    {code[-1]:25}     the field of the previous item in an ordered pool; empty past either end
    {item.text}       the side spelt out, where queries and items have a field of the same name
    {{ and }}         braces

A field's value is only ever copied into the text, never parsed.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice, repeat
from string import Formatter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import regex

from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError, unknown

UNLIMITED = 1 << 30
SLOT = re.compile(r"(?:(query|item)\.)?([^\W\d]\w*)(?:\[([+-]?\d+)\])?:(?:(-?[1-9]\d*)|([1-9]\d*)\+([1-9]\d*))?")
# The letters of scripts that put no space between words: Chinese, Japanese, and Thai, Lao, Khmer and their kin.
UNSPACED = r"[[\p{L}\p{Nl}]&&[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Line_Break=Complex_Context}]]"
BUDGET_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|[^\s{UNSPACED}]+", regex.V1)


class Piece(NamedTuple):
    """A run of text and its token budget. Fixed wording has none, and is never cut."""

    text: str
    budget: int | None = None  # if negative, the end is kept
    tail: int = 0  # how much of a positive budget goes to the end


Draft = list[Piece]


@dataclass(frozen=True)
class Slot:
    side: Any  # a Side, or None where the template leaves it to be found
    field: str
    offset: int
    budget: int
    tail: int


class Template:
    def __init__(self, text: str, side: Side) -> None:
        """`side` is where a field is looked for first."""
        self.side = side
        self.parts: list[Piece | Slot] = []
        try:
            parsed = list(Formatter().parse(text))
        except ValueError:
            raise UserError(f"template {text!r} has an unmatched brace. Write a plain one twice: {{{{.") from None
        for wording, name, budget, _ in parsed:
            if wording:
                self.parts.append(Piece(wording))
            if name is not None:
                if not (slot := SLOT.fullmatch(f"{name}:{budget}")):
                    raise UserError(f"template {text!r}: expected {{field}}, {{field:64}} or {{field[-1]:64}}.")
                offset, tokens, head, tail = (int(each or 0) for each in slot.groups()[2:])
                self.parts.append(Slot(slot[1], slot[2], offset, tokens or head + tail or UNLIMITED, tail))

    @property
    def slots(self) -> list[Slot]:
        return [part for part in self.parts if isinstance(part, Slot)]

    def check(self, fields: Mapping[Side, Collection[str]], ordered: bool) -> None:
        """Refuse a field that isn't among `fields`, which holds the sides that this template may read."""
        for slot in self.slots:
            side = self._side_of(slot, fields)
            if slot.field not in fields.get(side, ()):
                raise unknown(f"{side} field", slot.field, {name for names in fields.values() for name in names})
            if slot.offset and not (ordered and side == "item"):
                raise UserError(f"{{{slot.field}[{slot.offset}]}}: only items of an ordered pool have neighbours.")

    def drafts(self, data: RankingSet, queries: Any = None, items: Any = None) -> list[Draft]:
        """One draft for each query key, item key, or pair of both."""
        keys: dict[Side, Any] = {"query": queries, "item": items}
        fields = {side: data.table(side).columns for side in keys if keys[side] is not None}
        count = len(items if queries is None else queries)
        columns: list[Any] = []
        for part in self.parts:
            if isinstance(part, Piece):
                columns.append(repeat(part, count))
            else:
                side = self._side_of(part, fields)
                values = _values(data, side, part, keys[side])
                columns.append(map(Piece, values, repeat(part.budget), repeat(part.tail)))
        return list(map(list, zip(*columns, strict=True))) if columns else [[] for _ in range(count)]

    def own_drafts(self, data: RankingSet, keys: Any) -> list[Draft]:
        """For keys of the template's own side."""
        return self.drafts(data, queries=keys) if self.side == "query" else self.drafts(data, items=keys)

    def distinct_drafts(self, data: RankingSet, keys: Any) -> tuple[list[Draft], Array]:
        """For keys of the template's own side: their distinct drafts, and which one each key has."""
        rows, distinct_keys = pd.factorize(np.asarray(keys))
        copies, drafts = pd.factorize(pd.Series(map(tuple, self.own_drafts(data, distinct_keys)), dtype=object))
        return list(map(list, drafts)), copies[rows]

    def _side_of(self, slot: Slot, fields: Mapping[Side, Collection[str]]) -> Side:
        having = [side for side in (self.side, *fields) if slot.field in fields.get(side, ())]
        side: Side = slot.side or (having[0] if having else self.side)
        return side


def _values(data: RankingSet, side: Side, slot: Slot, keys: Any) -> list[str]:
    keys, inside = np.asarray(keys), np.ones(len(keys), bool)
    if slot.offset:
        place, count = data.places(keys)
        inside = (place + slot.offset >= 0) & (place + slot.offset < count)
        keys = np.where(inside, keys + slot.offset, keys)
    values = data.column(side, slot.field, keys).astype(object)
    return list(map(str, np.where(inside & pd.notna(values), values, "")))


def without_budgets(text: str) -> str:
    """The template with each of its fields whole."""
    return re.sub(r"(\{\{|\}\})|(\{[^{}:]*):-?\d+(?:\+\d+)?\}", lambda found: found[1] or found[2] + "}", text)


def plain_text(draft: Draft, by_spaces: bool = False) -> str:
    """The draft's text where there is no tokenizer, so that budgets count words.

    Each character of an unspaced script counts as one, unless `by_spaces`.
    """

    def cut(text: str, budget: int | None, tail: int) -> str:
        if budget is None or len(text) <= abs(budget):
            return text
        keep = _cut_at_spaces if by_spaces or text.isascii() else _cut_in_any_script
        kept = keep(text, budget)
        return f"{keep(text, budget - tail)} {keep(text, -tail)}" if tail and kept != text else kept

    return "".join([cut(*piece) for piece in draft])


def _cut_at_spaces(text: str, budget: int) -> str:
    if budget > 0:
        words = text.split(maxsplit=budget)
        return text.removesuffix(words[-1]).rstrip() if len(words) > budget else text
    words = text.rsplit(maxsplit=-budget)
    return text.removeprefix(words[0]).lstrip() if len(words) > -budget else text


def _cut_in_any_script(text: str, budget: int) -> str:
    words = list(islice(BUDGET_WORD.finditer(text), budget + 1 if budget > 0 else None))
    if len(words) <= abs(budget):
        return text
    return text[: words[budget - 1].end()] if budget > 0 else text[words[budget].start() :]
