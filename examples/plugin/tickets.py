"""A task: which team should handle a support ticket?"""

from pathlib import Path
from typing import ClassVar

import pandas as pd

from rankstack.core.data import RankingSet
from rankstack.core.metrics import recall
from rankstack.core.scores import Scores
from rankstack.core.settings import Settings
from rankstack.core.tables import read_table
from rankstack.core.task import Task


class Tickets(Task[Settings]):
    metric = "accuracy"
    wording: ClassVar[dict[str, str]] = {
        "query": "{message:128}",
        "item": "{duties:64}",
        "instruction": "Find the team that should handle this ticket.",
    }

    def read_train(self, path: Path) -> RankingSet:
        table = read_table(path / "solved.csv", ["id", "customer", "message", "team"])
        queries = table.rows.assign(id=table.ids("id"), group=table.ids("customer"))  # a customer stays in one fold
        labels = pd.DataFrame({"query": queries["id"], "item": table.ids("team")})
        return RankingSet.build(queries[["id", "group", "message"]], self._teams(path), labels)

    def read_test(self, path: Path) -> RankingSet:
        table = read_table(path / "open.csv", ["id", "message"])
        return RankingSet.build(table.rows.assign(id=table.ids("id")), self._teams(path))

    def measure(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        return pd.DataFrame({"value": recall(data, scores, depth=1), "weight": 1.0})

    def decode(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        best = scores.top(1).pairs
        tickets = data.column("query", "id", best["query"])
        return pd.DataFrame({"id": tickets, "team": data.column("item", "id", best["item"])}, index=tickets)

    def _teams(self, path: Path) -> pd.DataFrame:
        table = read_table(path / "teams.csv", ["id", "duties"])
        return table.rows.assign(id=table.ids("id"))
