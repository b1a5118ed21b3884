"""`cache`: see what the cache holds, and prune it. Saved runs have their own copy of all that they need."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from rankstack import display
from rankstack.backbones.journal import JOURNAL
from rankstack.cache import KEY, Cache
from rankstack.core.errors import UserError
from rankstack.core.settings import Duration, Settings, parse
from rankstack.recipe import default_cache


class Pruning(Settings):
    prune: Duration | None


@dataclass(frozen=True)
class CacheUsage:
    folder: Path
    sizes: dict[str, list[int]]  # the bytes of each thing that it holds, by kind
    freed: list[int] | None

    def __str__(self) -> str:
        rows = [
            {"holds": kind, "count": len(each), "size": display.size(sum(each))} for kind, each in self.sizes.items()
        ]
        text = f"{display.table(rows)}\n\n{display.size(sum(map(sum, self.sizes.values())))} in {self.folder}"
        if self.freed is None:
            return text
        return f"{text}\nRemoved {len(self.freed):,} entries, {display.size(sum(self.freed))}."


def cache_usage(folder: str | Path | None = None, *, prune: str | int | None = None) -> CacheUsage:
    """`prune`, such as `30d` or `0`, first removes what no run has used for that long. Generated text stays."""
    root, age = Path(folder or default_cache()).expanduser(), parse(Pruning, {"prune": prune}).prune
    if age and not str(prune)[-1].isalpha():
        raise UserError(f"prune: {prune} needs a unit, as in {prune}d for days.")
    cache, freed = Cache(root), None
    shelves = {"models and scores": cache.entries, "interrupted work": cache.unfinished}
    if age is not None and root.is_dir():
        with cache.alone():
            entries = [entry for shelf in shelves.values() for entry in _entries(shelf)]
            stale = [entry for entry in entries if entry.stat().st_mtime <= time.time() - age]
            freed = list(map(_size, stale))
            for entry in stale:
                shutil.rmtree(entry)
    sizes = {kind: list(map(_size, _entries(shelf))) for kind, shelf in shelves.items()}
    return CacheUsage(root, sizes | {"generated text": [each.stat().st_size for each in root.glob(JOURNAL)]}, freed)


def _entries(shelf: Path) -> list[Path]:
    return [path for path in shelf.glob("*") if KEY.fullmatch(path.name) and path.is_dir()]


def _size(entry: Path) -> int:
    return sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
