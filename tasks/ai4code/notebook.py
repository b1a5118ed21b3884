"""Notebooks as queries, gaps and labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError

END = ""  # the cell id of the last gap, which no real cell can have
MAX_CELLS = 5_000
MAX_FILE_BYTES = 2**28
KEPT_CHARACTERS = 4_000  # of each end of a cell; models read far less

EMBEDDED_DATA = re.compile(r"base64,[A-Za-z0-9+/=]{100,}")
HEADING = re.compile(r"\s*(?:(#{1,6})|<h([1-6]))", re.IGNORECASE)
LINKS_AND_TAGS = re.compile(r"https?://\S+|</?[a-zA-Z][^<>]*>")
PUNCTUATION = re.compile(r"[^\w#\s]+|_")
NUMBERING = re.compile(r"[\s#*_]*(?:[A-Za-z]+ )?(\d{1,2})(?!\d)(?:\.(\d{1,2}))?")


@dataclass(frozen=True)
class Notebook:
    name: str
    code: dict[str, str]  # cell id to source, in order
    markdown: dict[str, str]
    order: list[str] | None = None  # all cell ids, where the truth is known
    group: str = ""


def check_size(path: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise UserError(f"{path}: {cells:,} cells, where the limit is {MAX_CELLS:,}.")


def to_ranking_set(notebooks: Iterable[Notebook], end_text: str, words_only: bool = False) -> RankingSet:
    tables: list[list[pd.DataFrame]] = [[], [], []]
    remaining = iter(notebooks)
    while batch := list(islice(remaining, 2_000)):  # rows as Python objects take several times a table's memory
        rows = (_queries(batch, words_only), _gaps(batch, end_text, words_only), _labels(batch))
        for frames, (columns, records) in zip(tables, zip(COLUMNS, rows, strict=True), strict=True):
            frames.append(pd.DataFrame(list(records), columns=list(columns)).astype(columns))
    queries, items, labels = (pd.concat(frames, ignore_index=True) for frames in tables)
    return RankingSet.build(queries, items, labels, ordered=True)


COLUMNS: tuple[dict[str, Any], ...] = (
    {"id": str, "pool": str, "group": str, "weight": "float32", "cell": str, "markdown": str}
    | dict.fromkeys(("markdown_length", "heading_level", "section_number", "ends_with_colon"), "float32"),
    {"id": str, "pool": str, "cell": str, "code": str} | dict.fromkeys(("code_length", "imports"), "float32"),
    {"query": str, "item": str, "position": "float64"},
)


def _queries(notebooks: list[Notebook], words_only: bool) -> Iterator[tuple[object, ...]]:
    for notebook in notebooks:
        # A misplaced cell makes inversions in proportion to its notebook's length.
        weight = len(notebook.code) + len(notebook.markdown)
        for cell, source in notebook.markdown.items():
            text = _readable(source)
            heading, number = HEADING.match(text), NUMBERING.match(text)
            level = (len(heading[1]) if heading[1] else int(heading[2])) if heading else 0
            section = int(number[1]) + int(number[2] or 0) / 100 if number else -1
            identity = (f"{notebook.name}/{cell}", notebook.name, notebook.group or notebook.name)
            shown = LINKS_AND_TAGS.sub(" ", text) if words_only else text
            yield *identity, weight, cell, shown, len(text), level, section, text.endswith(":")


def _gaps(notebooks: list[Notebook], end_text: str, words_only: bool) -> Iterator[tuple[object, ...]]:
    for notebook in notebooks:
        for cell, source in (*notebook.code.items(), (END, end_text)):
            text = _readable(source)
            shown = " ".join(PUNCTUATION.sub(" ", text).split()) if words_only else text
            yield f"{notebook.name}/{cell}", notebook.name, cell, shown, len(text), text.count("import ")


def _labels(notebooks: list[Notebook]) -> Iterator[tuple[object, ...]]:
    """Each markdown cell's gap, and its position with the gap's cells spaced evenly inside it."""
    for notebook in notebooks:
        gaps, gap, placed = [*notebook.code, END], 0, []
        sizes: Counter[int] = Counter()
        for cell in notebook.order or ():
            if cell in notebook.code:
                gap += 1
            else:
                sizes[gap] += 1
                placed.append((cell, gap, sizes[gap]))
        for cell, gap, nth in placed:
            position = (gap + nth / (sizes[gap] + 1)) / len(gaps)
            yield f"{notebook.name}/{cell}", f"{notebook.name}/{gaps[gap]}", position


def _readable(source: str) -> str:
    text = EMBEDDED_DATA.sub("", source).replace("\r\n", "\n").strip()
    if len(text) > 2 * KEPT_CHARACTERS:
        text = f"{text[:KEPT_CHARACTERS]}\n{text[-KEPT_CHARACTERS:]}"
    text = unicodedata.normalize("NFC", text)
    return text.encode(errors="replace").decode()  # JSON can hold half an emoji, which no tokenizer takes
