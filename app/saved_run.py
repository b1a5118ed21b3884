"""A run's folder: what goes into it, how it is replaced safely, and how it is read back."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from rankstack import layering
from rankstack.backbones.api import KEY_VARIABLE
from rankstack.backbones.config import BackboneConfig
from rankstack.core.errors import UserError
from rankstack.core.files import files_under, read_json, write_json
from rankstack.core.settings import Affects
from rankstack.recipe import Recipe

FORMAT = 1
MANIFEST = "run.json"
CONTENTS = ("config.yaml", "metrics.json", "folds.csv", "generated", "item_text", "models", "scores", "validation")


def check_output(folder: Path, submission_name: str) -> None:
    """Refuse, before any training, a folder where the run would overwrite somebody else's files."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"output: {folder} is a file. Name a folder.")
    ours = {name.split("/")[0] for name in _own_files(folder)}
    _refuse_strangers(folder, [name for name in (*CONTENTS, submission_name) if name not in ours])


@contextmanager
def writing_run(folder: Path, manifest: Mapping[str, Any]) -> Iterator[Path]:
    """Yield an empty folder whose files then replace those that rankstack wrote in `folder`, and no others."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".rankstack.lock"):
        staging = folder / ".rankstack.staging"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            old, new = _own_files(folder), files_under(staging)
            _refuse_strangers(folder, [name for name in new if name not in old])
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
            write_json(folder / MANIFEST, {"format": FORMAT, **manifest, "files": sorted(new)})
        finally:
            shutil.rmtree(staging)


def _own_files(folder: Path) -> list[str]:
    if not (folder / MANIFEST).exists():
        return []
    # Only names that are really below the folder, whatever the manifest says.
    return [
        name for name in _read_manifest(folder)["files"] if (folder / name).resolve().is_relative_to(folder.resolve())
    ]


def _refuse_strangers(folder: Path, names: Sequence[str]) -> None:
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
            return dict(manifest)
    raise UserError(f"{folder / MANIFEST} wasn't written by rankstack.")


class SavedRun:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        if not (self.folder / MANIFEST).is_file():
            raise UserError(f"{folder} is not a saved run: it has no {MANIFEST}.")
        self.manifest = _read_manifest(self.folder)
        if "recipe" not in self.manifest:
            raise UserError(f"{folder} was left half written. Run the same command again to finish it.")
        for name in self.manifest["files"]:
            if name.startswith(("models/", "item_text/")) and not (self.folder / name).is_file():
                raise UserError(f"{folder} has lost {name}. Copy the whole folder, or run the recipe again.")

    def recipe(self, overrides: layering.Values) -> Recipe:
        """The run's recipe under overrides that need no training. Where it ran and what it trusted are dropped."""
        saved = self.manifest["recipe"] | {"submit": self.manifest["submitted"], "until": None}
        saved["runtime"] = saved["runtime"] | {"processes": 1}  # only training uses more
        for key in ("data", "output", "cache", "profile", *(["runtime"] if "profile" in overrides else [])):
            saved.pop(key, None)
        saved["stages"] = {name: _distrusted(stage) for name, stage in saved["stages"].items()}
        saved = layering.escaped(saved)
        trained, recipe = Recipe.layered(saved, {}), Recipe.layered(saved, overrides)
        before, after = _learnt(trained), _learnt(recipe)
        if changed := [key for key in before | after if before.get(key) != after.get(key)]:
            raise UserError(f"{changed[0]} changes what the run learnt, so it needs `rankstack run`.")
        return recipe

    def check_backbone(self, stage: str, backbone: BackboneConfig) -> None:
        """A model may have moved, but it must be the same. Between a folder and the hub, that can't be checked."""
        saved = self.manifest["backbones"][stage]
        was_local = "@" not in saved
        if backbone.is_local == was_local and backbone.fingerprint() != saved:
            raise UserError(f"'{backbone.model}' is not the model that the run was made with.")

    def model_folders(self, stage: str) -> list[Path]:
        if stage not in self.manifest["models"]:
            raise UserError(f"the run holds no model of '{stage}', only of: {', '.join(self.manifest['models'])}.")
        return [self.folder / "models" / stage / str(number) for number in range(self.manifest["models"][stage])]

    def item_text(self) -> dict[str, pd.Series]:
        return {path.stem: pd.read_parquet(path)["text"] for path in sorted(self.folder.glob("item_text/*.parquet"))}


def _learnt(recipe: Recipe) -> dict[str, object]:
    """The settings that shaped the saved models, by key."""
    values = recipe.values()
    learnt = {key: values[key] for key in ("seed", "split", "limit", "sets", "item_text")}
    learnt["task"] = values["task"]["name"]
    learnt |= {f"task.{key}": value for key, value in recipe.plugin.config.affecting(Affects.MODEL).items()}
    for name, stage in recipe.stages.items():
        settings = stage.affecting(Affects.MODEL) | stage.model_dump(include={"folds", "final", "seed", "init_from"})
        learnt |= {f"stages.{name}.{key}": value for key, value in settings.items()}
    return learnt


def _distrusted(stage: dict[str, Any]) -> dict[str, Any]:
    """Only the person who loads a run may let it run a model's code, or send their key and data to a server."""
    cleared = {
        "init_from": None,
        "backbone": {"trust_remote_code": False},
        "api": {"base_url": None, "key_variable": KEY_VARIABLE},
    }
    return layering.merged(stage, {key: value for key, value in cleared.items() if stage.get(key)})
