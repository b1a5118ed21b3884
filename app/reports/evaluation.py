"""Sets rankings against each other on labelled test data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from rankstack.core.metrics import pooled
from rankstack.core.significance import FEWEST_GROUPS, effective_groups
from rankstack.reports import tables
from rankstack.reports.statistics import interval

ABOUT_A_UNIT = ["weight", "group", "missing"]
TIE = 1e-9


def completed(units: pd.DataFrame) -> pd.DataFrame:
    """What `Task.evaluate` gave, with the columns that it may leave out."""
    defaults = {"weight": 1.0, "group": units.index, "missing": False}
    return units.assign(**{name: units.get(name, default) for name, default in defaults.items()}).rename_axis("id")


def metrics_of(units: pd.DataFrame) -> list[str]:
    """Systems are compared by the first."""
    return list(units.columns.drop(ABOUT_A_UNIT))


def tabulate(systems: Mapping[str, pd.DataFrame], baseline: str) -> pd.DataFrame:
    base = systems[baseline]
    metrics, weights, groups = metrics_of(base), base["weight"].to_numpy(float), base["group"].to_numpy()
    has_intervals, rows = effective_groups(weights, groups) >= FEWEST_GROUPS, []
    for name, units in systems.items():
        gains = (units[metrics[0]] - base[metrics[0]]).reindex(base.index).to_numpy()
        is_compared = name != baseline
        bounds = interval(gains, weights, groups, len(systems) - 1) if is_compared and has_intervals else [np.nan] * 2
        rows.append(
            {
                "system": name,
                "baseline": baseline,
                **{metric: pooled(units, metric) for metric in metrics},
                "difference": np.average(gains, weights=weights) if is_compared else np.nan,
                "low": bounds[0],
                "high": bounds[1],
                "wins": int((gains > TIE).sum()),
                "ties": int((abs(gains) <= TIE).sum()),
                "losses": int((gains < -TIE).sum()),
                "missing": int(units["missing"].sum()),
            }
        )
    return pd.DataFrame(rows)


def readable(table: pd.DataFrame, metrics: list[str]) -> list[dict[str, Any]]:
    rows = []
    for row in table.to_dict("records"):
        shown = {name: row[name] for name in ("system", *metrics)}
        if len(table) > 1:
            shown["difference"] = tables.difference(row["difference"], row["low"], row["high"])
        if pd.notna(row["difference"]):
            shown["interval"] = tables.bounds(row["low"], row["high"])
            shown |= {name: row[name] for name in ("wins", "ties", "losses")}
        rows.append(shown)
    return rows


def notes(table: pd.DataFrame, metric: str) -> list[str]:
    found = []
    if len(table) > 1:
        found.append(f"Differences, wins and losses are in {metric}.")
        too_few = f"An interval takes {FEWEST_GROUPS} effective groups, and the labels have fewer."
        found.append(tables.confidence(table) or too_few)
    for missing, names in table[table["missing"] > 0].groupby("missing")["system"]:
        found.append(f"{missing:,} labelled queries have no ranking, and count as 0, in: {', '.join(names)}.")
    return found
