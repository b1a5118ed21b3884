"""Scores with replicas of a model, each in a process of its own with its share of a machine's GPUs or cores."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from rankstack.backbones.runtime import Runtime
from rankstack.core.data import RankingSet
from rankstack.core.shard import Shard
from rankstack.distributed.child import Child, OutOfTimeError
from rankstack.distributed.cluster import Cluster, Machine
from rankstack.distributed.slot import Slot
from rankstack.recipes import loader
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe, error_context
from rankstack.stages.base import AppliedStage, Model, Output, join_outputs
from rankstack.stages.common.search import PerCatalogue

Arguments = Sequence[tuple[Any, ...]]  # for each replica in turn, and perhaps for just the first few


class Replicas(Model):
    """The processes outlive each model, since they take seconds to start."""

    def __init__(self, recipe: Recipe, cluster: Cluster) -> None:
        self.recipe, self.cluster = recipe, cluster
        self.deadline: float | None = None  # past it, whatever this machine's are doing is given up
        self._pool = _Pool()
        self._machines: list[Machine] = []  # the others, while they have replicas
        self._layout = (0, 0)  # the replicas on each machine, and the GPUs of each

    @property
    def count(self) -> int:
        return self._layout[0] * (1 + len(self._machines))

    def load(self, stage: AppliedStage[Any], folder: Path, gpus_each: int) -> None:
        runtime = self.recipe.runtime.model_copy(update={"processes": gpus_each, "machines": 1})
        stages = self.recipe.stages | {stage.name: stage.config}
        own = self.recipe.model_copy(update={"stages": stages, "runtime": runtime})
        per_machine = self.recipe.runtime.process_count // gpus_each
        self._layout, self._machines = (per_machine, gpus_each), list(self.cluster.call_up())
        self._stage, self._share_catalogue = stage.name, PerCatalogue(self._encode_catalogue)
        # Replies are saved in SQLite, which several machines can't safely write to.
        caches = [own.cache, *(machine.folder for machine in self._machines)]
        recipes = [own.values() | {"cache": str(cache)} for cache in caches for _ in range(per_machine)]
        self._ask(_load, [(values, stage.name, folder.absolute()) for values in recipes])

    def prepare(self, data: RankingSet) -> None:
        if self.count > 1:
            self._share_catalogue(data)
        self._use("prepare", [(data,)] * self.count)

    def __call__(self, shard: Shard) -> Output:
        if shard.data.shared and self.count > 1:
            self._share_catalogue(shard.data)
        turns = pd.factorize(shard.data.queries["siblings"])[0] % self.count
        pieces = [shard.select(turns == turn) for turn in np.unique(turns)] if turns.any() else [shard]
        return join_outputs(self._use("__call__", [(piece,) for piece in pieces]))

    def save_catalogue_work(self, data: RankingSet, folder: Path) -> None:
        if self.count > 1:
            self._share_catalogue(data)
        self._use("save_catalogue_work", [(data, folder)])

    def close(self) -> None:
        with suppress(OutOfTimeError):  # then they have been stopped, which frees as much
            self._ask(_clear, [(self.recipe.runtime,)] * self.count)

    def stop(self) -> None:
        """It waits for no other machine, where whatever is asked next comes after."""
        self._pool.stop()
        for machine in self._machines:
            machine.start(stop_here)
        self._layout, self._machines = (0, 0), []

    def _encode_catalogue(self, data: RankingSet) -> None:
        """Each replica encodes a share of the items, and then takes all the shares."""
        shares = [(replace(data, items=data.items.iloc[nth :: self.count]),) for nth in range(self.count)]
        if done := [work for work in self._use("catalogue_work", shares) if work is not None]:
            self._use("add_catalogue_work", [(done,)] * self.count)

    def _use(self, method: str, arguments: Arguments) -> list[Any]:
        return self._ask(_use, [(self._stage, method, *own) for own in arguments])

    def _ask(self, function: Callable[..., object], arguments: Arguments) -> list[Any]:
        if not arguments:
            return []
        size = self._layout[0]
        here, *elsewhere = (arguments[start : start + size] for start in range(0, len(arguments), size))
        busy = self._machines[: len(elsewhere)]
        try:
            for machine, own in zip(busy, elsewhere, strict=True):
                machine.start(_ask_here, self._layout, function, own)
            results = self._pool.ask(self._layout, function, here, self.deadline)
            return results + [result for machine in busy for result in machine.result()]
        except BaseException:
            self.stop()
            raise


class _Pool:
    """One machine's processes."""

    def __init__(self) -> None:
        self._children: list[Child] = []

    def ask(
        self, layout: tuple[int, int], function: Callable[..., object], arguments: Arguments, by: float | None = None
    ) -> list[Any]:
        count, gpus_each = layout
        if len(self._children) != count:
            self.stop()
            self._children = [Child(_environment(number, count, gpus_each)) for number in range(count)]
        busy = self._children[: len(arguments)]
        for child, own in zip(busy, arguments, strict=True):
            child.start(function, *own)
        return [child.result(by) for child in busy]

    def stop(self) -> None:
        while self._children:
            self._children.pop().close()


def _environment(number: int, count: int, gpus_each: int) -> dict[str, str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[number * gpus_each : (number + 1) * gpus_each]),
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1)),
        "RANK": str(number),
    }


# On a machine that has joined:
_pool = _Pool()


def _ask_here(layout: tuple[int, int], function: Callable[..., object], arguments: Arguments) -> list[Any]:
    return _pool.ask(layout, function, arguments)


def stop_here() -> None:
    _pool.stop()


# In a child:
_slot = Slot()


def _load(values: loader.Values, name: str, folder: Path) -> None:
    recipe = Recipe.of(values)
    with error_context(f"stages.{name}"):
        _slot.load(Graph(recipe).applied[name], folder, recipe.runtime)


def _use(name: str, method: str, *arguments: object) -> object:
    with error_context(f"stages.{name}"):
        return getattr(_slot.model, method)(*arguments)


def _clear(runtime: Runtime) -> None:
    _slot.clear(runtime)
