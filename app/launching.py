"""Trains one model on several processes. Only that training is distributed; the run itself stays one driver."""

import subprocess
import sys
from pathlib import Path

from rankstack.core.errors import UserError
from rankstack.core.files import write_json
from rankstack.recipe import Recipe

ORDER, COMPLAINT = "order.json", "complaint.txt"


def launch(recipe: Recipe, stage: str, fold: int | None, result: Path, work: Path) -> None:
    """All that the stage reads must be in the cache already."""
    write_json(work / ORDER, {"recipe": recipe.values(), "stage": stage, "fold": fold, "result": str(result)})
    (work / COMPLAINT).unlink(missing_ok=True)
    # accelerate's own launcher calls this one for GPUs, and needs MPI for CPUs.
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={recipe.runtime.processes}", "-m", "rankstack.worker", str(work)]
    if subprocess.run(command, check=False).returncode:
        complaint = work / COMPLAINT
        raise UserError(
            complaint.read_text("utf-8") if complaint.exists() else f"{stage}: a process failed; see above."
        )
