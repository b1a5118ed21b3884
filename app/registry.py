"""Finds tasks and stage kinds by name: the bundled ones, and outside plugins by their entry points."""

from collections.abc import Collection
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from rankstack.core.errors import unknown
from rankstack.core.task import Task
from rankstack.heads.base import Head
from rankstack.plugin_code import code_digest
from rankstack.stages.base import Stage
from rankstack.stages.neural import stage_for


def names(group: str) -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=f"rankstack.{group}")}


def outside_packages(task: str, kinds: Collection[str]) -> list[str]:
    """The plugins that bring this task and these kinds of stage."""
    points = [names("tasks")[task], *((names("heads") | names("stages"))[kind] for kind in kinds)]
    return sorted({point.dist.name for point in points if point.dist} - {"rankstack"})


def task_class(name: str) -> type[Task[Any]]:
    if name not in (tasks := names("tasks")):
        raise unknown("task", name, tasks)
    found: type[Task[Any]] = tasks[name].load()
    return found


@cache
def task_version(name: str) -> str | None:
    """For cache keys: a task's code also reaches models, as when its metric stops their training."""
    point = names("tasks")[name]
    return None if point.module.startswith("rankstack.") else code_digest(point)


@cache
def stage_class(kind: str) -> type[Stage[Any]]:
    if kind not in (kinds := names("heads") | names("stages")):
        raise unknown("stage kind", kind, kinds)
    found = kinds[kind].load()
    stage: type[Stage[Any]] = stage_for(found) if issubclass(found, Head) else found
    if not found.__module__.startswith("rankstack."):
        stage.version = code_digest(kinds[kind])
    return stage
