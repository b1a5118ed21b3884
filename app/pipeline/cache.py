"""The stage cache. An entry is a folder named by its key, which appears whole or not at all."""

import json
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from rankstack.core.checksums import checksums, is_well_formed
from rankstack.core.errors import UserError
from rankstack.core.files import check_writable, files_under, write_json
from rankstack.core.progress import say
from rankstack.pipeline.peak_memory import MemoryReader, peak

RECORD = ".entry.json"
COSTS = ("seconds", "loading_seconds", "peak_bytes")
KEY = re.compile(r"[0-9a-f]{24}")

Builder = Callable[[Path, Path], float | None]
"""Fills its first argument. That and the second, for checkpoints, may hold what an interrupted try left.

It may return the seconds that it spent on loading a model."""


@dataclass(frozen=True)
class Use:
    """One entry that this process has needed, and what it took to build, whenever that was."""

    stage: str
    purpose: str
    seconds: float
    loading_seconds: float
    peak_bytes: int
    computed: bool


class Cache:
    def __init__(self, root: Path, gauge: MemoryReader | None = None) -> None:
        self.entries, self.unfinished, self.locks = root / "entries", root / "unfinished", root / "locks"
        self.gauge = gauge
        self.uses: dict[str, Use] = {}
        self._records: dict[str, dict[str, Any]] = {}  # of the entries found whole, so that each is hashed once

    @classmethod
    @contextmanager
    def temporary(cls) -> Iterator[Self]:
        with tempfile.TemporaryDirectory(prefix="rankstack-") as folder:
            yield cls(Path(folder))

    def has(self, key: str) -> bool:
        return self._record(key) is not None

    def get(self, key: str, stage: str, purpose: str, build: Builder) -> Path:
        """The entry's folder, built first if it is missing or damaged."""
        if key not in self.uses:
            with self._lock(key, stage):
                found = self._record(key)
                if not found and (self.entries / key).exists():
                    say(f"{stage}: its cache entry fails its checksums, so it is built again")
                record = self._records[key] = found or self._build(key, build)
                with suppress(PermissionError):  # it may be a colleague's
                    (self.entries / key).touch()  # pruning goes by the last use
            costs = {name: record[name] for name in COSTS}
            self.uses[key] = Use(stage, purpose, **costs, computed=not found)
        return self.entries / key

    def checksums(self, entry: Path) -> dict[str, str]:
        """Of the files in a folder that `get` has given."""
        return dict(self._records[entry.name]["checksums"])

    def check_writable(self) -> None:
        for folder in (self.entries, self.unfinished, self.locks):
            check_writable(folder, "cache")

    def seconds(self) -> dict[str, float]:
        """By stage."""
        totals: dict[str, float] = {}
        for use in self.uses.values():
            totals[use.stage] = totals.get(use.stage, 0) + use.seconds
        return totals

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the cache from being pruned meanwhile."""
        self.locks.mkdir(parents=True, exist_ok=True)
        mine = FileLock(self.locks / f"run-{uuid.uuid4().hex}")
        with FileLock(self.locks / "door"):
            mine.acquire()
        try:
            yield
        finally:
            mine.release()
            Path(mine.lock_file).unlink(missing_ok=True)

    @contextmanager
    def alone(self) -> Iterator[None]:
        self.locks.mkdir(parents=True, exist_ok=True)
        with FileLock(self.locks / "door"):
            for path in self.locks.glob("run-*"):
                try:
                    with FileLock(path, timeout=0):
                        path.unlink(missing_ok=True)  # a killed run's
                except Timeout:
                    raise UserError("a run is using this cache. Prune it once the run has ended.") from None
            yield

    def _lock(self, key: str, stage: str) -> FileLock:
        self.locks.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.locks / key)
        try:
            lock.acquire(timeout=1)
            lock.release()
        except Timeout:
            say(f"{stage}: waiting for another run that is doing the same work")
        return lock

    def _record(self, key: str) -> dict[str, Any] | None:
        folder = self.entries / key
        if key not in self._records:
            with suppress(FileNotFoundError, ValueError):
                record = json.loads((folder / RECORD).read_bytes())
                if record.keys() >= {*COSTS, "checksums"} and record["checksums"] == checksums(files_under(folder)):
                    self._records[key] = record
        return self._records.get(key)

    def _build(self, key: str, build: Builder) -> dict[str, Any]:
        work = self.unfinished / key
        result = work / "result"
        if not all(map(is_well_formed, files_under(result).values())):  # what a power cut left
            shutil.rmtree(result)
        result.mkdir(parents=True, exist_ok=True)
        known, started = set(self.uses), time.perf_counter()
        with peak(self.gauge) as readings:
            loading = build(result, work)
        nested = sum(use.seconds for other, use in self.uses.items() if use.computed and other not in known)
        record = {
            "seconds": time.perf_counter() - started - nested,
            "loading_seconds": loading or 0,
            "peak_bytes": max(readings),
            "checksums": checksums(files_under(result)),
        }
        write_json(result / RECORD, record)
        self.entries.mkdir(exist_ok=True)
        shutil.rmtree(self.entries / key, ignore_errors=True)
        result.rename(self.entries / key)
        shutil.rmtree(work)
        return record
