"""A recipe's `search` section: for each setting, the values that `tune` may try."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from rankstack.core.settings import Settings

SEARCHABLE = ("stages.", "vars.")  # other settings change what is measured


class Range(Settings):
    low: int | float
    high: int | float
    """If both ends are integers, so are the values."""
    log: bool = False
    """Draw evenly on a logarithmic scale, as suits a rate."""

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and on a log scale above 0.")
        return self


def _form(choices: object) -> str:
    return "values" if isinstance(choices, list) else "range"


Choices = Annotated[
    Annotated[list[Any], Field(min_length=1), Tag("values")] | Annotated[Range, Tag("range")], Discriminator(_form)
]


def by_dotted_key(section: object) -> object:
    """Keys may be dotted or nested, as an override's are. `null` removes an inherited one."""
    if not isinstance(section, Mapping):
        return section or {}
    space = {key: choices for key, choices in dotted(section).items() if choices is not None}
    for key, choices in space.items():
        if not key.startswith(SEARCHABLE):
            raise ValueError(f"{key} can't be searched. Name a key that starts with stages. or vars.")
        if not isinstance(choices, list | Mapping):
            raise ValueError(f"{key} needs a list of values or a range such as {{low: 1, high: 4}}, not {choices!r}.")
    return space


def dotted(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys. A range stays whole."""
    flat: dict[str, Any] = {}
    for key, value in section.items():
        is_a_section = isinstance(value, Mapping) and value.keys().isdisjoint(Range.model_fields)
        flat |= dotted(value, f"{prefix}{key}.") if is_a_section else {f"{prefix}{key}": value}
    return flat
