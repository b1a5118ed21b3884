"""Trains one model on several processes. Only that training runs under torchrun; the run itself stays one driver."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json
from rankstack.distributed.cluster import Cluster
from rankstack.recipes.schema import Recipe

JOB, ERROR, DRIVER = "job.json", "error.txt", "RANKSTACK_DRIVER"


class Launcher:
    """Other machines can join while it is entered. `shared` is a folder that all of them see."""

    def __init__(self, recipe: Recipe, shared: Path) -> None:
        self.recipe, self.shared, self.cluster = recipe, shared, Cluster()

    def __enter__(self) -> None:
        runtime = self.recipe.runtime
        if runtime.machines > 1:
            self.cluster.open(runtime.coordinator, runtime.machines, self.shared)

    def __exit__(self, *_: object) -> None:
        self.cluster.close()

    def train(self, stage: str, result: Path, work: Path) -> None:
        """The job's rows must be in `work` already."""
        values = self.recipe.values()
        values["runtime"]["processes"] = self.recipe.runtime.process_count
        write_json(work / JOB, {"recipe": values, "stage": stage, "result": str(result)})
        (work / ERROR).unlink(missing_ok=True)
        others = self.cluster.call_up()
        for machine in others:
            machine.start(run_workers, work, machine.number)
        run_workers(work, machine=0)
        for machine in others:
            machine.result()


def run_workers(work: Path, machine: int) -> None:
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
    if subprocess.run([*launcher, "-m", "rankstack.distributed.worker", work], env=environment, check=False).returncode:
        error = work / ERROR
        raise UserError(error.read_text("utf-8") if error.exists() else "a process failed; see its machine's output.")
