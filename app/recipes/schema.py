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

from rankstack.backbones.runtime import Runtime
from rankstack.core.errors import UserError, out_of_memory, unknown
from rankstack.core.settings import Location, Settings, Share, parse
from rankstack.core.task import Task
from rankstack.heads.losses import RankingLoss
from rankstack.recipes import loader, registry
from rankstack.recipes.external_sets import ExternalSet, ItemText
from rankstack.recipes.search_space import Choices, by_dotted_key
from rankstack.stages.base import TRAIN, StageConfig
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
    search: Annotated[dict[str, Choices], BeforeValidator(by_dotted_key)] = Field(default_factory=dict)
    """[What `tune` may try](tuning.md#searching-a-recipe), by key: a list of values, or a range."""
    sets: dict[str, ExternalSet] = Field(default_factory=dict)
    """External training sets, by name."""
    item_text: dict[str, ItemText] = Field(default_factory=dict)
    """More item fields, by name."""
    stages: Annotated[dict[str, SerializeAsAny[StageConfig]], Field(min_length=1)]
    """By name. `null` removes an inherited stage."""

    @classmethod
    def load(
        cls, source: loader.Source, overrides: Sequence[str] = (), settings: Mapping[str, Any] | None = None
    ) -> Self:
        recipe = cls._parsed(loader.read_recipe(source), loader.read_overrides(overrides, settings or {}))
        recipe._mention_short_lists()
        return recipe

    @classmethod
    def of(cls, values: loader.Values) -> Self:
        """The inverse of `values`."""
        return cls.layered(loader.escaped(values), {})

    @classmethod
    def layered(cls, base: loader.Values, overrides: loader.Values) -> Self:
        recipe = cls._parsed(base, overrides)
        if overrides:  # without any, it is a recipe that the user has loaded before
            recipe._mention_short_lists()
        return recipe

    @classmethod
    def _parsed(cls, base: loader.Values, overrides: loader.Values) -> Self:
        values = loader.combine(base, overrides)
        if unknown_names := values.keys() - cls.model_fields.keys():
            raise unknown("setting", min(map(str, unknown_names)), [*cls.model_fields, "extends"])
        task = build_task(values.get("task"))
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
        return build_task(self.task)

    @property
    def data_path(self) -> Path:
        if self.data is None:
            raise UserError("say where the data is, with data=DIR.")
        path = self.plugin.sample if self.data == Path(SAMPLE) else self.data
        if path is None or not path.exists():
            raise UserError(f"data: {self.data} doesn't exist.")
        return path

    def values(self) -> loader.Values:
        """Everything resolved, as plain values. The variables have done their work, and `search` may name them."""
        return self.model_dump(mode="json", exclude={"vars", "search"})

    def component_names(self) -> set[str]:
        """Of its task, its kinds of stage and its losses."""
        stages = self.values()["stages"].values()
        losses = [stage["loss"].get("kind") for stage in stages if isinstance(stage.get("loss"), dict)]
        return {self.task["name"], *(stage["kind"] for stage in stages), *losses}

    def _mention_short_lists(self) -> None:
        for name, stage in self.stages.items():
            stage.mention_shortfall(name, self.plugin.submission_depth or 0)


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Say which part of the recipe an error concerns."""
    try:
        yield
    except UserError as error:
        if not str(error).startswith(subject):
            error.args = (f"{subject}: {error}",)
        raise
    except torch.OutOfMemoryError:
        raise UserError(f"{subject}: {out_of_memory()}") from None


def build_task(values: object) -> Task[Any]:
    if not isinstance(values, dict) or "name" not in values:
        raise UserError(f"task is required. Choose from: {', '.join(sorted(registry.names('tasks')))}.")
    plugin = registry.task_class(str(values["name"]))
    return plugin(parse(plugin.Config, {key: value for key, value in values.items() if key != "name"}, "task."))


def _stage(name: str, stages: Mapping[str, Any], task: Task[Any]) -> StageConfig:
    complete = [other for other, values in stages.items() if isinstance(values, dict) and "kind" in values]
    if name not in complete:
        raise UserError(f"stages.{name} has no kind, so it is an {unknown('stage', name, complete)}")
    with error_context(f"stages.{name}"):
        schema = registry.stage_class(str(stages[name]["kind"])).Config
    values = schema.defaults(task, stages[name]) | stages[name]
    if "loss" in values and "loss" in schema.model_fields and schema.model_fields["loss"].annotation is RankingLoss:
        values["loss"] = _loss(values["loss"], f"stages.{name}.loss")
    return parse(schema, values, f"stages.{name}.").deepened(task.submission_depth or 0)


def _loss(values: object, key: str) -> RankingLoss:
    settings = {"kind": "softmax"} | (values if isinstance(values, dict) else {"kind": values})
    with error_context(key):
        return parse(registry.loss_class(str(settings["kind"])), settings, f"{key}.")
