"""`join`: add this machine to a run that trains on several."""

from contextlib import suppress
from pathlib import Path

import torch

from rankstack.core.errors import UserError
from rankstack.distributed.launcher import JOB, open_store, start_workers
from rankstack.pipeline.cache import KEY, Cache
from rankstack.recipes.schema import default_cache


def join(coordinator: str, cache: str | Path | None = None) -> int:
    """Train with a run until it ends, and return how many models this machine helped to train.

    Args:
        coordinator: The run's `runtime.coordinator`, as HOST:PORT.
        cache: The run's cache, which all machines share at one path, if it isn't the default one.
    """
    store, folder = open_store(coordinator, hosting=False), Cache(Path(cache or default_cache())).unfinished
    machine, trained = store.add("machines", 1), 0
    with suppress(torch.distributed.DistNetworkError):  # the run has ended
        while key := store.get(f"job {trained}").decode():
            if not (KEY.fullmatch(key) and (folder / key / JOB).is_file()):
                raise UserError(f"{folder.parent} is not the run's cache. All machines must share it, at one path.")
            if not start_workers(folder / key, machine):
                raise UserError("a process failed; see above, and on the first machine.")
            trained += 1
    return trained
