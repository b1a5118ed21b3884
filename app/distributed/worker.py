"""One of the processes that the launcher starts."""

import os
import sys
from pathlib import Path
from typing import NoReturn

import torch

from rankstack.core.errors import UserError
from rankstack.core.files import read_json
from rankstack.distributed.child import die_with
from rankstack.distributed.launcher import DRIVER, ERROR, JOB
from rankstack.pipeline.shared_job import shared_job
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe, error_context


def main(work: Path) -> None:
    described = read_json(work / JOB)
    graph, name = Graph(Recipe.of(described["recipe"])), described["stage"]
    try:
        job = shared_job(work, graph.recipe.runtime)
        with error_context(f"stages.{name}"):
            graph.stages[name].fit(job, Path(described["result"]))
    except UserError as error:
        (work / ERROR).write_text(str(error), encoding="utf-8")
        sys.exit(2)


def leave() -> NoReturn:
    """Together, and without Python's own shutdown, during which Gloo's threads now and then abort the process."""
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    die_with(int(os.environ[DRIVER]))
    main(Path(sys.argv[1]))
    leave()
