"""One HTML page about some systems, which needs no other file and runs no script."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from rankstack.artifacts.saved_run import SavedRun
from rankstack.core.files import read_json, read_text
from rankstack.core.metrics import pooled
from rankstack.core.spreadsheets import unescape
from rankstack.pipeline.validate import SLICE
from rankstack.reports import charts
from rankstack.reports.comparison import System, costs
from rankstack.stages.common.training import HISTORY
from rankstack.stages.gbdt import IMPORTANCES

TEMPLATE = Path(__file__).with_name("report.html")
MOST_SLICES, MOST_FEATURES, POINTS_A_CURVE = 8, 12, 200


def render(
    table: list[dict[str, str]],
    notes: list[str],
    systems: Sequence[System],
    failures: Mapping[str, str],
    tuning: Mapping[str, Any] | None = None,
) -> str:
    """`tuning` has the `charts` and the `blocks` of a section on what `tune` found."""
    tasks = [
        _task([each for each in systems if each.task == name]) for name in dict.fromkeys(each.task for each in systems)
    ]
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(read_text(TEMPLATE))
    return template.render(table=table, notes=notes, failures=failures, tasks=tasks, tuning=tuning)


def _task(systems: list[System]) -> dict[str, Any]:
    """The charts set systems against each other or, where there is only one, its stages."""
    first = systems[0].metrics
    if len(systems) > 1:
        shown = {each.name: (each.metrics, each.metrics["submitted"], pooled(each.units)) for each in systems}
    else:
        shown = {name: (first, name, value) for name, value in _stage_metrics(first).items()}
    points = {
        name: (1000 / costs(metrics, stage)["queries_per_second"], value)
        for name, (metrics, stage, value) in shown.items()
    }
    recall = {
        name: pd.Series(metrics["stages"][stage]["recall_at"]).rename(int)
        for name, (metrics, stage, _) in shown.items()
    }
    best = max(systems, key=lambda each: pooled(each.units))
    return {
        "name": systems[0].task,
        "metric": first["metric"],
        "queries": first["queries"],
        "groups": systems[0].units["group"].nunique(),
        "charts": {
            "Quality against inference cost": charts.quality_and_cost(points, first["metric"]),
            "Recall at k": charts.curves(recall, "k", "share of a query's positives in the top k", depths=True),
        },
        "slices": _slices(systems),
        "systems": [_system(each) | {"is_best": each is best} for each in systems],
    }


def _slices(systems: list[System]) -> list[dict[str, Any]]:
    """For each way to slice, its largest slices. All systems have the same units."""
    units = systems[0].units
    columns = {name.removeprefix(SLICE): units[name] for name in units if name.startswith(SLICE)}
    if "seen" in units:
        columns = {"whether training has the answer": units["seen"].map({True: "seen", False: "unseen"}), **columns}
    found = []
    for title, column in columns.items():
        sizes = column.value_counts().head(MOST_SLICES).loc[lambda counts: counts > 0].sort_index()
        values = {each.name: [pooled(each.units[column == name]) for name in sizes.index] for each in systems}
        found.append(
            {"title": title, "sizes": sizes.to_dict(), "rows": values, "best": list(pd.DataFrame(values).max(axis=1))}
        )
    return found


def _system(system: System) -> dict[str, Any]:
    metrics, run = system.metrics, system.runs[0]
    stage, values = metrics["submitted"], _stage_metrics(metrics)
    images = {}
    if len(values) > 1:
        labels = [_with_gain(name, values, metrics["stages"][name]["cascade"]) for name in values.index]
        images["Each stage, and its gain over the best that it reads"] = charts.bars(values, labels, metrics["metric"])
    if losses := {path.parents[1].name: _loss(path) for path in _of_first_models(run, HISTORY)}:
        images["Training loss"] = charts.curves(losses, "share of the training", "loss, smoothed")
    for path in _of_first_models(run, IMPORTANCES):
        top = pd.read_csv(path, index_col=0)["importance"].head(MOST_FEATURES).rename(unescape)
        images[f"What the trees of {path.parents[1].name} use"] = charts.bars(
            top, [f"{each:.0%}" for each in top], "share of the gain"
        )
    worst = read_json(run.verify(f"validation/{stage}.worst.json"))
    return {"name": system.name, "value": pooled(system.units), "stage": stage, "charts": images, "worst": worst}


def _of_first_models(run: SavedRun, name: str) -> list[Path]:
    found = sorted(run.folder.glob(f"models/*/0/{name}"))
    return [run.verify(path.relative_to(run.folder).as_posix()) for path in found]


def _stage_metrics(metrics: dict[str, Any]) -> pd.Series:
    return pd.Series({name: stage["metric"] for name, stage in metrics["stages"].items() if "metric" in stage})


def _with_gain(name: str, values: pd.Series, cascade: list[str]) -> str:
    earlier = values.filter(cascade).drop(name)
    return f"{values[name]:.3f}" + (f" ({values[name] - earlier.max():+.3f})" if len(earlier) else "")


def _loss(path: Path) -> pd.Series:
    history = pd.DataFrame(read_json(path))
    smooth = history["loss"].rolling(max(len(history) // 20, 5), min_periods=1).mean()
    return smooth.set_axis(history["step"] / len(history)).iloc[:: max(len(history) // POINTS_A_CURVE, 1)]
