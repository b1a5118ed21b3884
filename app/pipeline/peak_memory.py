"""Measures peak memory by sampling, which also sees the processes that a stage starts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

SECONDS_BETWEEN_READINGS = 0.2

MemoryReader = Callable[[], int]


def resident_bytes() -> int:
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def first_gpu_bytes() -> int:
    import torch

    free, total = torch.cuda.mem_get_info(0)
    return total - free


@contextmanager
def peak(gauge: MemoryReader | None) -> Iterator[list[int]]:
    """Yield a list whose one number follows the highest reading."""
    highest, ended = [0], threading.Event()

    def watch() -> None:
        while gauge:
            last = ended.wait(SECONDS_BETWEEN_READINGS)
            highest[0] = max(highest[0], gauge())
            if last:
                return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield highest
    finally:
        ended.set()
        thread.join()
