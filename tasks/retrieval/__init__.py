"""Your own queries, items and perhaps graded labels: as tables, or in BEIR's, MS MARCO's or TREC's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, ClassVar, Self

import pandas as pd
from pydantic import Field, PositiveInt, model_validator

from rankstack.core import metrics, trec
from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects
from rankstack.core.spreadsheets import unescape, write_csv
from rankstack.core.task import Task
from rankstack.tasks.judging import judge
from rankstack.tasks.retrieval.grades import graded_pairs, read_judgments
from rankstack.tasks.retrieval.layouts import Folder, Layout

ALWAYS_REPORTED = ("nDCG@10", "MRR@10", "Precision@10", "MAP@100", "Recall@100")


class RetrievalConfig(Layout):
    metric: Annotated[str, Field(pattern=rf"^({'|'.join(metrics.MEASURES)})@[1-9]\d*$"), Affects.NOTHING] = "nDCG@10"
    """`nDCG@k`, `MAP@k`, `MRR@k`, `Precision@k` or `Recall@k`."""
    depth: Annotated[PositiveInt, Affects.NOTHING] = 100
    """The most items that the run file lists for a query. Above 100, stages with no `depth` of their own follow it."""

    @model_validator(mode="after")
    def _lists_enough(self) -> Self:
        if int(self.metric.partition("@")[2]) > self.depth:
            raise ValueError(f"{self.metric} looks past the {self.depth} items listed. Raise task.depth.")
        return self


class Retrieval(Task[RetrievalConfig]):
    Config = RetrievalConfig
    sample = Path(__file__).parent / "sample"
    submission_name = "run.trec"
    stems_words = True
    text_fields: ClassVar[dict[Side, str]] = {"query": "text", "item": "text"}
    wording: ClassVar[dict[str, str]] = {
        "query": "{text:64}",
        "item": "{title:32} {text:256}",
        "instruction": "Find the passage that best answers this search.",
    }

    def __init__(self, config: RetrievalConfig) -> None:
        super().__init__(config)
        self.metric, self.submission_depth = config.metric, config.depth

    def read_train(self, path: Path) -> RankingSet:
        folder = Folder(path, self.config)
        return RankingSet.build(folder.queries(), folder.items(), folder.labels())

    def has_test(self, path: Path) -> bool:
        return len(Folder(path, self.config).test_queries()) > 0

    def read_test(self, path: Path) -> RankingSet:
        folder = Folder(path, self.config)
        return RankingSet.build(folder.test_queries(), folder.items())

    def measure(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        labels = metrics.label_ranks(data, scores.top(self.config.depth))
        others = {name: metrics.measure(name, labels) for name in ALWAYS_REPORTED if name != self.metric}
        return pd.DataFrame({"value": metrics.measure(self.metric, labels), "weight": 1.0, **others})

    def decode(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        top = scores.top(self.config.depth)
        queries, items = (data.column(side, "id", top.pairs[side]) for side in ("query", "item"))
        # Evaluators order by score alone, and a reranker's scores lie on two scales, so it counts down the ranks.
        columns = {"query_id": queries, "item_id": items, "rank": top.ranks, "score": self.config.depth + 1 - top.ranks}
        return pd.DataFrame(columns, index=queries)

    def slices(self, data: RankingSet) -> pd.DataFrame:
        words = data.queries["text"].str.split().str.len()
        names = ["up to 4", "5 to 8", "9 to 16", "over 16"]
        return pd.cut(words, [-1, 4, 8, 16, float("inf")], labels=names).to_frame("words in the query")

    def from_tables(self, queries: pd.DataFrame, items: pd.DataFrame) -> RankingSet:
        return super().from_tables(queries, items.assign(title=items.get("title", "")))

    def write(self, submission: pd.DataFrame, source: Path, path: Path, name: str) -> None:
        if name.endswith(".csv"):
            write_csv(submission, path)
        else:
            rows = submission.itertuples(index=False)
            with path.open("w", encoding="utf-8", newline="\n") as file:
                file.writelines(f"{query} Q0 {item} {rank} {score} rankstack\n" for query, item, rank, score in rows)

    @classmethod
    def recognises(cls, labels: Path) -> bool:
        return trec.names_queries(labels) or trec.is_qrels(labels)

    def read_submission(self, path: Path) -> pd.DataFrame:
        table = trec.read_run(path, optional=["rank", "score"])
        rows = pd.DataFrame({name: table.written(name).str.strip() for name in trec.ID_COLUMNS})
        rows = rows.map(unescape) if path.name.endswith(".csv") else rows
        table.refuse(rows.duplicated(), "item_id", "is listed twice for this query. Remove one.")
        if "rank" in table.rows:
            order = rows.assign(score=-table.numbers("rank"))  # they may count from 0, or leave gaps
        elif "score" in table.rows:
            order = rows.assign(score=table.numbers("score"))
        else:
            raise UserError(f"{path}: no column is called rank or score.")
        return rows.assign(rank=trec.ranks_by_score(order))

    def evaluate(self, submission: pd.DataFrame, labels: Path, names: Sequence[str]) -> pd.DataFrame:
        ranking = submission[[*trec.ID_COLUMNS, "rank"]].set_axis(["query", "item", "rank"], axis=1)
        known = ({name: name for name in ranking[side].unique()} for side in ("query", "item"))
        pairs = graded_pairs(read_judgments(labels), *known)
        return judge(ranking, pairs, names or list(dict.fromkeys([self.metric, *ALWAYS_REPORTED])))
