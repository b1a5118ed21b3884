"""Fits a saved run to a prediction budget."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rankstack.artifacts.saved_run import SavedRun
from rankstack.core.errors import UserError
from rankstack.core.files import replacing
from rankstack.core.units import human_duration
from rankstack.recipes.loader import Values
from rankstack.reports import tables, terminal
from rankstack.reports.comparison import System, tabulate
from rankstack.reports.display import Block, Displayed
from rankstack.tuning.costs import Costs
from rankstack.tuning.errors import error_sources
from rankstack.tuning.frontier import Frontier
from rankstack.tuning.held_out import HeldOut
from rankstack.tuning.replay import Replay

OPENINGS = {".csv": b"seconds,value,overrides,", ".html": tables.OPENINGS[".html"]}
MOST_SHOWN = 12


@dataclass(frozen=True, repr=False)
class TunedRun(Displayed):
    overrides: list[str]  # for `predict`, `export` or `load`
    seconds: float  # that `predict` should take with them
    queries: int  # that the times are for
    held_out: HeldOut
    table: pd.DataFrame  # a row for each variant, fastest first
    errors: list[dict[str, Any]]
    run: Path
    written: Sequence[Path] = ()

    def blocks(self) -> list[Block]:
        table = self.table
        front = table.index[table["on_frontier"]]
        spaced = front[np.linspace(0, len(front) - 1, MOST_SHOWN).round().astype(int)]
        rows = [
            {
                "": "chosen" if row.chosen else "",
                "time": human_duration(row.seconds),
                self.held_out.metric: row.value,
                "overrides": row.overrides or "the run as it is",
            }
            for row in table[table.index.isin(spaced) | table["chosen"] | table["as_it_is"]].itertuples()
        ]
        command = shlex.join(["rankstack", "predict", str(self.run), *self.overrides])
        notes = [
            f"Times are for {self.queries:,} queries. The figures above flatter, as the best of {len(table)}.",
            f"With the choice cross-validated: {self.held_out} against the run as it is.",
            f"To predict in about {human_duration(self.seconds)}: {command} data=DIR",
            *(f"Wrote {path}" for path in self.written),
        ]
        return [rows, *([self.errors] if self.errors else []), "\n".join(notes)]


def tune_run(
    saved: SavedRun, values: Values, budget: float | None, queries: int | None, errors: bool, outputs: Sequence[Path]
) -> TunedRun:
    """`values` open the run, and may say where its data is now."""
    for path in outputs:
        tables.check_output(path, OPENINGS)
    metrics, submitted = saved.metrics(), saved.manifest["submitted"]
    if saved.is_bundle or not metrics["folds"]:
        raise UserError(f"{saved.folder} holds no validation scores. Name a run that had labels, and not its bundle.")
    values = {"data": saved.manifest["recipe"]["data"]} | values
    replay = Replay(saved, saved.open(values))
    queries = queries or metrics.get("test_queries") or replay.task.hidden_queries
    frontier = Frontier.of(replay, Costs(replay, values, queries))

    chosen, numbers = frontier.choose(budget or math.inf), np.arange(len(frontier.variants))
    columns = {
        "seconds": frontier.seconds,
        "value": frontier.means,
        "overrides": [" ".join(variant.overrides(submitted)) for variant in frontier.variants],
        "on_frontier": frontier.on_frontier(),
        "chosen": numbers == chosen,
        "as_it_is": numbers == 0,
    }
    cross_validated = frontier.cross_validated(budget or math.inf)
    result = TunedRun(
        overrides=frontier.variants[chosen].overrides(submitted),
        seconds=float(frontier.seconds[chosen]),
        queries=queries,
        held_out=HeldOut.of(metrics["metric"], cross_validated, frontier.values[0], replay.units),
        table=pd.DataFrame(columns).sort_values("seconds", kind="stable", ignore_index=True),
        errors=_errors(replay, submitted) if errors else [],
        run=saved.folder,
    )
    for path in outputs:
        _write(path, result, saved)
    return replace(result, written=outputs)


def _errors(replay: Replay, submitted: str) -> list[dict[str, Any]]:
    figures = replay.saved.metrics()["stages"]
    return [
        error_sources(name, replay.task, [(replay.data, replay.recorded(name))], figures[name]["depth"])
        for name in replay.graph.cascade(submitted)
        if name in replay.graph.rankers
    ]


def _write(path: Path, result: TunedRun, saved: SavedRun) -> None:
    if path.suffix.lower() == ".csv":
        tables.save_csv(result.table, path)
        return
    from rankstack.reports import charts, html  # matplotlib takes a second to import

    system = System(saved.metrics()["task"], saved.folder.resolve().name, [saved])
    stages = tabulate(system.by_stage(), None)
    section = {
        "charts": {"Each variant on the validation queries": charts.frontier(result.table, result.held_out.metric)},
        "blocks": [block if isinstance(block, str) else terminal.cells(block) for block in result.blocks()],
    }
    with replacing(path) as temporary:
        page = html.render(tables.readable(stages), tables.notes(stages), [system], {}, section)
        temporary.write_text(page, encoding="utf-8")
