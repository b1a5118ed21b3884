"""A system is one way to do one task, with a run for each seed. This sets systems against each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rankstack.artifacts.saved_run import SavedRun
from rankstack.core.errors import UserError
from rankstack.core.files import short_names
from rankstack.core.metrics import pooled
from rankstack.core.significance import FEWEST_GROUPS, effective_groups
from rankstack.reports.statistics import interval

TOO_FEW_GROUPS = "too few groups"


@dataclass(frozen=True)
class System:
    task: str
    name: str
    runs: list[SavedRun]
    stage: str | None = None  # to measure in place of the submitted one

    def stage_of(self, run: SavedRun) -> str:
        return self.stage or str(run.manifest["submitted"])

    def by_stage(self) -> list["System"]:
        validated = [name for name, figures in self.metrics["stages"].items() if "metric" in figures]
        return [replace(self, name=name, stage=name) for name in validated]

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """Of its first run."""
        return self.runs[0].metrics()

    @cached_property
    def seeds(self) -> list[pd.DataFrame]:
        """Each run's validation units, by id."""
        files = [run.verify(f"validation/{self.stage_of(run)}.parquet") for run in self.runs]
        return [pd.read_parquet(file).set_index("id").sort_index() for file in files]

    @cached_property
    def units(self) -> pd.DataFrame:
        return self.seeds[0].assign(value=np.mean([units["value"] for units in self.seeds], 0))

    @property
    def effective_groups(self) -> float:
        return round(effective_groups(self.units["weight"].to_numpy(float), self.units["group"].to_numpy()), 2)


def of_runs(folders: Sequence[Path]) -> list[System]:
    """Each is named by as much of its path as tells it from the others."""
    runs = list(map(SavedRun, folders))
    for run in runs:
        if run.is_bundle:
            raise UserError(f"{run.folder} is a bundle, which holds no validation scores. Name its run.")
    return [System(run.metrics()["task"], name, [run]) for run, name in zip(runs, short_names(folders), strict=True)]


def costs(metrics: dict[str, Any], stage: str) -> dict[str, float]:
    """Of a stage together with all that it needs."""
    stages = metrics["stages"]
    scoring, training = ([stages[name] for name in stages[stage][key]] for key in ("cascade", "trained_for_it"))
    return {
        "training_seconds": sum(each["training_seconds"] for each in training),
        "queries_per_second": metrics["queries"] / sum(each["scoring_seconds"] for each in scoring),
        "parameters": sum(each["parameters"] or 0 for each in scoring),
        "peak_bytes": max(each["peak_bytes"] for each in training),
    }


def tabulate(systems: Sequence[System], baseline: str | None) -> pd.DataFrame:
    tasks: dict[str, list[System]] = {}
    for system in systems:
        tasks.setdefault(system.task, []).append(system)
    for rivals in tasks.values():
        check_comparable(rivals)
    comparisons = sum(len(rivals) - 1 for rivals in tasks.values() if rivals[0].effective_groups >= FEWEST_GROUPS)
    rows = []
    for rivals in tasks.values():
        named = [each for each in rivals if baseline in (each.name, each.name.split(" / ")[0])]
        base = min(named, key=lambda each: each.name != baseline, default=rivals[0])
        rows += [_row(system, base, comparisons) for system in rivals]
    return pd.DataFrame(rows)


def _row(system: System, base: System, comparisons: int) -> dict[str, Any]:
    units, difference, bounds = system.units, np.nan, (np.nan, np.nan)
    too_few = system is not base and base.effective_groups < FEWEST_GROUPS
    if system is not base:
        differences = (units["value"] - base.units["value"]).to_numpy()
        difference = float(np.average(differences, weights=units["weight"]))
        if not too_few:
            bounds = interval(differences, units["weight"].to_numpy(float), units["group"].to_numpy(), comparisons)
    each_run = pd.DataFrame(costs(run.metrics(), system.stage_of(run)) for run in system.runs)
    return {
        "task": system.task,
        "system": system.name,
        "stage": system.stage_of(system.runs[0]),
        "metric": system.metrics["metric"],
        "value": pooled(units),
        "baseline": base.name,
        "difference": difference,
        "low": bounds[0],
        "high": bounds[1],
        "seeds": len(system.runs),
        "seed_deviation": pd.Series(map(pooled, system.seeds)).std(),
        **each_run.mean(),
        "effective_groups": base.effective_groups,
        "note": TOO_FEW_GROUPS if too_few else np.nan,
    }


def check_comparable(rivals: Sequence[System]) -> None:
    """A task's own settings, such as how it tidies text, may differ, and then its text is bound to."""
    runs = [(system.name, run.metrics()) for system in rivals for run in system.runs]
    for name, metrics in runs:
        if not metrics["folds"]:
            raise UserError(f"'{name}' had no labels to validate on. To measure it on the test's, use `evaluate`.")
    for (first, ours), (second, theirs) in combinations(runs, 2):
        if ours["metric"] != theirs["metric"]:
            raise UserError(f"'{first}' is measured by {ours['metric']} and '{second}' by {theirs['metric']}.")
        differing = {key for key in ("split", "task", "text") if ours["keys"][key] != theirs["keys"][key]}
        if "split" in differing or differing == {"text"}:
            raise UserError(
                f"'{first}' and '{second}' were validated on different data or splits, so their scores don't compare. "
                "Run both with the same data, split, folds and limit."
            )
