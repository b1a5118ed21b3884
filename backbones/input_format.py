"""`InputFormat`: how much of a text a model can read, and the passages in which it can read the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from rankstack.backbones.tokenizer import CHARACTERS_A_TOKEN, Tokenizer, Tokens
from rankstack.core.arrays import Array, Segments
from rankstack.core.templates import Draft, Piece

OVERLAP = 1 / 4  # of a passage with the next, so that a sentence on the border is whole in one of them


class Overflow(NamedTuple):
    """The field of a draft that loses the most tokens."""

    place: int
    spans: list[tuple[int, int]]  # each token's characters
    room: int  # how many tokens fit

    @property
    def starts(self) -> list[int]:
        """The first token of each passage that it would take to read it all."""
        last = len(self.spans) - self.room
        return [*range(0, last, self.room - int(OVERLAP * self.room)), last]


@dataclass(frozen=True)
class InputFormat:
    """Its methods take what `tokenise` does, and concern the last of those texts."""

    tokenizer: Tokenizer
    tokenise: Callable[..., list[Tokens]]  # from drafts of single texts, or of queries and then of their items
    limit: int
    is_paired: bool = False

    @classmethod
    def plain(cls, tokenizer: Tokenizer) -> Self:
        return cls(tokenizer, tokenizer.encode, tokenizer.limit)

    def are_cut(self, *sides: Sequence[Draft], most: int = 1) -> Array:
        """Whether each text takes over `most` passages."""
        return np.array([each is not None and len(each.starts) > most for each in self._overflows(sides, most)])

    def passages(self, *sides: Sequence[Draft], most: int) -> list[Tokens]:
        """One input for each text that fits, and up to `most` for another. Its other fields are in all of them."""
        if most == 1:
            return self.tokenise(*sides)
        split = [_split(*each, most) for each in zip(sides[-1], self._overflows(sides, most), strict=True)]
        rows, numbers, drafts = zip(
            *((row, number, draft) for row, own in enumerate(split) for number, draft in enumerate(own)), strict=True
        )
        sequences = self.tokenise(*([side[row] for row in rows] for side in sides[:-1]), drafts)
        return [tokens._replace(passage=number) for tokens, number in zip(sequences, numbers, strict=True)]

    def _overflows(self, sides: Sequence[Sequence[Draft]], most: int) -> list[Overflow | None]:
        *others, drafts = sides
        without = self.tokenise(*others, [[] for _ in drafts])
        least = self.limit // 2 if self.is_paired else 1  # a long query is cut too
        rooms = [max(self.limit - len(each.ids), least) for each in without]
        texts = list({piece.text for draft in drafts for piece in draft})
        longest = most * self.limit * CHARACTERS_A_TOKEN
        spans = dict(zip(texts, self.tokenizer.spans([text[:longest] for text in texts]), strict=True))
        return [
            _overflow(draft, [spans[piece.text] for piece in draft], room)
            for draft, room in zip(drafts, rooms, strict=True)
        ]


def passage_rows(sequences: Sequence[Tokens], width: int | None = None) -> Array:
    """Where each text's passages are: [texts, passages]. One with fewer repeats its last, which changes no maximum."""
    texts = Segments(np.cumsum([each.passage == 0 for each in sequences]))
    numbers = np.arange(width or texts.sizes.max())
    return np.asarray(texts.starts[:, None] + np.minimum(numbers, texts.sizes[:, None] - 1))


def _overflow(draft: Draft, spans: list[list[tuple[int, int]]], room: int) -> Overflow | None:
    budgets = {place: abs(piece.budget) for place, piece in enumerate(draft) if piece.budget is not None}
    lengths = [min(len(own), budgets.get(place, len(own))) for place, own in enumerate(spans)]
    spare = room - sum(lengths)
    fields = [
        Overflow(place, spans[place], min(budget, max(lengths[place] + spare, room // len(budgets), 1)))
        for place, budget in budgets.items()
    ]
    worst = max(fields, key=lambda field: len(field.spans) - field.room, default=None)
    return worst if worst and len(worst.spans) > worst.room else None


def _split(draft: Draft, overflow: Overflow | None, most: int) -> list[Draft]:
    if overflow is None:
        return [draft]
    place, spans, room = overflow

    def passage(start: int) -> Piece:
        # In its place it may come to a token more. It then loses one that the passage beside it has.
        text = draft[place].text[spans[start][0] : spans[start + room - 1][1]]
        return Piece(text, -room if start + room == len(spans) else room)

    return [[*draft[:place], passage(start), *draft[place + 1 :]] for start in overflow.starts[:most]]
