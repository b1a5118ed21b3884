"""Files that were compressed one by one, such as `test.csv.gz`."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankstack.core.errors import UserError
from rankstack.core.files import MAX_TEXT_FILE_BYTES, read_text

OPENING_BYTES = 2**16


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:  # an open member outlives it
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise UserError(f"{path} holds {len(names)} files, where one table is expected. Unzip it.")
        return archive.open(names[0])


OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in OPENERS


def inner_name(path: Path) -> Path:
    """The file's name in lower case, without the suffix of its compression."""
    return Path((path.stem if is_compressed(path) else path.name).lower())


def decompress(path: Path) -> bytes:
    content = _first_bytes(path, MAX_TEXT_FILE_BYTES + 1)
    if len(content) > MAX_TEXT_FILE_BYTES:
        raise UserError(f"{path}: larger than the limit of {MAX_TEXT_FILE_BYTES >> 20:,} MiB once decompressed.")
    return content


def read_unpacked(path: Path) -> str:
    """The text of a file that may be compressed."""
    if not is_compressed(path):
        return read_text(path)
    try:
        return io.TextIOWrapper(io.BytesIO(decompress(path)), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise UserError(f"{path}: what it holds is not UTF-8 text. Save the table again as UTF-8.") from None


def read_opening(path: Path) -> str:
    """Enough of that text to tell its format by. A bad encoding is left for the full reading to report."""
    return io.TextIOWrapper(io.BytesIO(_first_bytes(path, OPENING_BYTES)), "utf-8-sig", errors="replace").read()


def _first_bytes(path: Path, count: int) -> bytes:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    if not is_compressed(path):
        with path.open("rb") as plain:
            return plain.read(count)
    try:
        with OPENERS[path.suffix.lower()](path) as file:
            content: bytes = file.read(count)
    except (OSError, EOFError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path}: couldn't be decompressed ({error}).") from None
    return content
