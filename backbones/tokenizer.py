"""Drafts in, token ids out, within every budget. Special tokens in users' text stay text."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from rankstack.backbones.chat import Chat, instruction_chat
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.core.errors import UserError
from rankstack.core.templates import UNLIMITED, Draft, Piece

CHARACTERS_A_TOKEN = 64  # generous: more of a huge field than this is never tokenised
DEFAULT_LIMIT = 512
LARGEST_REAL_LIMIT = 10**9  # a tokenizer without a limit reports a larger one
ESCAPE = "\ufdd0"  # a noncharacter, which breaks up a special token's spelling until the text is normalised


class Tokens(NamedTuple):
    ids: list[int]
    segments: list[int] | None = None
    unpooled: int = 0  # how many of the first are a prompt that pooling leaves out
    passage: int = 0  # its number among the passages of one text, which follow each other


Row = tuple[Draft, ...]  # one text, or a pair


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer

        own = (str(checkpoint.folder), None) if checkpoint.saved("tokenizer_config.json") else None
        self.pretrained = checkpoint.load(AutoTokenizer, own, config=checkpoint.architecture)
        if not hasattr(self.pretrained, "backend_tokenizer"):
            raise UserError(f"the model '{checkpoint.config.model}' needs a tokenizer.json.")
        self.pad_id: int = self.pretrained.pad_token_id or 0
        self._has_type_embeddings = getattr(checkpoint.text_architecture, "type_vocab_size", 0) > 1
        self.marks_segments = "token_type_ids" in self.pretrained.model_input_names

        self._positions, self._asked = checkpoint.position_limit, checkpoint.config.max_tokens
        if self._asked and self._positions and self._asked > self._positions:
            name = checkpoint.config.model
            raise UserError(f"backbone.max_tokens is {self._asked}, but '{name}' reads {self._positions}.")
        trained_on = self._positions or getattr(checkpoint.text_architecture, "max_position_embeddings", 0)
        limits = [each for each in (self.pretrained.model_max_length, trained_on) if 0 < each < LARGEST_REAL_LIMIT]
        self.limit: int = self._asked or min(limits, default=DEFAULT_LIMIT)

        self._backend = _for_plain_text(self.pretrained)

    def follow(self, settings: dict[str, Any]) -> None:
        """Take the length and the casing that a sentence-transformers checkpoint's settings ask for."""
        if not self._asked and (length := settings.get("max_seq_length")):
            self.limit = min(length, self._positions or length)
        if settings.get("do_lower_case"):
            _normalise_first(self._backend, tokenizers.normalizers.Lowercase())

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

    def register_markers(self, prefixes: Sequence[str]) -> None:
        """Make special tokens of these words of the vocabulary, such as ColBERT's `[unused0]`, once saved too."""
        for prefix in filter(str.strip, prefixes):
            known = [word for word in (prefix, prefix.split()[0]) if self.token_id(word) is not None]
            if known and self.pretrained.tokenize(known[0]) != [known[0]]:
                self.pretrained.add_tokens(tokenizers.AddedToken(known[0], normalized=False, special=True))

    def split_marker(self, prompt: str) -> tuple[list[int], str]:
        """Any added token that opens a checkpoint's prompt, and the rest. As text, it would be spelt out."""
        added = self.pretrained.get_added_vocab()
        marker = max(filter(prompt.startswith, added), key=len, default="")
        return [added[marker]] if marker else [], prompt.removeprefix(marker)

    @cached_property
    def opening_length(self) -> int:
        """How many special tokens come before a text."""
        return int(self._backend.encode("text").special_tokens_mask.index(0))

    def save(self, folder: Path) -> None:
        self.pretrained.save_pretrained(folder)

    def encode(
        self, drafts: Sequence[Draft], seconds: Sequence[Draft] | None = None, limit: int | None = None
    ) -> list[Tokens]:
        """Single texts, or pairs, inside the model's special tokens."""

        def tokenise(texts: list[tuple[str, ...]]) -> list[Tokens]:
            encodings = self._backend.encode_batch_fast([text if seconds else text[0] for text in texts])
            paired = seconds and self._has_type_embeddings and self.marks_segments
            return [Tokens(each.ids, each.type_ids if paired else None) for each in encodings]

        rows = zip(drafts, seconds, strict=True) if seconds else zip(drafts)
        return self._fit(list(rows), tokenise, limit or self.limit)

    def converse(self, chat: Chat, *turns: Sequence[Draft], limit: int | None = None) -> list[Tokens]:
        """Through the chat template, with one sequence of drafts for each of the chat's roles."""
        backend, special_token = self._chat_backend

        def escaped(text: str) -> str:
            return special_token.sub(lambda found: ESCAPE.join(found[0]), text)

        def tokenise(texts: list[tuple[str, ...]]) -> list[Tokens]:
            rendered = chat.render([list(map(escaped, row)) for row in texts])
            return [Tokens(each.ids) for each in backend.encode_batch_fast(rendered, add_special_tokens=False)]

        rows = list(zip(*turns, strict=True))
        return self._fit(rows, tokenise, limit or self.limit) if rows else []

    def chat(self, drafts: Sequence[Draft], reserve: int = 0) -> list[Tokens]:
        """Each draft as a user's message, up to where the answer starts. `reserve` leaves it room."""
        if reserve >= self.limit:
            raise UserError(f"an answer of {reserve} tokens leaves the prompt no room. Raise backbone.max_tokens.")
        if self.pretrained.chat_template:
            return self.converse(self._instruction_chat, drafts, limit=self.limit - reserve)
        opening, closing = self.pretrained([self.pretrained.bos_token or "", "\n"], add_special_tokens=False).input_ids

        def tokenise(texts: list[tuple[str, ...]]) -> list[Tokens]:
            return [Tokens([*opening, *ids, *closing]) for ids in self.ids([text for (text,) in texts])]

        return self._fit(list(zip(drafts)), tokenise, self.limit - reserve)

    def bare(self, drafts: Sequence[Draft]) -> list[list[int]]:
        """Ids with no special tokens and no overall limit, for a head that lays out its own input."""
        return self.ids([text for (text,) in self.render(list(zip(drafts)))])

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def spans(self, texts: Sequence[str]) -> list[list[tuple[int, int]]]:
        """For each text, where each of its tokens starts and ends."""
        return [each.offsets for each in self._backend.encode_batch(texts, add_special_tokens=False)]

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def single_tokens(self, words: Sequence[str]) -> list[int]:
        """The id of each word that a language model may answer with."""
        ids = self.ids(words)
        if any(len(each) != 1 for each in ids) or len({each[0] for each in ids}) < len(words):
            raise UserError(f"the answers {', '.join(words)} must be distinct single tokens for this model.")
        return [each[0] for each in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids)).strip()

    @cached_property
    def _instruction_chat(self) -> Chat:
        return instruction_chat(self.pretrained)

    @cached_property
    def _chat_backend(self) -> tuple[Any, re.Pattern[str]]:
        """A tokenizer that finds the template's special tokens, and a pattern for those to escape in users' text."""
        content = json.loads(self._backend.to_str())
        special = [token for token in content["added_tokens"] if token["special"]]
        for token in special:
            token["normalized"] = False  # so that it is looked for while the escapes are still there
        backend = tokenizers.Tokenizer.from_str(json.dumps(content))
        _normalise_first(backend, tokenizers.normalizers.Replace(ESCAPE, ""))
        return backend, re.compile("|".join(re.escape(token["content"]) for token in special) or ESCAPE)

    def _fit(self, rows: list[Row], tokenise: Callable[[Any], list[Tokens]], limit: int) -> list[Tokens]:
        """Tokenise the rows, cutting the longest fields of those that run over until they fit."""
        if self.pretrained.truncation_side == "left":
            rows = [tuple(list(map(_keeping_the_end, draft)) for draft in row) for row in rows]
        encoded = tokenise(self.render(rows))
        while over := [row for row, tokens in enumerate(encoded) if len(tokens.ids) > limit]:
            lengths = self._cut([piece for row in over for draft in rows[row] for piece in draft])
            for row in over:
                rows[row] = _shrunk(rows[row], lengths, len(encoded[row].ids) - limit, limit)
            for row, tokens in zip(over, tokenise(self.render([rows[row] for row in over])), strict=True):
                encoded[row] = tokens
        return encoded

    def render(self, rows: list[Row]) -> list[tuple[str, ...]]:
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
                tail, offsets = budget if (piece.budget or 0) < 0 else _tail(piece, budget), encoding.offsets
                ends = [text[: offsets[budget - tail - 1][1]]] if tail < budget else []
                text = " ".join(ends + ([text[offsets[-tail][0] :]] if tail else []))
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


def _normalise_first(backend: Any, step: Any) -> None:
    backend.normalizer = tokenizers.normalizers.Sequence(
        [each for each in (step, backend.normalizer) if each is not None]
    )


def _keeping_the_end(piece: Piece) -> Piece:
    """Unless the template gives the field a budget, which says what to keep."""
    return piece._replace(budget=-UNLIMITED) if piece.budget == UNLIMITED else piece


def _tail(piece: Piece, budget: int) -> int:
    """How much of this budget, which may be under the piece's own, goes to the end."""
    return piece.tail * budget // (piece.budget or 1)


def _window(piece: Piece, characters: int) -> str:
    if piece.tail:
        text = piece.text
        return text if len(text) <= 2 * characters else f"{text[:characters]} {text[-characters:]}"
    return piece.text[-characters:] if (piece.budget or 0) < 0 else piece.text[:characters]


def fair_cap(lengths: Sequence[int], total: int) -> int:
    """The largest length such that, with longer ones cut to it, all add up to at most `total`."""
    ascending = np.sort(lengths)
    caps = (total - (np.cumsum(ascending) - ascending)) // np.arange(len(ascending), 0, -1)
    return int(caps.max(initial=0))


def _shrunk(row: Row, cut: dict[Piece, tuple[str, int]], excess: int, limit: int) -> Row:
    lengths = [cut[piece][1] for draft in row for piece in draft if piece.budget is not None]
    if not sum(lengths):
        raise UserError(f"a template's fixed wording alone is over {limit} tokens. Raise backbone.max_tokens.")
    cap = fair_cap(lengths, sum(lengths) - excess)

    def capped(piece: Piece) -> Piece:
        if not piece.budget:
            return piece
        budget = max(-cap, min(cap, piece.budget))
        return Piece(piece.text, budget, _tail(piece, budget))

    return tuple(list(map(capped, draft)) for draft in row)
