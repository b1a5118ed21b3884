"""`join`: add this machine to a run that trains and scores on several."""

from pathlib import Path

from rankstack.distributed import cluster, launcher, replicas
from rankstack.pipeline.cache import Cache
from rankstack.recipes.schema import default_cache


def join(coordinator: str, cache: str | Path | None = None) -> int:
    """Train and score with a run until it ends, and return how many models this machine helped to train.

    Args:
        coordinator: The run's `runtime.coordinator`, as HOST:PORT.
        cache: The run's cache, which all machines share at one path, if it isn't the default one.
    """
    try:
        calls = cluster.serve(coordinator, Cache(Path(cache or default_cache())).unfinished)
        return sum(function is launcher.run_workers for function in calls)
    finally:
        replicas.stop_here()
