"""Scores with replicas of a model, each in a process of its own with its share of the GPUs or cores."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from rankstack.core.shard import Shard
from rankstack.distributed.child import Child, OutOfTimeError
from rankstack.recipes import loader
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe, error_context
from rankstack.stages.base import AppliedStage, Model, Output, join_outputs

_loaded: dict[str, Model] = {}  # in a child: its one model, by stage


class Replicas(Model):
    """The processes outlive each model, since they take seconds to start."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.children: list[Child] = []
        self.deadline: float | None = None  # past it, whatever they are doing is given up

    def load(self, stage: AppliedStage[Any], folder: Path, gpus_each: int) -> None:
        runtime = self.recipe.runtime
        if len(self.children) != (count := runtime.process_count // gpus_each):
            self.stop()
            self.children = [Child(_environment(number, count, gpus_each)) for number in range(count)]
        stages = self.recipe.stages | {stage.name: stage.config}
        own = self.recipe.model_copy(
            update={"stages": stages, "runtime": runtime.model_copy(update={"processes": gpus_each})}
        )
        self._ask(_load, [(own.values(), stage.name, folder)] * count)

    def __call__(self, shard: Shard) -> Output:
        turns = pd.factorize(shard.data.queries["siblings"])[0] % len(self.children)
        pieces = [shard.select(turns == turn) for turn in np.unique(turns)] if turns.any() else [shard]
        return join_outputs(self._ask(_score, [(piece,) for piece in pieces]))

    def close(self) -> None:
        with suppress(OutOfTimeError):  # then they have been stopped, which frees as much
            self._ask(_close, [()] * len(self.children))

    def stop(self) -> None:
        while self.children:
            self.children.pop().close()

    def _ask(self, function: Callable[..., object], arguments: list[tuple[Any, ...]]) -> list[Any]:
        busy = self.children[: len(arguments)]
        try:
            for child, own in zip(busy, arguments, strict=True):
                child.start(function, *own)
            return [child.result(self.deadline) for child in busy]
        except BaseException:
            self.stop()
            raise


def _environment(number: int, count: int, gpus_each: int) -> dict[str, str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[number * gpus_each : (number + 1) * gpus_each]),
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1)),
        "RANK": str(number),
    }


def _load(values: loader.Values, name: str, folder: Path) -> None:
    recipe = Recipe.of(values)
    recipe.runtime.free_memory()
    with error_context(f"stages.{name}"):
        _loaded[name] = Graph(recipe).applied[name].load(folder, recipe.runtime)


def _score(shard: Shard) -> Output:
    ((name, model),) = _loaded.items()
    with error_context(f"stages.{name}"):
        return model(shard)


def _close() -> None:
    while _loaded:
        _loaded.popitem()[1].close()
