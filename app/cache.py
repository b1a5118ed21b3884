"""The stage cache. An entry is a folder named by its key, which appears whole or not at all."""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from rankstack.core.files import files_under, write_json
from rankstack.core.progress import say

RECORD = ".entry.json"

Builder = Callable[[Path, Path], None]
"""Fills its first argument. That and the second, for checkpoints, may hold what an interrupted try left."""


@dataclass(frozen=True)
class Use:
    """One entry that this process has needed."""

    stage: str
    purpose: str
    seconds: float  # that it took to build, whenever that was
    computed: bool


class Cache:
    def __init__(self, root: Path) -> None:
        self.entries, self.unfinished, self.locks = root / "entries", root / "unfinished", root / "locks"
        self.uses: dict[str, Use] = {}

    def has(self, key: str) -> bool:
        return self._seconds(key) is not None

    def get(self, key: str, stage: str, purpose: str, build: Builder) -> Path:
        """The entry's folder, built first if it is missing or damaged."""
        if key not in self.uses:
            with self._lock(key, stage):
                computed = (seconds := self._seconds(key)) is None
                self.uses[key] = Use(stage, purpose, self._build(key, build) if seconds is None else seconds, computed)
        return self.entries / key

    def _lock(self, key: str, stage: str) -> FileLock:
        self.locks.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.locks / key)
        try:
            lock.acquire(timeout=1)
            lock.release()
        except Timeout:
            say(f"{stage}: waiting for another run that is doing the same work")
        return lock

    def _seconds(self, key: str) -> float | None:
        folder = self.entries / key
        try:
            record = json.loads((folder / RECORD).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return float(record["seconds"]) if record["sizes"] == _sizes(folder) else None

    def _build(self, key: str, build: Builder) -> float:
        work = self.unfinished / key
        result = work / "result"
        result.mkdir(parents=True, exist_ok=True)
        known, started = set(self.uses), time.perf_counter()
        build(result, work)
        nested = sum(use.seconds for other, use in self.uses.items() if use.computed and other not in known)
        seconds = time.perf_counter() - started - nested
        write_json(result / RECORD, {"seconds": seconds, "sizes": _sizes(result)})
        self.entries.mkdir(exist_ok=True)
        shutil.rmtree(self.entries / key, ignore_errors=True)
        result.rename(self.entries / key)
        shutil.rmtree(work)
        return seconds


def _sizes(folder: Path) -> dict[str, int]:
    return {name: path.stat().st_size for name, path in files_under(folder).items()}
