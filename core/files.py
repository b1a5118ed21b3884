"""Reading text, writing atomically, and naming things by their content."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rankstack.core.errors import UserError

MAX_TEXT_FILE_BYTES = 2**31

StrPath = str | os.PathLike[str]


def read_text(path: Path, max_bytes: int = MAX_TEXT_FILE_BYTES) -> str:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    if path.stat().st_size > max_bytes:
        raise UserError(f"{path}: larger than the limit of {max_bytes >> 20:,} MiB for a file of this kind.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file again as UTF-8.") from None


def read_json(path: Path, max_bytes: int = MAX_TEXT_FILE_BYTES) -> Any:
    try:
        return json.loads(read_text(path, max_bytes))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: broken JSON ({error.msg}). Fix or replace it.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds, so no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def check_writable(folder: Path, setting: str) -> None:
    """Refuse, before hours of work, a folder that can't be made or written. It makes nothing."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UserError(f"{setting}: can't write in {folder} ({error.strerror}). Name another place.") from None


def write_json(path: Path, value: object) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def files_under(folder: Path) -> dict[str, Path]:
    """The files below `folder` by relative name, in a fixed order, without hidden ones."""
    found = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {name: path for name, path in found.items() if "/." not in f"/{name}"}


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    """Copy each file into `folder`, under its relative name."""
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def as_paths(paths: StrPath | Sequence[StrPath]) -> list[Path]:
    return [Path(each).expanduser() for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def is_within(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def short_names(paths: Sequence[Path]) -> list[str]:
    """As much of each path as tells it from the others."""
    resolved = [path.resolve() for path in paths]
    if twice := [path for path, full in zip(paths, resolved, strict=True) if resolved.count(full) > 1]:
        raise UserError(f"{twice[0]} is named twice.")
    top = os.path.commonpath([path.parent for path in resolved])
    return [path.relative_to(top).as_posix() for path in resolved]


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def content_digest(path: Path) -> str:
    """A digest of a file or folder that ignores where it lies."""
    if not path.exists():
        raise UserError(f"{path}: no such file.")
    if path.is_dir():
        return digest({name: content_digest(file) for name, file in files_under(path).items()})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]
