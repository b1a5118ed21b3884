"""A run's folder: what goes into it, how it is replaced safely, and how it is read back."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from rankstack.artifacts.migrations import FORMAT, migrate
from rankstack.artifacts.protected_files import inputs_of
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.engines.openai import KEY_VARIABLE
from rankstack.core.checksums import checksums, is_well_formed
from rankstack.core.errors import UserError
from rankstack.core.files import StrPath, check_writable, files_under, is_within, read_json, write_json
from rankstack.core.settings import Affects
from rankstack.core.task import Task
from rankstack.pipeline.cascade import Fitted, Models
from rankstack.pipeline.datasets import Part
from rankstack.recipes import loader, plugins
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe, build_task, error_context
from rankstack.stages.common.combination import Combination

MANIFEST = "run.json"
CATALOGUE, METRICS = "catalogue.parquet", "metrics.json"
FOLDS, EXACT_FOLDS = "folds.csv", "folds.parquet"
FILES = ("config.yaml", METRICS, FOLDS, EXACT_FOLDS, CATALOGUE)
CODE, COMBINATION = "code", "combination.json"
TRUST = "trust_remote_code"
FOLDERS = (CODE, "generated", "item_text", "models", "scores", "validation")
TRAVELLING = ("device", "precision", "batch_tokens", "quantize_to_fit", "fast_paths")  # the rest describe one machine
NEEDED_TO_PREDICT = ("models/", "item_text/", "base/")


def check_output(folder: Path, *more_contents: str) -> None:
    """Refuse, before any training, a folder that can't be written, or whose other files would be overwritten."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"output: {folder} is a file. Name a folder.")
    check_writable(folder, "output")
    ours = {name.split("/")[0] for name in own_files(folder)}
    _refuse_foreign_files(folder, [name for name in (*FILES, *FOLDERS, *more_contents) if name not in ours])


@contextmanager
def writing_run(folder: Path, manifest: Mapping[str, Any]) -> Iterator[Path]:
    """Yield an empty folder whose files then replace those that rankstack wrote in `folder`, and no others.

    The manifest may hold the `checksums` of files that are copied as they are. The others are computed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".rankstack.lock"):
        staging = folder / ".rankstack.staging"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            old, new = own_files(folder), files_under(staging)
            _refuse_foreign_files(folder, [name for name in new if name not in old])
            known = manifest.get("checksums", {})
            sums = known | checksums({name: path for name, path in new.items() if name not in known})
            # Until the last line the run reads as unfinished, and a crash leaves every file accounted for.
            write_json(folder / MANIFEST, {"format": FORMAT, "files": sorted({*old, *new})})
            for name in old:
                (folder / name).unlink(missing_ok=True)
                for parent in list(Path(name).parents)[:-1]:
                    with suppress(OSError):
                        (folder / parent).rmdir()
            for name, path in new.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.replace(folder / name)
            write_json(folder / MANIFEST, {"format": FORMAT, **manifest, "files": sorted(new), "checksums": sums})
        finally:
            shutil.rmtree(staging)


def with_own_code(recipe: loader.Values) -> tuple[loader.Values, dict[str, Path]]:
    """The recipe with each Python file that it names moved into the run's folder, and the files to copy there."""
    folders: dict[Path, str] = {}
    files = {}

    def inside(file: Path) -> Path:
        file = file.absolute()
        folder = folders.setdefault(file.parent, f"{CODE}/{len(folders)}")
        for source in plugins.local_sources(file).values():
            files[f"{folder}/{source.relative_to(file.parent).as_posix()}"] = source
        return Path(folder, file.name)

    return plugins.with_files(recipe, inside), files


def belongs_to_a_run(path: Path) -> bool:
    """Whether any run or bundle lists this file."""
    path = path.resolve()
    for folder in path.parents:
        with suppress(UserError):  # another program's run.json
            if (names := own_files(folder)) and path.relative_to(folder).as_posix() in (MANIFEST, *names):
                return True
    return False


def own_files(folder: Path) -> list[str]:
    if not (folder / MANIFEST).exists():
        return []
    # Only names that are really below the folder, whatever the manifest says.
    return [name for name in _read_manifest(folder)["files"] if is_within(folder / name, folder)]


def _refuse_foreign_files(folder: Path, names: Sequence[str]) -> None:
    for name in names:
        if (folder / name).exists():
            raise UserError(f"output: {folder / name} wasn't written by rankstack. Move it, or choose another folder.")


def _read_manifest(folder: Path) -> dict[str, Any]:
    match manifest := read_json(folder / MANIFEST):
        case {"format": int(version)} if version > FORMAT:
            raise UserError(
                f"{folder} has format {version}, and this rankstack reads up to {FORMAT}. Upgrade rankstack."
            )
        case {"format": int(), "files": list()}:
            return migrate(manifest) if "recipe" in manifest else dict(manifest)
    raise UserError(f"{folder / MANIFEST} wasn't written by rankstack.")


class SavedRun(Models):
    """A run's folder, or a bundle's."""

    def __init__(self, folder: StrPath, manifest: dict[str, Any] | None = None, trusted: bool = False) -> None:
        """Only if `trusted` does it run the Python files that it holds."""
        self.folder, self.trusted = Path(folder).expanduser(), trusted
        if not (manifest or (self.folder / MANIFEST).is_file()):
            raise UserError(f"{folder} is not a saved run: it has no {MANIFEST}.")
        self.manifest = manifest or _read_manifest(self.folder)
        if "recipe" not in self.manifest:
            raise UserError(f"{folder} was left half written. Run the same command again to finish it.")
        for name in self.manifest.get("files", ()):
            if name.startswith(NEEDED_TO_PREDICT) and not (self.folder / name).is_file():
                raise UserError(f"{folder} has lost {name}. Copy the whole folder, or run the recipe again.")
        self._verified: set[str] = set()
        self._combinations: dict[str, Combination] = {}
        self._models: dict[str, list[Fitted]] = {}

    @property
    def is_bundle(self) -> bool:
        return "bundled" in self.manifest

    def open(self, overrides: loader.Values) -> Graph:
        """The stages under these overrides, checked to be ready to predict."""
        self.trusted |= overrides.get(TRUST) is True
        graph = Graph(self.recipe({key: value for key, value in overrides.items() if key != TRUST}))
        for name in graph.predictors:
            self.final_models(name)
            self.verify(f"models/{name}")
            if base := self.manifest.get("bundled", {}).get(name):
                self.verify(base)
            with error_context(f"stages.{name}"):
                if graph.applied[name].weighs and not (self.folder / "models" / name / COMBINATION).is_file():
                    raise UserError("the run learnt no weights for it, so that needs `rankstack run`.")
                if backbone := graph.stages[name].backbone:
                    backbone.check_extras()
                    self._check_backbone(name, backbone)
        return graph

    def recipe(self, overrides: loader.Values) -> Recipe:
        """The run's recipe under overrides that need no training. Where it ran and what it trusted are dropped."""
        saved = self.manifest["recipe"] | {"submit": self.manifest["submitted"], "until": None}
        saved["runtime"] = {key: value for key, value in saved["runtime"].items() if key in TRAVELLING}
        for key in ("data", "output", "cache", "profile", *(["runtime"] if "profile" in overrides else [])):
            saved.pop(key, None)
        saved["stages"] = distrusted(saved["stages"])
        for name, place_of_base in self.manifest.get("bundled", {}).items():
            place = {"model": str(self.inside(place_of_base)), "revision": None}
            saved["stages"][name] = loader.merged(saved["stages"][name], {"backbone": place})
        saved = loader.escaped(plugins.with_files(saved, self._trusted_file))
        trained, recipe = Recipe.layered(saved, {}), Recipe.layered(saved, overrides)
        before, after = _learnt(trained), _learnt(recipe)
        if changed := [key for key in before | after if before.get(key) != after.get(key)]:
            raise UserError(f"{changed[0]} changes what the run learnt, so it needs `rankstack run`.")
        return recipe

    def task(self, settings: loader.Values) -> Task[Any]:
        """The run's task with these settings changed. It needs none of the stages' code."""
        own = plugins.with_files(self.manifest["recipe"]["task"], self._trusted_file)
        if settings.get("name", own["name"]) != own["name"]:
            raise UserError(f"{self.folder} is a run of the task {own['name']}.")
        return build_task(loader.merged(own, settings))

    def combiner(self, name: str, part: Part) -> Combination:
        if name not in self._combinations:
            self._combinations[name] = Combination(**read_json(self.folder / "models" / name / COMBINATION))
        return self._combinations[name]

    def final_models(self, name: str) -> list[Fitted]:
        if name not in self.manifest["models"]:
            raise UserError(f"the run holds no model of '{name}', only of: {', '.join(self.manifest['models'])}.")
        if name not in self._models:  # a ranker asks on every call
            places = [f"models/{name}/{number}" for number in range(self.manifest["models"][name])]
            self._models[name] = [Fitted(place, (self.folder / place).absolute) for place in places]
        return self._models[name]

    def verify(self, place: str) -> Path:
        """The path of one of its files or folders, once that is found to be as it was saved."""
        listed = [name for name in self.manifest.get("files", ()) if f"{name}/".startswith(f"{place}/")]
        files = {name: self.folder / name for name in listed if name not in self._verified}
        advice = "Copy the whole folder, or run the recipe again."
        if lost := [name for name, path in files.items() if not path.is_file()]:
            raise UserError(f"{self.folder} has lost {lost[0]}. {advice}")
        if saved := self.manifest.get("checksums"):
            damaged = [name for name, found in checksums(files).items() if found != saved.get(name)]
        else:  # format 1 has none
            damaged = [name for name, path in files.items() if not is_well_formed(path)]
        if damaged:
            raise UserError(f"{files[damaged[0]]} is damaged, or was changed after it was saved. {advice}")
        self._verified.update(files)
        return self.folder / place

    def inputs(self, submission_name: str) -> list[Path]:
        """Its own files, and those that it was made from."""
        recorded = self.manifest.get("inputs") or inputs_of(self.manifest["recipe"], submission_name)
        return [*(self.folder / name for name in (MANIFEST, *self.manifest["files"])), *map(Path, recorded)]

    def inside(self, name: str) -> Path:
        """What the manifest names, which in a stranger's run could be anything on this machine."""
        if not is_within(path := self.folder / name, self.folder):
            raise UserError(f"{path} leads out of the run's folder. Put a copy there.")
        return path.resolve()

    def metrics(self) -> dict[str, Any]:
        return dict(read_json(self.verify(METRICS)))

    def catalogue(self) -> pd.DataFrame | None:
        path = self.verify(CATALOGUE)
        return pd.read_parquet(path) if path.is_file() else None

    def item_text(self) -> dict[str, pd.Series]:
        files = sorted(self.verify("item_text").glob("*.parquet"))
        return {path.stem: pd.read_parquet(path)["text"] for path in files}

    def _trusted_file(self, file: Path) -> Path:
        if not self.trusted:
            raise UserError(f"the run needs its own code, {self.folder / file}. If you trust it, pass {TRUST}=true.")
        self.verify(CODE)
        return self.inside(str(file))

    def _check_backbone(self, stage: str, backbone: BackboneConfig) -> None:
        """A model may have moved, but it must be the same. Between a folder and the hub, that can't be checked."""
        was_trusted = self.manifest["recipe"]["stages"][stage]["backbone"].get("trust_remote_code")
        if was_trusted and not backbone.trust_remote_code and backbone.has_own_code:
            raise UserError(
                f"the run used code that comes with '{backbone.model}'. "
                f"If you trust it, pass stages.{stage}.backbone.trust_remote_code=true."
            )
        saved = self.manifest["backbones"].get(stage)
        if saved and backbone.is_local == ("@" not in saved) and backbone.fingerprint() != saved:
            raise UserError(f"'{backbone.model}' is not the model that the run was made with.")


def _learnt(recipe: Recipe) -> dict[str, object]:
    """The settings that shaped the saved models, by key."""
    values = recipe.values()
    learnt = {key: values[key] for key in ("seed", "split", "limit", "sets", "item_text")}
    learnt["task"] = values["task"]["name"]
    learnt |= {f"task.{key}": value for key, value in recipe.plugin.config.affecting(Affects.MODEL).items()}
    for name, stage in recipe.stages.items():
        settings = stage.affecting(Affects.MODEL) | stage.model_dump(
            include={"kind", "folds", "final", "seed", "init_from", "loss"}
        )
        learnt |= {f"stages.{name}.{key}": value for key, value in settings.items()}
    return learnt


def distrusted(settings: dict[str, Any]) -> dict[str, Any]:
    """Only the person who loads a run may let it run a model's code, or send their key and data to a server."""
    cleared = {"init_from": None, "trust_remote_code": False, "base_url": None, "key_variable": KEY_VARIABLE}
    return {
        key: distrusted(value) if isinstance(value, dict) else cleared.get(key, value)
        for key, value in settings.items()
    }
