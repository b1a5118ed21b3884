"""Trains one model on several processes. Only that training is distributed; the run itself stays one driver.

Other machines share the driver's cache folder, and hear from it where in that folder each order lies.
"""

import os
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch

from rankstack.cache import KEY, Cache
from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json
from rankstack.core.progress import say
from rankstack.recipe import Recipe, default_cache

ORDER, COMPLAINT, DRIVER = "order.json", "complaint.txt", "RANKSTACK_DRIVER"
PATIENCE = timedelta(days=7)  # a machine waits through all the stages that the driver runs alone


class Launcher:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._orders = recipe, count()
        self._board: Any = None

    def __enter__(self) -> None:
        if self.recipe.runtime.machines > 1:
            self._board = _open_board(self.recipe.runtime.coordinator, hosting=True)

    def __exit__(self, *_: object) -> None:
        self._board = None  # which sends the other machines home

    def train(self, stage: str, fold: int | None, result: Path, work: Path) -> None:
        """All that the stage reads must be in the cache already."""
        runtime = self.recipe.runtime
        values = self.recipe.values()
        values["runtime"]["processes"] = runtime.process_count
        write_json(work / ORDER, {"recipe": values, "stage": stage, "fold": fold, "result": str(result)})
        (work / COMPLAINT).unlink(missing_ok=True)
        if self._board:
            say(f"{stage}: calling {runtime.machines - 1} more machines, with `rankstack join {runtime.coordinator}`")
            self._board.set(f"order {next(self._orders)}", work.name)
        if not _start_workers(work, machine=0):
            complaint = work / COMPLAINT
            raise UserError(complaint.read_text("utf-8") if complaint.exists() else "a process failed; see above.")


def join(coordinator: str, cache: str | Path | None = None) -> int:
    """Lend this machine to the run at HOST:PORT until it ends. Returns how many models it helped to train."""
    board, folder = _open_board(coordinator, hosting=False), Cache(Path(cache or default_cache())).unfinished
    machine, trained = board.add("machines", 1), 0
    with suppress(torch.distributed.DistNetworkError):  # the run has ended
        while key := board.get(f"order {trained}").decode():
            if not (KEY.fullmatch(key) and (folder / key / ORDER).is_file()):
                raise UserError(f"{folder.parent} is not the run's cache. All machines must share it, at one path.")
            if not _start_workers(folder / key, machine):
                raise UserError("a process failed; see above, and on the first machine.")
            trained += 1
    return trained


def _open_board(address: str | None, hosting: bool) -> Any:
    host, _, port = (address or "").rpartition(":")
    try:
        return torch.distributed.TCPStore(host, int(port), is_master=hosting, timeout=PATIENCE, wait_for_workers=False)  # type: ignore[attr-defined]
    except (ValueError, TypeError, torch.distributed.DistError) as error:
        raise UserError(f"the coordinator '{address}' must be a free HOST:PORT of the first machine: {error}") from None


def _start_workers(work: Path, machine: int) -> bool:
    runtime = read_json(work / ORDER)["recipe"]["runtime"]
    meeting = ["--standalone", "--local-addr=127.0.0.1"]
    if runtime["machines"] > 1:
        host, _, port = runtime["coordinator"].rpartition(":")
        meeting = [f"--nnodes={runtime['machines']}", f"--node-rank={machine}"]
        meeting += [f"--master-addr={host}", f"--master-port={int(port) + 1}"]
    # accelerate's own launcher calls this one for GPUs, and needs MPI for CPUs.
    launcher = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={runtime['processes']}"]
    threads = str(max(torch.get_num_threads() // runtime["processes"], 1))
    environment = {"OMP_NUM_THREADS": threads, **os.environ, DRIVER: str(os.getpid())}
    return not subprocess.run([*launcher, "-m", "rankstack.worker", work], env=environment, check=False).returncode
