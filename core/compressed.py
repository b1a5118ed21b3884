"""Files that were compressed one by one, such as `test.csv.gz`."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankstack.core.errors import UserError
from rankstack.core.files import MAX_TEXT_FILE_BYTES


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
    try:
        with OPENERS[path.suffix.lower()](path) as file:
            content: bytes = file.read(MAX_TEXT_FILE_BYTES + 1)
    except (OSError, EOFError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path}: couldn't be decompressed ({error}).") from None
    if len(content) > MAX_TEXT_FILE_BYTES:
        raise UserError(f"{path}: larger than the limit of {MAX_TEXT_FILE_BYTES >> 20:,} MiB once decompressed.")
    return content
