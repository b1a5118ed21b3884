"""Keeps the training machine's folder names out of a bundle."""

import os
import re
from pathlib import Path
from typing import Any

from rankstack.core.files import read_json, write_json

NAMES_A_PLACE = re.compile(r"(model|path|file|dir|scores)$")


def without_local_paths(value: Any, key: str = "") -> Any:
    """Absolute paths keep only their last part, since nothing that predicts reads them. A prompt may open with /."""
    match value:
        case dict():
            return {name: without_local_paths(each, name) for name, each in value.items()}
        case list():
            return [without_local_paths(each, key) for each in value]
        case str() if (path := Path(value)).is_absolute() and len(path.parts) > 1:
            return path.name if NAMES_A_PLACE.search(key) or os.path.lexists(path) else value
    return value


def wipe_local_paths(folder: Path) -> None:
    """From the configs that transformers, peft and the quantisers write."""
    for path in folder.rglob("*config.json"):
        if (wiped := without_local_paths(content := read_json(path))) != content:
            write_json(path, wiped)
