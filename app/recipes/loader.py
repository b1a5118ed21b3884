"""Merges YAML files and overrides into one mapping: profile, then parent recipes, the recipe, overrides."""

import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rankstack.core.errors import UserError, unknown
from rankstack.core.files import StrPath, read_text
from rankstack.core.settings import Settings, parse
from rankstack.recipes.plugins import with_files

BUNDLED = Path(str(files("rankstack.configs")))
SUBFOLDERS = PROFILES, STUDIES = "profiles/", "studies/"
PATH_KEYS = ("data", "output", "cache", "extra")
MAX_CONFIG_BYTES = 2**20

Values = dict[str, Any]
Source = str | Path | Mapping[str, Any]
"""A bundled name, a YAML file, or what such a file would hold."""


def bundled_names(subfolder: str = "") -> list[str]:
    """Those on one of the `SUBFOLDERS`, or else the recipes."""
    names = sorted(path.relative_to(BUNDLED).with_suffix("").as_posix() for path in BUNDLED.rglob("*.yaml"))
    return [name for name in names if (name.startswith(subfolder) if subfolder else not name.startswith(SUBFOLDERS))]


def locate(name: str | Path, beside: Path = Path(), subfolder: str = "") -> Path:
    """A YAML file by its path from `beside`, or a bundled one by its name, which may leave out its subfolder."""
    if (path := beside / Path(name).expanduser()).is_file():
        return path
    if path.suffix in (".yaml", ".yml"):
        raise UserError(f"{path}: no such file.")
    if (full_name := subfolder + str(name).removeprefix(subfolder)) in (names := bundled_names(subfolder)):
        return BUNDLED / f"{full_name}.yaml"
    kind = {"": "recipe", PROFILES: "profile", STUDIES: "study or run"}[subfolder]
    raise unknown(kind, str(name), (each.removeprefix(PROFILES) for each in names))


def default_output(source: Source) -> Path:
    """The folder for what a recipe or a study makes."""
    source = "recipe" if isinstance(source, Mapping) else source
    return Path("runs", Path(source).stem if Path(source).is_file() else str(source).replace("/", "-")).absolute()


def read_yaml(path: Path) -> Values:
    try:
        values = OmegaConf.to_container(OmegaConf.load(io.StringIO(read_text(path, MAX_CONFIG_BYTES))))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: broken YAML ({error.problem}).") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UserError(f"{path}: {_summary(error)}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path}: expected a mapping of settings.")
    return {str(key): value for key, value in values.items()}


def read_recipe(source: Source, beside: Path = Path(), subfolder: str = "", children: tuple[Path, ...] = ()) -> Values:
    """A recipe, or a study, merged onto those that it `extends`."""
    if isinstance(source, Mapping):
        given, folder = _plain(source), beside.resolve()
    else:
        path = locate(source, beside, subfolder).resolve()
        if path in children:
            cycle = " → ".join(each.name for each in (*children, path))
            raise UserError(f"recipes extend each other in a cycle: {cycle}.")
        given, folder, children = read_yaml(path), path.parent, (*children, path)
    values = with_files(spelt_out(given), lambda file: folder / file.expanduser())
    parent = values.pop("extends", None)
    return merged(read_recipe(str(parent), folder, subfolder, children), values) if parent else values


def read_overrides(overrides: Sequence[str], settings: Mapping[str, Any]) -> Values:
    """From `key=value` strings as on the command line, and from Python values, whose text is never interpolated."""
    layers = []
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise UserError(f"expected key=value, not '{override}'.")
        is_path = re.sub(r"^tasks\.\w+\.", "", key) in PATH_KEYS  # a study has them for each task
        try:
            parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index,call-overload]
        except (yaml.YAMLError, OmegaConfBaseException):
            if not is_path:
                raise UserError(f"{key}: {text!r} is not valid YAML. Quote it, as in '{key}=\"…\"'.") from None
        layers.append(_nested(key, escaped(text) if is_path else parsed))  # a folder may be called 007
    return merged(*layers, *(_nested(key, escaped(value)) for key, value in settings.items()))


def take_own[SettingsT: Settings](
    schema: type[SettingsT], overrides: Sequence[str], settings: Mapping[str, Any]
) -> tuple[SettingsT, list[str], Values]:
    """A command's own settings, and the overrides and settings that are left for the recipe."""
    own, given = schema.model_fields.keys(), read_overrides(overrides, settings)
    return (
        parse(schema, {key: given[key] for key in own & given.keys()}),
        [each for each in overrides if each.partition("=")[0] not in own],
        {key: value for key, value in settings.items() if key not in own},
    )


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    """From values by dotted key, as they would be typed."""
    return [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in values.items()]


def split_arguments(arguments: Sequence[StrPath], settings: Mapping[str, Any]) -> tuple[list[Path], Values]:
    """The paths among a command's arguments, and the values of the others, which have a `=`."""
    overrides = [each for each in arguments if isinstance(each, str) and "=" in each and not os.path.lexists(each)]
    paths = [Path(each).expanduser() for each in arguments if each not in overrides]
    return paths, read_overrides(overrides, settings)


def combine(recipe: Values, overrides: Values) -> Values:
    """Put the profile under the recipe and the overrides over it, then resolve interpolations."""
    changed, known = overrides.get("vars"), recipe.get("vars", {})
    if isinstance(changed, dict) and isinstance(known, dict) and (unknown_names := changed.keys() - known.keys()):
        raise unknown("variable", min(map(str, unknown_names)), known)
    name = (recipe | overrides).get("profile")
    profile = read_yaml(locate(str(name), subfolder=PROFILES)) if name else {}
    # A recipe's runtime refines its own profile, and so says nothing about another.
    layers = (profile, recipe) if name == recipe.get("profile") else (recipe, profile)
    try:
        values: Any = OmegaConf.to_container(
            OmegaConf.create(merged(*layers, overrides)), resolve=True, throw_on_missing=True
        )
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {_summary(error)}") from None
    return dict(values)


def merged(*layers: Values) -> Values:
    """Mappings merge key by key. Anything else, `null` and lists included, replaces what was there."""
    result: Values = {}
    for layer in layers:
        for key, value in layer.items():
            if key == "loss" and isinstance(result.get(key), str):  # `loss: bce` is short for `loss: {kind: bce}`
                result[key] = {"kind": result[key]}
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both else value
    return result


def escaped(value: Any) -> Any:
    """Plain values in the form that OmegaConf reads back unchanged."""
    if isinstance(value, Mapping):
        return {key: escaped(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(escaped, value))
    if isinstance(value, str | os.PathLike):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))
    return value


def _plain(value: Any) -> Any:
    """Python values as YAML would have given them. Their text may still be interpolated, but a path never is."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return escaped(value) if isinstance(value, os.PathLike) else value


def _nested(key: str, value: Any) -> Values:
    for step in reversed(key.split(".")):
        value = {step: value}
    return spelt_out(value)


def spelt_out(values: Values) -> Values:
    """`task: eedi` is short for `task: {name: eedi}`."""
    return values | {"task": {"name": values["task"]}} if isinstance(values.get("task"), str) else values


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0]
