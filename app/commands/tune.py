"""`tune`: the best way to predict with a run in the time that there is, or the best settings of a recipe."""

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from rankstack.artifacts.saved_run import TRUST, SavedRun
from rankstack.core.errors import UserError
from rankstack.core.files import StrPath, as_paths
from rankstack.core.settings import Duration, Settings
from rankstack.pipeline.frames import load_with_tables
from rankstack.recipes import loader
from rankstack.recipes.search_space import dotted
from rankstack.tuning.for_score import TunedRecipe, tune_recipe
from rankstack.tuning.for_time import TunedRun, tune_run

OPENS_A_RUN = re.compile(rf"data|{TRUST}|stages\.\w+\.(api\..+|backbone\.(model|revision|{TRUST}))")


class TuneConfig(Settings):
    predict_budget: Annotated[Duration, Field(gt=0)] | None = None
    """For a run: how long `predict` may take, such as `90s` or `8h`."""
    test_queries: PositiveInt | None = None
    """For a run: how many queries that is for, if not as many as its test set has, or else the task's hidden one."""
    train_budget: Annotated[Duration, Field(ge=10)] | None = None
    """For a recipe: how long to search."""
    curve: bool = False
    """For a recipe: also train on an eighth, a quarter and a half of the groups."""
    errors: bool = False
    """Say how much each stage loses outside its candidates, and how much among them."""


def tune(
    source: StrPath | Mapping[str, Any],
    *overrides: str,
    output: str | Path | Sequence[str | Path] = (),
    folder: str | Path | None = None,
    started: float | None = None,
    **settings: Any,
) -> TunedRun | TunedRecipe:
    """Choose a run's stages, depths, gates and weights for a `predict_budget`; or search a recipe for a `train_budget`.

    Args:
        source: The folder of a run, or a recipe as for `run`.
        overrides, settings: Any of `TuneConfig`. For a run also `data`, and for a recipe any of its keys.
        output: Files to write: a .csv table, and a .html report on a run or the .yaml recipe that was found.
        folder: Where a search keeps its trials and its recipe. On the command line it is `output=DIR`.
        started: When the `train_budget` began, on the monotonic clock, if not at this call.
    """
    started = started or time.monotonic()
    config, others, settings = loader.take_own(TuneConfig, overrides, settings)
    outputs = as_paths(output)
    values = loader.read_overrides(others, settings)
    if not isinstance(source, Mapping) and Path(source).expanduser().is_dir():
        saved = SavedRun(source)
        if config.train_budget or config.curve:
            raise UserError(
                f"train_budget and curve train models, so name a recipe, such as {saved.folder}/config.yaml."
            )
        if refused := [key for key in dotted(values) if not OPENS_A_RUN.fullmatch(key)]:
            raise UserError(
                f"{refused[0]}: a run is tuned as it was saved. Say only where its data and its models are."
            )
        return tune_run(saved, values, config.predict_budget, config.test_queries, config.errors, outputs)

    source = source if isinstance(source, Mapping) else str(source)
    if config.predict_budget or config.test_queries:
        raise UserError(f"predict_budget needs the folder of a finished run, and {source} is none.")
    recipe = load_with_tables(source, others, settings)
    if not (config.train_budget or config.curve or config.errors):
        raise UserError("say how long to search, as in train_budget=1h.")
    default = loader.default_output(source)
    place = Path(folder).expanduser() if folder else values.get("output") and recipe.output
    place = place or default.with_name(f"{default.name}-tuned")
    values |= {"data": loader.escaped(recipe.data or recipe.data_path)}
    base = loader.read_recipe(source) | {"data": None}
    return tune_recipe(base, values, place, outputs, started, config.train_budget, config.curve, config.errors)
