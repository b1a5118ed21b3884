"""Reads queries or items: from a table, from MS MARCO's TSV, which has no header, or from TREC's SGML."""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from rankstack.core.compressed import inner_name, read_opening, read_unpacked
from rankstack.core.errors import UserError
from rankstack.core.files import files_under
from rankstack.core.tables import Table, is_typed, read_table, table_of

TOPIC, DOCUMENT = "top", "doc"
FLAGS = re.IGNORECASE | re.DOTALL
MARKUP = re.compile(r"<!--.*?-->|</?[a-z][\w:.-]*(\s[^<>]*=[^<>]*)?\s*/?>", FLAGS)  # not the < of "a<b and c>d"
FIRST_TAG = re.compile(r"<(top|doc)(?:\s[^<>]*)?>\s*<", FLAGS)
TITLE = re.compile(r"<(title|headline|head|hl|ti)>(.*?)</\1>", FLAGS)
ABOUT_THE_FILE = re.compile(r"<(docno|docid|docoldno|dochdr|fileid|script|style)\b[^<>]*>.*?</\1>", FLAGS)
TOPIC_FIELDS = {"title": "text", "desc": "description", "narr": "narrative"}
CAPTION = re.compile(r"^(Topic|Description|Narrative):\s*")


def read_texts(path: Path, columns: Sequence[str], optional: Sequence[str]) -> Table:
    if tag := sgml_tag(path):
        return table_of(_read_sgml(path, tag), path, columns, optional)
    return read_table(path, columns, optional, header=_missing_header(path))


def sgml_tag(path: Path) -> str | None:
    """`TOPIC` or `DOCUMENT` if that is what the file holds, or any file in the folder."""
    if path.is_dir():
        return next(filter(None, map(sgml_tag, files_under(path).values())), None)
    if is_typed(path) or not (opening := read_opening(path)).lstrip().startswith("<"):
        return None
    found = FIRST_TAG.search(opening)
    return found[1].lower() if found else None


def _missing_header(path: Path) -> Sequence[str]:
    """A first line with numbered ids like the next ones' is data, and not a header under other names."""
    if is_typed(path) or inner_name(path).suffix == ".csv":
        return ()
    rows = [line.rstrip().split("\t") for line in read_opening(path).split("\n") if line.strip()]
    forms = [re.sub(r"\d+", "0", cells[0].strip(' "')) for cells in rows]
    if not rows or "0" not in forms[0] or forms[0] not in (forms[1:] or forms):
        return ()
    match rows[0]:
        case [_, _]:
            return ("id", "text")
        case [_, url, _, _] if url.startswith("http"):
            return ("id", "url", "title", "text")
    return ()


def _read_sgml(path: Path, tag: str) -> pd.DataFrame:
    """Indexed by the line on which each record opens; in a folder, by its number."""
    if path.is_dir():
        table = pd.concat(_read_sgml(file, tag) for file in files_under(path).values())
        return table.set_axis(pd.RangeIndex(1, len(table) + 1))
    parse: Callable[[str], dict[str, str]] = _topic if tag == TOPIC else _document
    lines, records = [], []
    for line, record in _records(path, tag):
        lines.append(line)
        records.append(parse(record))
        if not records[-1]["id"]:
            raise UserError(f"{path}, line {line}: this <{tag}> has no <{'num' if tag == TOPIC else 'docno'}>.")
    is_a_record_a_line = len(set(lines)) == len(lines)
    return pd.DataFrame(records, lines if is_a_record_a_line else range(1, len(lines) + 1), dtype=object)


def _records(path: Path, tag: str) -> Iterator[tuple[int, str]]:
    """Each record's line and content. Only markup may lie between them, so that no text is lost."""
    pieces = re.split(rf"(</?{tag}(?:\s[^<>]*)?>)", read_unpacked(path), flags=re.IGNORECASE)
    line, opened = 1, None
    for text, mark in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        if opened and not mark.startswith("</"):
            raise UserError(f"{path}, line {opened}: this <{tag}> is never closed. Was the file cut short?")
        if not opened and (mark.startswith("</") or re.sub(r"<[^<>]*>", "", text).strip()):
            line += text.count("\n", 0, len(text) - len(text.lstrip()))
            raise UserError(f"{path}, line {line}: this lies outside any <{tag}>. Remove it, or restore the tag.")
        if opened:
            yield opened, text
        line += text.count("\n")
        opened = None if opened else line
        line += mark.count("\n")


def _document(record: str) -> dict[str, str]:
    number = re.search(r"<docno>(.*?)</docno>", record, FLAGS)
    body = ABOUT_THE_FILE.sub(" ", record)
    title = TITLE.search(body)
    return {
        "id": number[1].strip() if number else "",
        "title": _plain(title[2]) if title else "",
        "text": _plain(TITLE.sub(" ", body, count=1)),
    }


def _topic(record: str) -> dict[str, str]:
    """A field runs to the next tag, since most topics don't close theirs."""

    def field(tag: str) -> str:
        found = re.search(rf"<{tag}>(.*?)(?=</?[a-z]+>|\Z)", record, FLAGS)
        return _plain(found[1]) if found else ""

    number = re.sub(r"^Number:\s*(0+(?=\d+$))?", "", field("num"))  # the qrels call topic 051 51
    return {"id": number} | {name: CAPTION.sub("", field(tag)) for tag, name in TOPIC_FIELDS.items()}


def _plain(markup: str) -> str:
    text = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), MARKUP.sub(" ", markup))
    return " ".join(text.split())
