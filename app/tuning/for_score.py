"""Searches a recipe within a training budget, and writes the recipe that it found."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from rankstack.core.errors import UserError
from rankstack.core.files import replacing
from rankstack.core.units import human_duration
from rankstack.distributed.child import OutOfTimeError
from rankstack.recipes import loader
from rankstack.recipes.graph import Graph
from rankstack.recipes.loader import Values
from rankstack.recipes.schema import Recipe, error_context
from rankstack.recipes.search_space import Range
from rankstack.reports import tables
from rankstack.reports.display import Block, Displayed
from rankstack.tuning.held_out import HeldOut
from rankstack.tuning.search import Search
from rankstack.tuning.trials import Changes, Trials, with_changes

HEADER = "# Written by rankstack tune"
OPENINGS = {".csv": b"trial,state,value,", ".yaml": HEADER.encode()}
CURVE_SHARES = (0.125, 0.25, 0.5, 1.0)
MARGIN, MARGIN_SHARE = 3, 0.005  # seconds and of the budget: to start Python, stop a trial and write the results
MOST_SHOWN = 10


@dataclass(frozen=True, repr=False)
class TunedRecipe(Displayed):
    recipe: Path | None  # None where nothing was searched
    changes: Changes
    held_out: HeldOut
    table: pd.DataFrame  # a row for each trial
    curve: list[dict[str, Any]]
    errors: list[dict[str, Any]]
    notes: list[str]

    def __fspath__(self) -> str:
        return str(self.recipe)

    def blocks(self) -> list[Block]:
        finished = self.table[self.table["state"] == "finished"].sort_values("value", ascending=False)
        best = finished.head(MOST_SHOWN).drop(columns=["state", "failure"]).astype(object).to_dict("records")
        shown = [{key: cell if key == "value" else json.dumps(cell) for key, cell in row.items()} for row in best]
        return [*filter(None, (shown, self.curve, self.errors)), *filter(None, ["\n".join(self.notes)])]


def tune_recipe(
    base: Values,
    overrides: Values,
    folder: Path,
    outputs: Sequence[Path],
    started: float,
    budget: float | None,
    curve: bool,
    errors: bool,
) -> TunedRecipe:
    """With no `budget`, it only examines the recipe as it is."""
    recipe = Recipe.layered(base, overrides)
    outputs = [folder / "recipe.yaml", folder / "trials.csv", *outputs] if budget else outputs
    for path in outputs:
        tables.check_output(path, OPENINGS)
    Graph(recipe)
    if budget:
        check_space(base, overrides)

    metric, notes = recipe.plugin.metric, []
    for_trials = budget and budget * (1 - MARGIN_SHARE) - MARGIN
    with closing(Trials(base, overrides, folder / "trials", started, for_trials)) as trials:
        search = Search(trials, recipe.search, recipe.seed)
        changes, best = search.run(trials_after=2 * curve + errors) if budget else ({}, trials.baseline)
        points, sources = [], []
        try:
            sources = trials.validate(changes, with_errors=True).errors if errors else []
            for point in _learning_curve(trials, changes, metric) if curve else ():
                points.append(point)  # one by one, so that those before a timeout are kept
        except OutOfTimeError:
            notes.append("The budget ended before the learning curve or the errors did. Raise it, and run this again.")

    rows = ~trials.units["chooses"].to_numpy()
    held_out = HeldOut.of(
        metric, np.array(best.values)[rows], np.array(trials.baseline.values)[rows], trials.units[rows]
    )
    table = pd.DataFrame(search.history, columns=["trial", "state", "value", *recipe.search, "failure"], dtype=object)
    if budget:
        summary = _summary(search, changes, held_out, int(rows.sum()), recipe.plugin.units)
        notes = [*summary, f"Wrote {', '.join(map(str, outputs))}", *notes]
    for path in outputs:
        if path.suffix.lower() == ".csv":
            tables.save_csv(table, path)
        else:
            _write_recipe(path, base, overrides, changes)
    return TunedRecipe(outputs[0] if budget else None, changes, held_out, table, points, sources, notes)


def check_space(base: Values, overrides: Values) -> None:
    """Refuse a mistake in the search section now, and not after an hour."""
    if not (space := Recipe.layered(base, overrides).search):
        raise UserError("the recipe has no search section. Add one, as in 'search.stages.NAME.train.epochs=[1,2,3]'.")
    for key, choices in space.items():
        with error_context(f"search.{key}"):
            for value in (choices.low, choices.high) if isinstance(choices, Range) else choices:
                Graph(with_changes(base, overrides, {key: value}))


def _learning_curve(trials: Trials, changes: Changes, metric: str) -> Iterator[dict[str, Any]]:
    before = None
    for share in CURVE_SHARES:
        if not (trial := trials.run({**changes, "split.train_share": share})).values:  # too few rows
            continue
        values = np.array(trial.values)
        step = HeldOut.of(metric, values, values if before is None else before, trials.units)
        gain: dict[str, str] = (
            {} if before is None else {"gain from doubling": f"{step.gain:+.4f}", "interval": step.interval}
        )
        yield {
            "training groups": f"{share:.0%}",
            metric: step.value,
            **gain,
            "curve": "█" * round(40 * max(step.value, 0)),
        }
        before = values


def _summary(search: Search, changes: Changes, held_out: HeldOut, count: int, units: str) -> list[str]:
    states = pd.Series([row["state"] for row in search.history], dtype=object).value_counts()
    counts = ", ".join(f"{number} {state}" for state, number in states.items()) or "none ended"
    notes = [
        f"Trials in {human_duration(search.trials.spent)}: {counts}. The recipe as it was has "
        f"{search.value(search.trials.baseline):.4f} on the rows that chose.",
        f"Changed: {_spelt_out(changes)}" if changes else "No change could be told from noise, so none was made.",
        f"On {count:,} {units} that had no say, with a trial's training: {held_out} against the recipe as it was.",
    ]
    if search.unchecked:
        notes.append(f"There was no time to test these changes one by one: {', '.join(search.unchecked)}.")
    return notes


def _spelt_out(changes: Changes) -> str:
    return " ".join(loader.as_overrides(changes))


def _write_recipe(path: Path, base: Values, overrides: Values, changes: Changes) -> None:
    """Whole, so that it doesn't change with the recipes that it came from. `limit` only made the search cheaper."""
    kept = {key: value for key, value in overrides.items() if key != "limit"}
    values = loader.merged(base, kept, loader.read_overrides((), changes))
    values.pop("output", None)
    if values.get("profile") != base.get("profile"):  # which replaced the recipe's own runtime values
        values["runtime"] = loader.escaped(Recipe.layered(base, overrides).values()["runtime"])
    header = f"{HEADER}, which changed: {_spelt_out(changes) or 'nothing'}\n"
    with replacing(path) as temporary:
        temporary.write_text(header + yaml.safe_dump(values, sort_keys=False, allow_unicode=True), encoding="utf-8")
