"""Finds tasks, kinds of stage and losses by name: through entry points, or in a file that the name gives."""

from collections.abc import Collection
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from rankstack.core.errors import UserError, unknown
from rankstack.core.task import Task
from rankstack.heads.base import Head
from rankstack.heads.losses import RankingLoss
from rankstack.recipes import plugins
from rankstack.stages.base import BaseStage
from rankstack.stages.neural import stage_for


def names(*groups: str) -> dict[str, EntryPoint]:
    return {point.name: point for group in groups for point in entry_points(group=f"rankstack.{group}")}


def outside_packages(used: Collection[str]) -> list[str]:
    """The installed plugins that bring any of these tasks, kinds of stage and losses."""
    points = [point for name, point in names("tasks", "heads", "stages", "losses").items() if name in used]
    return sorted({point.dist.name for point in points if point.dist} - {"rankstack"})


def task_class(name: str) -> type[Task[Any]]:
    found: type[Task[Any]] = _find("task", name, ("tasks",), Task)[0]
    return found


def task_version(name: str) -> str | None:
    """For cache keys: a task's code also reaches models, as when its metric stops their training."""
    return _find("task", name, ("tasks",), Task)[1]


def stage_class(kind: str) -> type[BaseStage[Any]]:
    found, version = _find("stage kind", kind, ("heads", "stages"), Head, BaseStage)
    stage: type[BaseStage[Any]] = stage_for(found) if issubclass(found, Head) else found
    stage.version = version or stage.version
    return stage


def loss_class(kind: str) -> type[RankingLoss]:
    found, version = _find("loss", kind, ("losses",), RankingLoss)
    loss: type[RankingLoss] = found
    loss.version = version or loss.version
    return loss


def _find(what: str, name: str, groups: tuple[str, ...], *bases: type) -> tuple[Any, str | None]:
    """The class and, unless it is rankstack's own, a version that follows its code."""
    reference = plugins.FILE_REFERENCE.fullmatch(name)
    found = (
        plugins.load_class(Path(reference[1]).absolute(), reference[2]) if reference else _installed(what, name, groups)
    )
    if not (isinstance(found[0], type) and issubclass(found[0], bases)):
        raise UserError(f"{name} is no {what}: it has to subclass {' or '.join(base.__name__ for base in bases)}.")
    return found


@cache
def _installed(what: str, name: str, groups: tuple[str, ...]) -> tuple[Any, str | None]:
    if name not in (points := names(*groups)):
        raise unknown(what, name, points)
    point = points[name]
    return point.load(), None if point.module.startswith("rankstack.") else plugins.package_version(point)
