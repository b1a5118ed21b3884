"""`cache`: see what the cache holds, and prune it. Saved runs have their own copy of all that they need."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from rankstack.backbones.reply_cache import REPLY_CACHE
from rankstack.core.errors import UserError
from rankstack.core.settings import Duration, Settings, parse
from rankstack.core.units import human_size
from rankstack.pipeline.cache import KEY, Cache
from rankstack.recipes.schema import default_cache
from rankstack.reports.display import Block, Displayed


class Pruning(Settings):
    prune: Duration | None


@dataclass(frozen=True, repr=False)
class CacheUsage(Displayed):
    folder: Path
    sizes: dict[str, list[int]]  # the bytes of each thing that it holds, by kind
    freed: list[int] | None

    def blocks(self) -> list[Block]:
        rows = [{"holds": kind, "count": len(each), "size": human_size(sum(each))} for kind, each in self.sizes.items()]
        text = f"{human_size(sum(map(sum, self.sizes.values())))} in {self.folder}"
        if self.freed is None:
            return [rows, text]
        return [rows, f"{text}\nRemoved {len(self.freed):,} entries, {human_size(sum(self.freed))}."]


def cache_usage(folder: str | Path | None = None, *, prune: str | int | None = None) -> CacheUsage:
    """What a cache holds.

    Args:
        folder: The cache, if not the default one.
        prune: An age, such as `30d` or `0`. What no run has used for that long is removed first, but generated text.
    """
    root, age = Path(folder or default_cache()).expanduser(), parse(Pruning, {"prune": prune}).prune
    if age and not str(prune)[-1].isalpha():
        raise UserError(f"prune: {prune} needs a unit, as in {prune}d for days.")
    cache, freed = Cache(root), None
    subfolders = {"models and scores": cache.entries, "interrupted work": cache.unfinished}
    if age is not None and root.is_dir():
        with cache.alone():
            entries = [entry for subfolder in subfolders.values() for entry in _entries(subfolder)]
            stale = [entry for entry in entries if entry.stat().st_mtime <= time.time() - age]
            freed = list(map(_size, stale))
            for entry in stale:
                shutil.rmtree(entry)
    sizes = {kind: list(map(_size, _entries(subfolder))) for kind, subfolder in subfolders.items()}
    return CacheUsage(root, sizes | {"generated text": [each.stat().st_size for each in root.glob(REPLY_CACHE)]}, freed)


def _entries(subfolder: Path) -> list[Path]:
    return [path for path in subfolder.glob("*") if KEY.fullmatch(path.name) and path.is_dir()]


def _size(entry: Path) -> int:
    return sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
