"""Finds a data folder's tables by name, and refuses files that would otherwise be passed over."""

import re
from collections.abc import Container, Sequence
from pathlib import Path

from rankstack.core.compressed import inner_name
from rankstack.core.errors import UserError

SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson")
TEST = r"test(s|ing|set|data|queries)?|held ?out|hold ?out"
NOT_DATA = (".py", ".sh", ".ipynb", ".yaml", ".yml", ".md", ".log", ".html")
RESULTS = r"scores|predictions|results|submission|solution|run"


def entries(folder: Path) -> list[Path]:
    """Without hidden files, or the lock files of an open spreadsheet."""
    return [path for path in sorted(folder.glob("*")) if not path.name.startswith((".", "~$"))]


def find_table(folder: Path, *names: str, suffixes: Sequence[str] = SUFFIXES) -> Path | None:
    """The one table with any of these names, in any case, format and compression that `read_table` takes."""
    wanted = {name.lower() + suffix for name in names for suffix in suffixes}
    found = [path for path in entries(folder) if inner_name(path).name in wanted]
    if len(found) > 1:
        raise UserError(f"{folder} has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def competition_table(folder: Path, name: str) -> Path:
    """The CSV that a competition gives, or else the same table in another form."""
    given = folder / f"{name}.csv"
    return given if given.exists() else find_table(folder, name) or given


def refuse_lookalikes(folder: Path, words: str, what: str, fix: str, but: Container[Path | None] = ()) -> None:
    """Call this where `what` wasn't found. `words` is a pattern for a word that such a file's name would have."""
    for path in entries(folder):
        is_other = path.suffix.lower() in NOT_DATA or has_word(path, RESULTS) or (path / "run.json").exists()
        if has_word(path, words) and not is_other and path not in but:
            raise UserError(f"{path} looks like {what}, but isn't read under that name. {fix}, or move it away.")


def has_word(path: Path, pattern: str) -> bool:
    words = re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", path.name)
    return bool(re.search(rf"\b({pattern})\b", words, re.IGNORECASE))
