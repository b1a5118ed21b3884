"""What each stage of a saved run would have submitted, decoded from its saved test scores."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack.artifacts.saved_run import SavedRun
from rankstack.artifacts.submission import from_id_columns
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.scores import Scores
from rankstack.core.task import Task
from rankstack.pipeline.datasets import TEST
from rankstack.recipes.schema import SAMPLE


def stage_submissions(run: SavedRun, task: Task[Any], data: Path | None) -> Iterator[tuple[str, pd.DataFrame]]:
    """Where each query has a pool of its own, that takes the test data: at `data`, or where the run found it."""
    scored = {name.split("/")[1] for name in run.manifest["files"] if name.split("/")[::2] == ["scores", TEST]}
    if not scored:
        raise UserError(
            f"{run.folder} holds no test scores. Run `rankstack predict`, and name the file that it writes."
        )
    test = None
    for stage in filter(scored.__contains__, run.metrics()["stages"]):
        pairs = pd.read_parquet(run.verify(f"scores/{stage}/{TEST}"))
        test = test or _test_set(run, task, pairs, data)
        yield stage, task.decode(test, _scores(pairs, test))


def _test_set(run: SavedRun, task: Task[Any], pairs: pd.DataFrame, data: Path | None) -> RankingSet:
    if (catalogue := run.catalogue()) is not None:
        queries = pd.DataFrame({"id": pairs["query_id"].unique()})
        return RankingSet.build(queries, catalogue[["id"]])
    named = data or Path(run.manifest["recipe"]["data"])
    path = task.sample if named == Path(SAMPLE) else named
    if path is None or not path.exists():
        raise UserError(f"the stages of {run.folder} need its test data, which is not at {named}. Give data=DIR.")
    return task.read_test(path)


def _scores(table: pd.DataFrame, test: RankingSet) -> Scores:
    if (scores := from_id_columns(table, test)) is None:
        raise UserError("the test data is not what the run scored. Give that as data=DIR, or name its submission.")
    return scores
