"""Drafts in, token ids out, within every budget. Special tokens in users' text stay text."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.core.errors import UserError
from rankstack.core.templates import Draft, Piece

CHARACTERS_A_TOKEN = 64  # generous: more of a huge field than this is never tokenised
DEFAULT_LIMIT = 512
MESSAGE = "\0"


class Tokens(NamedTuple):
    ids: list[int]
    segments: list[int] | None = None
    unpooled: int = 0  # how many of the first are a prompt that pooling leaves out


Segments = tuple[Draft, ...]  # one text, or a pair


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, default_limit: int | None = None) -> None:
        from transformers import AutoTokenizer

        self.pretrained = checkpoint.load(AutoTokenizer)
        if not hasattr(self.pretrained, "backend_tokenizer"):
            raise UserError(f"the model '{checkpoint.config.model}' needs a tokenizer.json.")
        self.pad_id: int = self.pretrained.pad_token_id or 0
        self._has_segments = getattr(checkpoint.architecture, "type_vocab_size", 0) > 1

        positions, asked = checkpoint.position_limit, checkpoint.config.max_tokens
        if asked and positions and asked > positions:
            raise UserError(f"backbone.max_tokens is {asked}, but '{checkpoint.config.model}' reads {positions}.")
        self.limit: int = asked or min(default_limit or self.pretrained.model_max_length, positions or DEFAULT_LIMIT)

        self._backend = _for_plain_text(self.pretrained)

    def end_with_eos(self) -> None:
        """Have every text end in a special token for last-token pooling to read, here and once saved."""
        if self._backend.encode("text").special_tokens_mask[-1]:
            return
        eos, eos_id = self.pretrained.eos_token, self.pretrained.eos_token_id
        opening = [(self._backend.id_to_token(token), token) for token in self._backend.encode("").ids]
        processor = tokenizers.processors.TemplateProcessing(
            single=[*(name for name, _ in opening), "$A", eos], special_tokens=[*opening, (eos, eos_id)]
        )
        self._backend.post_processor = self.pretrained.backend_tokenizer.post_processor = processor

    def lower_case(self) -> None:
        steps = filter(None, [tokenizers.normalizers.Lowercase(), self._backend.normalizer])
        self._backend.normalizer = tokenizers.normalizers.Sequence(list(steps))

    def save(self, folder: Path) -> None:
        self.pretrained.save_pretrained(folder)

    def encode(self, drafts: Sequence[Draft], seconds: Sequence[Draft] | None = None) -> list[Tokens]:
        """Single texts, or pairs, inside the model's special tokens."""

        def tokenise(texts: list[tuple[str, ...]]) -> list[Tokens]:
            encodings = self._backend.encode_batch_fast([text if seconds else text[0] for text in texts])
            paired = seconds and self._has_segments
            return [Tokens(each.ids, each.type_ids if paired else None) for each in encodings]

        rows = zip(drafts, seconds, strict=True) if seconds else zip(drafts)
        return self._fit(list(rows), tokenise, self.limit)

    def chat(self, drafts: Sequence[Draft], reserve: int = 0) -> list[Tokens]:
        """Each draft as a user's message, up to where the answer starts. `reserve` leaves it room."""
        opening, closing = self._chat_frame

        def tokenise(texts: list[tuple[str, ...]]) -> list[Tokens]:
            return [Tokens([*opening, *ids, *closing]) for ids in self.ids([text for (text,) in texts])]

        return self._fit(list(zip(drafts)), tokenise, self.limit - reserve)

    def bare(self, drafts: Sequence[Draft]) -> list[list[int]]:
        """Ids with no special tokens and no overall limit, for a head that lays out its own input."""
        return self.ids([text for (text,) in self.render(list(zip(drafts)))])

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def single_tokens(self, words: Sequence[str]) -> list[int]:
        """The id of each word that a language model may answer with."""
        ids = self.ids(words)
        if any(len(each) != 1 for each in ids) or len({each[0] for each in ids}) < len(words):
            raise UserError(f"the answers {', '.join(words)} must be distinct single tokens for this model.")
        return [each[0] for each in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids)).strip()

    @cached_property
    def _chat_frame(self) -> tuple[list[int], list[int]]:
        frame = f"{self.pretrained.bos_token or ''}{MESSAGE}\n"
        if self.pretrained.chat_template:
            frame = self.pretrained.apply_chat_template(
                [{"role": "user", "content": MESSAGE}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,  # the very next token has to be the answer
            )
        opening, closing = self.pretrained(frame.split(MESSAGE), add_special_tokens=False)["input_ids"]
        return opening, closing

    def _fit(self, rows: list[Segments], tokenise: Callable[[Any], list[Tokens]], limit: int) -> list[Tokens]:
        """Tokenise the rows, cutting the longest fields of those that run over until they fit."""
        encoded = tokenise(self.render(rows))
        while over := [row for row, tokens in enumerate(encoded) if len(tokens.ids) > limit]:
            lengths = self._cut([piece for row in over for draft in rows[row] for piece in draft])
            for row in over:
                rows[row] = _shrunk(rows[row], lengths, len(encoded[row].ids) - limit, limit)
            for row, tokens in zip(over, tokenise(self.render([rows[row] for row in over])), strict=True):
                encoded[row] = tokens
        return encoded

    def render(self, rows: list[Segments]) -> list[tuple[str, ...]]:
        """The texts, with each field cut to its budget."""
        # A token holds at least a byte, so most short fields need no tokenising to be known to fit.
        pieces = {piece for row in rows for draft in row for piece in draft if piece.budget is not None}
        cut = self._cut([piece for piece in pieces if len(piece.text.encode()) >= self._budget(piece)])
        return [
            tuple("".join([cut[piece][0] if piece in cut else piece.text for piece in draft]) for draft in row)
            for row in rows
        ]

    def _budget(self, piece: Piece) -> int:
        return min(abs(piece.budget or 0), self.limit)

    def _cut(self, pieces: list[Piece]) -> dict[Piece, tuple[str, int]]:
        """Each field's text within its budget, and its length in tokens."""
        budgets = {piece: self._budget(piece) for piece in pieces if piece.budget is not None}
        texts = [_window(piece, budget * CHARACTERS_A_TOKEN) for piece, budget in budgets.items()]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        cut = {}
        for (piece, budget), text, encoding in zip(budgets.items(), texts, encodings, strict=True):
            if len(encoding) > budget > 0:
                if (piece.budget or 0) > 0:
                    text = text[: encoding.offsets[budget - 1][1]]
                else:
                    text = text[encoding.offsets[-budget][0] :]
            cut[piece] = (text, min(len(encoding), budget))
        return cut


def _for_plain_text(pretrained: Any) -> Any:
    """A copy of the tokenizer that neither pads nor truncates, and finds no special token in a text."""
    described = pretrained.backend_tokenizer.to_str()
    if isinstance(pretrained.backend_tokenizer.model, tokenizers.models.Unigram):
        # Its vocabulary holds them too, as the likeliest pieces of all.
        content, special = json.loads(described), set(pretrained.all_special_tokens)
        for entry in content["model"]["vocab"]:
            if entry[0] in special:
                entry[1] = -1e4
        described = json.dumps(content)
    backend = tokenizers.Tokenizer.from_str(described)
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    return backend


def _window(piece: Piece, characters: int) -> str:
    return piece.text[-characters:] if (piece.budget or 0) < 0 else piece.text[:characters]


def fair_cap(lengths: Sequence[int], total: int) -> int:
    """The largest length such that, with longer ones cut to it, all add up to at most `total`."""
    ascending = np.sort(lengths)
    caps = (total - (np.cumsum(ascending) - ascending)) // np.arange(len(ascending), 0, -1)
    return int(caps.max(initial=0))


def _shrunk(row: Segments, cut: dict[Piece, tuple[str, int]], excess: int, limit: int) -> Segments:
    lengths = [cut[piece][1] for draft in row for piece in draft if piece.budget is not None]
    if not sum(lengths):
        raise UserError(f"a template's fixed wording alone is over {limit} tokens. Raise backbone.max_tokens.")
    cap = fair_cap(lengths, sum(lengths) - excess)

    def capped(piece: Piece) -> Piece:
        return Piece(piece.text, max(-cap, min(cap, piece.budget))) if piece.budget else piece

    return tuple(list(map(capped, draft)) for draft in row)
