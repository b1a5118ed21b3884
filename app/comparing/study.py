"""A study crosses tasks, architectures, backbones, overrides and seeds. Each cell is an ordinary run."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeInt

from rankstack import layering
from rankstack.child import Child
from rankstack.comparing.systems import System, check_comparable
from rankstack.core.errors import UserError, unknown
from rankstack.core.files import digest
from rankstack.core.progress import say
from rankstack.core.settings import Location, Settings, parse
from rankstack.graph import Graph
from rankstack.layering import Values
from rankstack.recipe import Recipe
from rankstack.running import run_recipe
from rankstack.saved_run import SavedRun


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
        path = layering.locate(source, shelf=layering.STUDIES)
        from_file = layering.read_recipe(path, shelf=layering.STUDIES)
        keys, known = from_file.keys() | overrides.keys(), {*StudyConfig.model_fields, *Recipe.model_fields}
        if "seed" in keys:
            raise UserError("seed: a study takes a list, as in seeds=[1].")
        if strangers := keys - known:
            raise unknown("setting", min(strangers), known - {"seed"})
        (own, shared), (changes, overriding) = _divided(from_file), _divided(overrides)
        own |= {axis: _by_name(own[axis]) for axis in own.keys() & {"tasks", "architectures", "backbones"}}
        if isinstance(tasks := own.get("tasks"), dict):  # so that an override adds to a listed task
            own["tasks"] = {name: {"task": each} if isinstance(each, str) else each for name, each in tasks.items()}
        config = parse(StudyConfig, layering.merged(own, changes))
        study = cls(config, shared, overriding, path, config.output or layering.default_output(source))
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

    def run(self) -> tuple[list[System], dict[str, str]]:
        """Each cell gets a process of its own, so that its peak memory is its own, and so is any crash."""
        runs: dict[tuple[str, str], list[SavedRun]] = {}
        cells, failures = list(self.cells()), {}
        for number, cell in enumerate(cells, 1):
            say(f"[{number}/{len(cells)}] {cell.title}")
            folder = self.folder.joinpath(*map(_folder_name, (cell.task, cell.system, f"seed {cell.seed}")))
            try:
                Graph(Recipe.layered(cell.values, self.overriding))
                with closing(Child()) as child:
                    child.start(_run_cell, cell.values, self.overriding, folder, self.path)
                    child.result()
                earlier = [System(*names, seeds) for names, seeds in runs.items() if names[0] == cell.task]
                check_comparable([*earlier, System(cell.task, cell.system, [SavedRun(folder)])])
                runs.setdefault((cell.task, cell.system), []).append(SavedRun(folder))
            except (UserError, RuntimeError, OSError) as error:
                failures[cell.title] = str(error)
                say(f"FAILED {cell.title}: {error}")
        if not runs:
            raise UserError(f"every cell failed. The first, {cells[0].title}: {failures[cells[0].title]}")
        return [System(task, name, seeds) for (task, name), seeds in runs.items()], failures

    def _recipe(self, task: str, architecture: str, backbone: str, change: str) -> Values:
        config = self.config
        about_task, own = config.tasks[task], config.architectures[architecture]
        about_task = layering.spelt_out({"task": about_task} if isinstance(about_task, str) else about_task)
        about_task = layering.merged({"task": {"name": task}}, about_task)
        own = {"extends": own} if isinstance(own, str) else dict(own)
        changed = config.overrides.get(change, {})
        if parent := own.pop("extends", None):
            base = layering.read_recipe(parent.replace("{task}", about_task["task"]["name"]), self.path.parent)
        else:
            base = {}
            named = own.get("until") or own.get("submit") or next(reversed(own.get("stages") or {}), None)
            new = [name for name, stage in (changed.get("stages") or {}).items() if "kind" in (stage or ())]
            own["until"] = changed.get("submit") or next(reversed(new), named)
        model = config.backbones.get(backbone)
        variables = {"vars": {"backbone": {"model": model} if isinstance(model, str) else model}} if model else {}
        return layering.merged(base, self.shared, about_task, own, variables, changed)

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


def _run_cell(values: Values, overrides: Values, folder: Path, source: Path) -> None:
    run_recipe(Recipe.layered(values, overrides), folder, source)


def _folder_name(name: str) -> str:
    plain = name.replace(" / ", "--").replace("seed ", "seed-")
    return plain if re.fullmatch(r"\w[\w.-]*", plain) else re.sub(r"\W+", "-", f"{plain} {digest(name)[:6]}")
