"""The files that a run is made from, which no command may overwrite."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE

from rankstack.backbones.reply_cache import REPLY_CACHE

MOST_LISTED = 100  # a folder with more entries stands for them all
NAMES_A_PLACE = ("model", "init_from", "scores", "path", "file", "dir")


def inputs_of(recipe: Mapping[str, Any], submission_name: str) -> list[Path]:
    """From a recipe's values: its data, external sets, local models, imported scores and cache."""
    extra = Path(recipe.get("extra") or "")
    tables = [*recipe.get("sets", {}).values(), *recipe.get("item_text", {}).values()]
    places = [extra / Path(table["path"]).expanduser() for table in tables]
    places += [*_named_in(recipe["stages"]), *_named_in(recipe["task"]), *_named_in(recipe.get("split", {}))]
    if recipe.get("data"):
        places.append(Path(recipe["data"]))
    found = [entry for place in places for entry in listing(place, submission_name)]
    if recipe.get("cache"):
        found += [Path(recipe["cache"], name) for name in ("entries", "unfinished", "locks", REPLY_CACHE)]
    return [path.absolute() for path in (*found, Path(HF_HUB_CACHE))]


def listing(place: Path, submission_name: str, depth: int = 2) -> list[Path]:
    """What is there now. A prediction that is written beside it later is then no input, and can be replaced."""
    if not (depth and place.is_dir() and os.access(place, os.R_OK)):
        return [place]
    entries = sorted(islice(place.iterdir(), MOST_LISTED + 1))
    if len(entries) > MOST_LISTED:
        return [place]
    kept = [entry for entry in entries if entry.name != submission_name and not entry.name.startswith(".")]
    return [path for entry in kept for path in listing(entry, submission_name, depth - 1)]


def first_among(files: Iterable[Path], places: Iterable[Path], submission_name: str) -> Path | None:
    """The first file that is one of these places, or lies in one, whichever links lead there."""
    resolved = set(map(Path.resolve, places))
    for file in files:
        for form in (file.resolve(), file.parent.resolve() / file.name):
            if form in resolved or (form.name != submission_name and resolved.intersection(form.parents)):
                return file
    return None


def _named_in(settings: Mapping[str, Any]) -> Iterator[Path]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _named_in(value)
        elif isinstance(value, str) and key.endswith(NAMES_A_PLACE) and os.path.lexists(value):
            yield Path(value)
