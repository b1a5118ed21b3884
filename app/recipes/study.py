"""A study crosses tasks, architectures, backbones, overrides and seeds. Each cell is an ordinary run."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeInt

from rankstack.core.errors import UserError, unknown
from rankstack.core.files import digest
from rankstack.core.settings import Location, Settings, parse
from rankstack.recipes import loader
from rankstack.recipes.graph import Graph
from rankstack.recipes.loader import Values
from rankstack.recipes.schema import Recipe


def _by_name(value: object) -> object:
    """An axis may be a list, and `null` drops an entry."""
    if isinstance(value, list):
        short = {Path(str(each)).name: each for each in value}
        return short if len(short) == len(value) else {str(each): each for each in value}
    return {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else value


Axis = Annotated[dict[str, Values | str], BeforeValidator(_by_name)]


class StudyConfig(Settings):
    """Any key of a recipe may stand beside these, and then holds for every cell."""

    tasks: Annotated[Axis, Field(min_length=1)]
    """Each task's own part of the recipe, such as its `data`. The name is the task's, unless it sets `task`."""
    architectures: Annotated[Axis, Field(min_length=1)]
    """Each one's `stages`, of which the last is measured; or a recipe's name, in which `{task}` is filled in."""
    backbones: Axis = Field(default_factory=dict)
    """Models, or `backbone` sections. Each in turn is `${vars.backbone}`."""
    overrides: Annotated[dict[str, Values], BeforeValidator(_by_name)] = Field(default_factory=dict)
    """Named changes to the recipe. One that adds a stage has it measured. Include an empty one for no change."""
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] = [0]  # noqa: RUF012 - pydantic copies defaults
    """A system's scores are averaged over them."""
    baseline: str | None = None
    """The system or architecture that the others are set against; the first if not set."""
    output: Location | None = None
    """The folder for its runs and its table; `runs/<study>` if not set."""


@dataclass(frozen=True)
class Cell:
    task: str
    system: str
    seed: int
    values: Values

    @property
    def title(self) -> str:
        return f"{self.task}: {self.system}, seed {self.seed}"


@dataclass(frozen=True)
class Study:
    config: StudyConfig
    shared: Values  # recipe keys from the file
    overriding: Values  # and from the command line
    path: Path
    folder: Path

    @classmethod
    def load(cls, source: str | Path, overrides: Values) -> Self:
        path = loader.locate(source, subfolder=loader.STUDIES)
        from_file = loader.read_recipe(path, subfolder=loader.STUDIES)
        keys, known = from_file.keys() | overrides.keys(), {*StudyConfig.model_fields, *Recipe.model_fields}
        if "seed" in keys:
            raise UserError("seed: a study takes a list, as in seeds=[1].")
        if unknown_names := keys - known:
            raise unknown("setting", min(unknown_names), known - {"seed"})
        (own, shared), (changes, overriding) = _divided(from_file), _divided(overrides)
        own |= {axis: _by_name(own[axis]) for axis in own.keys() & {"tasks", "architectures", "backbones"}}
        if isinstance(tasks := own.get("tasks"), dict):  # so that an override adds to a listed task
            own["tasks"] = {name: {"task": each} if isinstance(each, str) else each for name, each in tasks.items()}
        config = parse(StudyConfig, loader.merged(own, changes))
        study = cls(config, shared, overriding, path, config.output or loader.default_output(source))
        known = {*config.architectures, *(cell.system for cell in study.cells())}
        if config.baseline and config.baseline not in known:
            raise unknown("baseline", config.baseline, known)
        return study

    def cells(self) -> Iterator[Cell]:
        config = self.config
        for task, architecture, change in product(config.tasks, config.architectures, config.overrides or [""]):
            recipes = {name: self._recipe(task, architecture, name, change) for name in config.backbones or [""]}
            if len(set(map(self._identity, recipes.values()))) == 1:  # the backbone makes no difference to it
                recipes = {"": next(iter(recipes.values()))}
            for (backbone, values), seed in product(recipes.items(), dict.fromkeys(config.seeds)):
                system = " / ".join(filter(None, [architecture, backbone, change]))
                yield Cell(task, system, seed, values | {"seed": seed})

    def _recipe(self, task: str, architecture: str, backbone: str, change: str) -> Values:
        config = self.config
        about_task, own = config.tasks[task], config.architectures[architecture]
        about_task = loader.spelt_out({"task": about_task} if isinstance(about_task, str) else about_task)
        about_task = loader.merged({"task": {"name": task}}, about_task)
        own = {"extends": own} if isinstance(own, str) else dict(own)
        changed = config.overrides.get(change, {})
        if parent := own.pop("extends", None):
            base = loader.read_recipe(parent.replace("{task}", about_task["task"]["name"]), self.path.parent)
        else:
            base = {}
            named = own.get("until") or own.get("submit") or next(reversed(own.get("stages") or {}), None)
            new = [name for name, stage in (changed.get("stages") or {}).items() if "kind" in (stage or ())]
            own["until"] = changed.get("submit") or next(reversed(new), named)
        model = config.backbones.get(backbone)
        variables = {"vars": {"backbone": {"model": model} if isinstance(model, str) else model}} if model else {}
        return loader.merged(base, self.shared, about_task, own, variables, changed)

    def _identity(self, values: Values) -> str:
        try:
            graph = Graph(Recipe.layered(values, self.overriding))
        except UserError:  # it is reported when its turn comes
            return digest(values)
        return digest([graph.stages[name].config.model_dump(mode="json") for name in graph.order])


def _divided(values: Values) -> tuple[Values, Values]:
    """Into the study's own keys, and a recipe's."""
    own = {key: value for key, value in values.items() if key in StudyConfig.model_fields}
    return own, {key: value for key, value in values.items() if key not in own}
