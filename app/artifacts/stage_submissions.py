"""What each stage of a saved run would have submitted, decoded from its saved test scores."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rankstack.artifacts.saved_run import SavedRun
from rankstack.core.data import SIDES, RankingSet
from rankstack.core.errors import UserError
from rankstack.core.scores import PAIR_TYPES, Scores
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


def _scores(pairs: pd.DataFrame, test: RankingSet) -> Scores:
    """The inverse of `id_columns`."""
    keys = {side: pd.Index(test.table(side)["id"]).get_indexer(pairs[f"{side}_id"]) for side in SIDES}
    if min(each.min() for each in keys.values()) < 0 or len(np.unique(keys["query"])) < len(test.queries):
        raise UserError("the test data is not what the run scored. Give that as data=DIR, or name its submission.")
    pairs = pairs.assign(**keys).sort_values(["query", "rank"])
    scores = Scores.listed(pairs[list(PAIR_TYPES)])
    return scores.with_outputs(pairs.groupby("query")[["position"]].first()) if "position" in pairs else scores
