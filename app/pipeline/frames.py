"""Data that comes as DataFrames. It is saved as a data folder in the cache, so that a task reads it as any other."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack.core.data import table_digest
from rankstack.core.errors import UserError
from rankstack.core.files import digest
from rankstack.core.tables import as_storable
from rankstack.pipeline.cache import Cache
from rankstack.recipes import loader
from rankstack.recipes.schema import Recipe


def load_with_tables(source: loader.Source, overrides: Sequence[str], settings: Mapping[str, Any]) -> Recipe:
    """As `Recipe.load`, where `data` may also be the task's tables by name."""
    tables = None
    if isinstance(source, Mapping) and isinstance(source.get("data"), Mapping):
        source, tables = {**source, "data": None}, source["data"]
    if isinstance(settings.get("data"), Mapping):
        settings, tables = {**settings, "data": None}, settings["data"]
    recipe = Recipe.load(source, overrides, settings)
    if tables is None or recipe.data is not None:
        return recipe
    return recipe.model_copy(update={"data": _save_tables(tables, Cache(recipe.cache))})


def _save_tables(tables: Mapping[str, Any], cache: Cache) -> Path:
    """Each table becomes the file of its name."""
    for name, table in tables.items():
        if not (isinstance(name, str) and name.isidentifier() and isinstance(table, pd.DataFrame)):
            raise UserError(f"data: {name!r} must be the name of one of the task's tables, with a DataFrame.")
    stored = {name: as_storable(table, f"data: {name}") for name, table in tables.items()}

    def write(result: Path, _: Path) -> None:
        for name, table in stored.items():
            table.to_parquet(result / f"{name}.parquet")

    cache.check_writable()
    return cache.get(digest("tables", {name: table_digest(each) for name, each in stored.items()}), "data", "", write)
