"""Turns a stage's scores into the files that people read: the submission, and score tables with ids."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rankstack.core.data import SIDES, RankingSet
from rankstack.core.files import replacing
from rankstack.core.scores import Scores
from rankstack.core.task import Task


def write_submission(
    task: Task[Any], scored: Iterable[tuple[RankingSet, Scores]], source: Path, path: Path
) -> pd.DataFrame:
    rows = pd.concat(task.decode(data, scores) for data, scores in scored)
    rows = rows.sort_index(kind="stable").reset_index(drop=True)
    with replacing(path) as temporary:
        task.write(rows, source, temporary, path.name)
    return rows


def id_columns(data: RankingSet, scores: Scores) -> dict[str, Any]:
    """The pairs under the task's own ids, each with its query's outputs. The `import` stage reads this."""
    pairs = {name: column.to_numpy() for name, column in scores.pairs.items()}
    ids = {f"{side}_id": data.table(side)["id"].array.take(data.rows(side, pairs.pop(side))) for side in SIDES}
    outputs = {name: scores.segments.spread(column.to_numpy()) for name, column in scores.outputs.items()}
    return ids | {"rank": scores.ranks.astype("int32")} | pairs | outputs


def from_id_columns(table: pd.DataFrame, data: RankingSet) -> Scores | None:
    """The inverse of `id_columns`. None unless the table ranks all the queries of `data`, and nothing else."""
    keys = {}
    for side in SIDES:
        rows = pd.Index(data.table(side)["id"]).get_indexer(table[f"{side}_id"])
        if (rows < 0).any():
            return None
        keys[side] = data.table(side).index.to_numpy()[rows]
    pairs = table.loc[:, "score":"rest"].drop(columns="rest").assign(**keys)  # `rest` is the first of the outputs
    order = np.lexsort((table["rank"], keys["query"]))
    scores = Scores.listed(pairs[[*SIDES, *pairs.columns.drop(list(SIDES))]], order)
    if len(scores.outputs) < len(data.queries):
        return None
    outputs = table.loc[:, "rest":].drop(columns="fold", errors="ignore").iloc[order[scores.segments.starts]]
    return scores.with_outputs(outputs.set_axis(scores.outputs.index))
