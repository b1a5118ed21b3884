"""One of the processes that `launching` starts."""

import os
import sys
from pathlib import Path
from typing import NoReturn

import torch

from rankstack.cache import Cache
from rankstack.child import die_with
from rankstack.core.errors import UserError
from rankstack.core.files import read_json
from rankstack.fitting import Fitting
from rankstack.graph import Graph
from rankstack.launching import COMPLAINT, DRIVER, ORDER
from rankstack.parts import TrainingData
from rankstack.recipe import Recipe, about


def main(work: Path) -> None:
    order = read_json(work / ORDER)
    graph, name = Graph(Recipe.of(order["recipe"])), order["stage"]
    try:
        job = Fitting(graph, TrainingData(graph), Cache(graph.recipe.cache)).job(name, order["fold"], work)
        with about(f"stages.{name}"):
            graph.stages[name].fit(job, Path(order["result"]))
    except UserError as error:
        (work / COMPLAINT).write_text(str(error), encoding="utf-8")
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
