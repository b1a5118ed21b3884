"""A recipe: a task, its data, a split, a runtime and named stages, all checked against their types."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import platformdirs
import torch
from pydantic import BeforeValidator, Field, PositiveInt, SerializeAsAny

from rankstack import layering, registry
from rankstack.backbones.runtime import Runtime
from rankstack.core.errors import UserError, out_of_memory, unknown
from rankstack.core.progress import say
from rankstack.core.settings import Location, Settings, Share, parse
from rankstack.core.task import Task
from rankstack.external import ExternalSet, ItemText
from rankstack.stages.base import RECALL_DEPTH, TRAIN, RecallConfig, StageConfig
from rankstack.stages.lexical import LexicalConfig
from rankstack.trainers.folds import Split

SAMPLE = "sample"
NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)


def default_cache() -> Path:
    return Path(os.environ.get("RANKSTACK_CACHE") or platformdirs.user_cache_dir("rankstack")).absolute()


def _data_location(path: object) -> object:
    """Before it is a Path, in which ./sample would be the same as sample."""
    return Path(path).expanduser().absolute() if isinstance(path, str) and path != SAMPLE else path


class Recipe(Settings):
    task: dict[str, Any]
    """The task's `name`, and its own settings. `task: eedi` is short for `task: {name: eedi}`."""
    data: Annotated[Path, BeforeValidator(_data_location)] | None = None
    """The task's data folder, as downloaded. `sample` is the task's bundled sample."""
    output: Location | None = None
    """The run's folder; `runs/<recipe>` if not set."""
    cache: Location = Field(default_factory=default_cache)
    """Where models and scores are kept between runs; `$RANKSTACK_CACHE` or the user's cache folder if not set."""
    extra: Location | None = None
    """The folder that relative paths in `sets` and `item_text` start from."""
    profile: str | None = None
    """`cpu`, `gpu`, `kaggle-t4` or a YAML file: defaults for `runtime`."""
    runtime: Runtime = Runtime()
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    split: Split = Split()
    limit: PositiveInt | None = None
    """Train on this many groups only, for a trial."""
    until: str | None = None
    """Run only this stage and those that it needs."""
    submit: str | None = None
    """The stage to submit. If not set, the one that validates best, leaving out any that serve only in training."""
    unseen_share: Share | None = None
    """Also report the metric reweighted to this share of unseen labels."""
    vars: dict[str, Any] = Field(default_factory=dict)
    """Values to use elsewhere as `${vars.name}`."""
    sets: dict[str, ExternalSet] = Field(default_factory=dict)
    """External training sets, by name."""
    item_text: dict[str, ItemText] = Field(default_factory=dict)
    """More item fields, by name."""
    stages: Annotated[dict[str, SerializeAsAny[StageConfig]], Field(min_length=1)]
    """By name. `null` removes an inherited stage."""

    @classmethod
    def load(cls, source: str | Path, overrides: Sequence[str] = (), settings: Mapping[str, Any] | None = None) -> Self:
        recipe = cls._parsed(layering.read_recipe(source), layering.read_overrides(overrides, settings or {}))
        recipe._mention_short_lists()
        return recipe

    @classmethod
    def of(cls, values: layering.Values) -> Self:
        """The inverse of `values`."""
        return cls.layered(layering.escaped(values), {})

    @classmethod
    def layered(cls, base: layering.Values, overrides: layering.Values) -> Self:
        recipe = cls._parsed(base, overrides)
        if overrides:  # without any, it is a recipe that the user has loaded before
            recipe._mention_short_lists()
        return recipe

    @classmethod
    def _parsed(cls, base: layering.Values, overrides: layering.Values) -> Self:
        values = layering.combine(base, overrides)
        if strangers := values.keys() - cls.model_fields.keys():
            raise unknown("setting", min(map(str, strangers)), [*cls.model_fields, "extends"])
        task = _task(values.get("task"))
        values["task"] = {"name": values["task"]["name"], **task.config.model_dump(mode="json")}
        for section in ("sets", "item_text", "stages"):
            if isinstance(values.get(section), dict):
                values[section] = {str(name): each for name, each in values[section].items() if each is not None}
        if isinstance(stages := values.get("stages"), dict):
            values["stages"] = {name: _stage(name, stages, task) for name in stages}
        recipe = parse(cls, values)
        names = [*recipe.stages, *recipe.sets, *recipe.item_text]
        for name in names:
            if not NAME.fullmatch(name) or name == TRAIN or names.count(name) > 1:
                raise UserError(f"'{name}': stages, sets and fields need distinct names of letters, digits and _.")
        return recipe

    @cached_property
    def plugin(self) -> Task[Any]:
        return _task(self.task)

    @property
    def data_path(self) -> Path:
        if self.data is None:
            raise UserError("say where the data is, with data=DIR.")
        path = self.plugin.sample if self.data == Path(SAMPLE) else self.data
        if path is None or not path.exists():
            raise UserError(f"data: {self.data} doesn't exist.")
        return path

    def values(self) -> layering.Values:
        """Everything resolved, as plain values. The variables have done their work, and are left out."""
        return self.model_dump(mode="json", exclude={"vars"})

    def _mention_short_lists(self) -> None:
        wanted = self.plugin.submission_depth or 0
        for name, stage in self.stages.items():
            if isinstance(stage, RecallConfig) and stage.depth and wanted > max(stage.depth, RECALL_DEPTH):
                say(f"{name} lists only {stage.depth} items. To fill task.depth, set stages.{name}.depth={wanted}.")


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Say which part of the recipe an error concerns."""
    try:
        yield
    except UserError as error:
        if not str(error).startswith(subject):
            error.args = (f"{subject}: {error}",)
        raise
    except torch.OutOfMemoryError:
        raise UserError(f"{subject}: {out_of_memory()}") from None


def _task(values: object) -> Task[Any]:
    if not isinstance(values, dict) or "name" not in values:
        raise UserError(f"task is required. Choose from: {', '.join(sorted(registry.names('tasks')))}.")
    plugin = registry.task_class(str(values["name"]))
    return plugin(parse(plugin.Config, {key: value for key, value in values.items() if key != "name"}, "task."))


def _stage(name: str, stages: Mapping[str, Any], task: Task[Any]) -> StageConfig:
    complete = [other for other, values in stages.items() if isinstance(values, dict) and "kind" in values]
    if name not in complete:
        raise UserError(f"stages.{name} has no kind, so it is an {unknown('stage', name, complete)}")
    with about(f"stages.{name}"):
        schema = registry.stage_class(str(stages[name]["kind"])).Config
    defaults: dict[str, Any] = {key: text for key, text in task.wording.items() if key in schema.model_fields}
    if issubclass(schema, LexicalConfig):
        defaults |= schema.defaults(task, stages[name])
    return _deep_enough(parse(schema, defaults | stages[name], f"stages.{name}."), task.submission_depth or 0)


def _deep_enough(stage: StageConfig, wanted: int) -> StageConfig:
    """A search with no depth of its own lists as many items as the submission does."""
    if isinstance(stage, RecallConfig) and not stage.depth and wanted > max(stage.train_depth or 0, RECALL_DEPTH):
        return stage.model_copy(update={"depth": wanted})
    return stage
