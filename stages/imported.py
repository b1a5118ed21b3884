"""Scores made elsewhere, such as a teammate's, checked against this run's ids and folds."""

from functools import cache
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import PositiveFloat

from rankstack.backbones.runtime import Runtime
from rankstack.core.arrays import Segments
from rankstack.core.data import SIDES, RankingSet
from rankstack.core.errors import UserError
from rankstack.core.files import content_digest
from rankstack.core.scores import PAIR_TYPES, Scores
from rankstack.core.settings import Affects, Location
from rankstack.core.shard import Shard
from rankstack.core.spreadsheets import unescape
from rankstack.core.tables import Table
from rankstack.core.trec import read_run
from rankstack.stages.base import Model, RecallConfig, Stage

TRUTH = {"true": True, "1": True, "false": False, "0": False}


class ImportConfig(RecallConfig):
    train_scores: Annotated[Location | None, Affects.NOTHING] = None
    """A table of query_id, item_id, score and fold, with out-of-fold scores. A run writes its `folds.csv`. Under
    `label_free`, it may be a TREC run. Data with no labels needs none."""
    test_scores: Annotated[Location, Affects.NOTHING]
    """The same for the test queries, without the fold; or a TREC run."""
    label_free: bool = False
    """Vouch that no training label went into the scores, so that they need no fold column."""
    temperature: PositiveFloat = 1.0
    """Probabilities are a softmax of the scores over this, unless the table has a probability column."""


class Import(Stage[ImportConfig]):
    Config = ImportConfig

    def fingerprint(self) -> object:
        return self.config.train_scores and content_digest(self.config.train_scores)

    def test_fingerprint(self) -> object:
        return content_digest(self.config.test_scores)

    def check(self, data: RankingSet, folds: pd.Series) -> None:
        _read(self.config.test_scores)
        if folds.empty:
            return
        if self.config.train_scores is None:
            raise UserError("train_scores is required, since the data has labels to validate on.")
        table = _with_ids(_read(self.config.train_scores), data)
        queries, items = table.rows["query_id"], table.rows["item_id"]
        table.refuse(~queries.isin(data.queries["id"]), "query_id", "is not a training query.")
        table.refuse(~items.isin(data.items["id"]), "item_id", "is not an item.")
        if self.config.label_free:
            return
        if "fold" not in table.rows:
            raise UserError(
                f"{table.path} needs a fold column, to show that its scores are out of fold. "
                f"If no training label went into them, set stages.{self.name}.label_free=true."
            )
        ours = queries.map(folds.set_axis(data.column("query", "id", folds.index)))
        problem = "is not this query's fold here, so its score may have seen its label. Score on folds.csv's folds."
        table.refuse(ours.notna() & (table.numbers("fold") != ours), "fold", problem)

    def check_offline(self) -> None:
        raise UserError("imported scores cover only the test queries that they were made for. Submit another stage.")

    def load(self, folder: Path, runtime: Runtime) -> Model:
        return ImportModel(self.config)


class ImportModel(Model):
    def __init__(self, config: ImportConfig) -> None:
        self.config = config
        self.read = cache(_read)

    def __call__(self, shard: Shard) -> Scores:
        data = shard.data
        if shard.is_training and shard.fold is None:
            raise UserError("imported scores cover no external or generated rows, so no stage can read them there.")
        table = self.read(self.config.test_scores if shard.fold is None else self.config.train_scores)
        table = _with_ids(table, data)
        if len(missing := data.queries["id"][~data.queries["id"].isin(table.rows["query_id"])]):
            raise UserError(
                f"{table.path} has no scores for {len(missing)} queries, such as {missing.iloc[0]!r}. "
                "If it covers only some folds, list them under the stage's folds."
            )
        rows = table.rows[table.rows["query_id"].isin(data.queries["id"])]
        table.refuse(rows.duplicated(["query_id", "item_id"]), "item_id", "is scored twice for this query.")
        query = pd.Index(data.queries["id"]).get_indexer(rows["query_id"])
        item = pd.Index(data.items["id"]).get_indexer(rows["item_id"])
        foreign = (item < 0) | (data.items["pool"].to_numpy()[item] != data.queries["pool"].to_numpy()[query])
        table.refuse(pd.Series(foreign, rows.index), "item_id", "is not in this query's pool.")

        rows = rows.assign(query=data.queries.index[query], item=data.items.index[item])
        # A reranker's table has scores on two scales, so its own ranks say more than they do.
        rows = rows.take(np.lexsort((rows["item"], rows.get("rank", -rows["score"]), rows["query"])))
        softmax = Segments(rows["query"].to_numpy()).softmax(rows["score"].to_numpy() / self.config.temperature)
        rows = rows.assign(probability=rows.get("probability", softmax), rescored=rows.get("rescored", True))
        scores = Scores.listed(rows[list(PAIR_TYPES)])
        if "position" in rows:
            scores = scores.with_outputs(rows.groupby("query")[["position"]].first())
        return scores.top(self.config.listed(data))


def _read(path: Path) -> Table:
    table = read_run(path, ["score"], ["fold", "probability", "rank", "rescored", "position"])
    rows = table.rows.assign(query_id=table.ids("query_id"), item_id=table.ids("item_id"))
    rows = rows.assign(**{f"{side}_written": table.written(f"{side}_id") for side in SIDES})
    table.refuse(rows.duplicated(["query_written", "item_written"]), "item_id", "is scored twice for this query.")
    for name in rows.columns.intersection(["score", "probability", "rank", "position"]):
        rows[name] = table.numbers(name, optional=name == "position")
        if name in ("probability", "position"):
            table.refuse(~rows[name].fillna(0).between(0, 1), name, "is not between 0 and 1.")
    if "rescored" in rows:
        rows["rescored"] = table.rows["rescored"].str.strip().str.lower().map(TRUTH)
        table.refuse(rows["rescored"].isna(), "rescored", "is neither true nor false.")
    return Table(path, rows)


def _with_ids(table: Table, data: RankingSet) -> Table:
    """A CSV's 2.0 is the id `2.0` if the data has one, and otherwise `2`."""
    ids = {}
    for side in SIDES:
        written = table.rows[f"{side}_written"]
        ids[f"{side}_id"] = written.where(written.isin(data.table(side)["id"]), table.rows[f"{side}_id"].map(unescape))
    return Table(table.path, table.rows.assign(**ids))
