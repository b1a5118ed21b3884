"""Typed settings, each marked with how far a change to it reaches."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import pandas as pd
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rankstack.core.errors import UserError, unknown
from rankstack.core.synonyms import SYNONYMS, Synonym


def _seconds(value: object) -> object:
    if not isinstance(value, str) or value.replace(".", "", 1).isdigit():
        return value
    try:
        return pd.Timedelta(value.replace("d", "D") if value[-1:] == "d" else value).total_seconds()
    except ValueError:
        raise ValueError(f"expected a time such as 9h, 8h30min, 90s or 30d, not {value!r}.") from None


Duration = Annotated[float, BeforeValidator(_seconds), Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Affects(IntEnum):
    """What is recomputed when a setting changes. An unmarked setting affects the `MODEL`."""

    NOTHING = 0  # speed, logging, or a path whose content is keyed instead
    SCORING = 1  # this stage's scores, but not those that later stages train on
    OUTPUT = 2  # all of this stage's scores
    MODEL = 3


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    def affecting(self, reach: Affects) -> dict[str, Any]:
        """The values of the settings that reach at least this far, for a cache key."""
        values = self.model_dump(mode="json")
        for name, field in type(self).model_fields.items():
            if next((mark for mark in field.metadata if isinstance(mark, Affects)), Affects.MODEL) < reach:
                del values[name]
            elif isinstance(nested := getattr(self, name), Settings):
                values[name] = nested.affecting(reach)
        return values


def parse[SettingsT: Settings](schema: type[SettingsT], values: object, prefix: str = "") -> SettingsT:
    """Check `values` against `schema`. Errors name the key as the user would type it, after `prefix`."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A misspelt key also leaves its true name missing, and the misspelling is the better message.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise _explain(schema, first, prefix) from None


def _explain(schema: type[Settings], problem: Mapping[str, Any], prefix: str) -> UserError:
    path = [str(step) for step in problem["loc"]]
    key = (prefix + ".".join(path)).rstrip(".")
    match problem["type"]:
        case "extra_forbidden":
            return UserError(f"{key}: {_unknown_setting(schema, path, prefix)}")
        case "missing":
            return UserError(f"{key} is required.")
        case "value_error":
            return UserError(f"{key}: {problem['ctx']['error']}".removeprefix(": "))
        case "model_type" | "dict_type":
            return UserError(f"{key}: expected a mapping of settings, not {problem['input']!r}.")
    return UserError(f"{key}: {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}.")


def _unknown_setting(schema: type[Settings], path: list[str], prefix: str) -> UserError:
    """It may be another library's name for a setting, or the right name in the wrong section."""
    *section, name = path
    synonym = SYNONYMS.get(name, Synonym([name], ""))
    meant = [key for wanted in synonym.keys for key in _keys(schema) if f".{key}".endswith(f".{wanted}")]
    if not meant:
        return unknown("setting", name, _schema_at(schema, section).model_fields)
    nearest = max(meant, key=lambda key: sum(map(str.__eq__, key.split("."), section)))
    return UserError(f"unknown setting '{name}'. {synonym.suggestion(prefix + nearest)}")


def _keys(schema: type[Settings], outer: tuple[type[Settings], ...] = ()) -> Iterator[str]:
    """Every dotted key, a section's own before those of its subsections."""
    yield from schema.model_fields
    for name, field in schema.model_fields.items():
        nested = nested_schema(field.annotation)
        if nested and nested not in outer and get_origin(field.annotation) not in (dict, list):
            yield from (f"{name}.{key}" for key in _keys(nested, (*outer, schema)))


def _schema_at(schema: type[Settings], path: list[str]) -> type[Settings]:
    for step in path:
        if field := schema.model_fields.get(step):  # other steps are list indices and dict keys
            schema = nested_schema(field.annotation) or schema
    return schema


def nested_schema(annotation: Any) -> type[Settings] | None:
    """The settings class inside a type such as `Lora | None` or `dict[str, ExternalSet]`."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(nested_schema, get_args(annotation))), None)
