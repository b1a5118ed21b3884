"""Turns a stage's scores into the files that people read: the submission, and score tables with ids."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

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
