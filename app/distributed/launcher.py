"""Trains one model on several processes. Only that training is distributed; the run itself stays one driver.

Other machines share the driver's cache folder, and read from its TCP store where in that folder each job lies.
"""

import os
import subprocess
import sys
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch

from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json
from rankstack.core.progress import say
from rankstack.recipes.schema import Recipe

JOB, ERROR, DRIVER = "job.json", "error.txt", "RANKSTACK_DRIVER"
STORE_TIMEOUT = timedelta(days=7)  # a machine waits through all the stages that the driver runs alone


class Launcher:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._jobs = recipe, count()
        self._store: Any = None

    def __enter__(self) -> None:
        if self.recipe.runtime.machines > 1:
            self._store = open_store(self.recipe.runtime.coordinator, hosting=True)

    def __exit__(self, *_: object) -> None:
        self._store = None  # which ends `join` on the other machines

    def train(self, stage: str, left_out: tuple[int, ...], result: Path, work: Path) -> None:
        """All that the stage reads must be in the cache already."""
        runtime = self.recipe.runtime
        values = self.recipe.values()
        values["runtime"]["processes"] = runtime.process_count
        write_json(work / JOB, {"recipe": values, "stage": stage, "left_out": left_out, "result": str(result)})
        (work / ERROR).unlink(missing_ok=True)
        if self._store:
            say(f"{stage}: calling {runtime.machines - 1} more machines, with `rankstack join {runtime.coordinator}`")
            self._store.set(f"job {next(self._jobs)}", work.name)
        if not start_workers(work, machine=0):
            error = work / ERROR
            raise UserError(error.read_text("utf-8") if error.exists() else "a process failed; see above.")


def open_store(address: str | None, hosting: bool) -> Any:
    host, _, port = (address or "").rpartition(":")
    try:
        store = torch.distributed.TCPStore  # type: ignore[attr-defined]
        return store(host, int(port), is_master=hosting, timeout=STORE_TIMEOUT, wait_for_workers=False)
    except (ValueError, TypeError, torch.distributed.DistError) as error:
        raise UserError(f"the coordinator '{address}' must be a free HOST:PORT of the first machine: {error}") from None


def start_workers(work: Path, machine: int) -> bool:
    runtime = read_json(work / JOB)["recipe"]["runtime"]
    meeting = ["--standalone", "--local-addr=127.0.0.1"]
    if runtime["machines"] > 1:
        host, _, port = runtime["coordinator"].rpartition(":")
        meeting = [f"--nnodes={runtime['machines']}", f"--node-rank={machine}"]
        meeting += [f"--master-addr={host}", f"--master-port={int(port) + 1}"]
    # accelerate's own launcher calls this one for GPUs, and needs MPI for CPUs.
    launcher = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={runtime['processes']}"]
    threads = str(max(torch.get_num_threads() // runtime["processes"], 1))
    environment = {"OMP_NUM_THREADS": threads, **os.environ, DRIVER: str(os.getpid())}
    return not subprocess.run(
        [*launcher, "-m", "rankstack.distributed.worker", work], env=environment, check=False
    ).returncode
