"""Your own queries, items and graded labels, in BEIR's layout or as three tables."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

import pandas as pd
from pydantic import Field, PositiveInt, model_validator

from rankstack.core import metrics
from rankstack.core.data import RankingSet
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects, Settings
from rankstack.core.spreadsheets import write_csv
from rankstack.core.task import Task
from rankstack.tasks.retrieval.layouts import Folder

MEASURES = {"nDCG": metrics.ndcg, "MAP": metrics.average_precision, "Recall": metrics.recall}
ALWAYS_REPORTED = ("nDCG@10", "MAP@100", "Recall@100")


class RetrievalConfig(Settings):
    metric: Annotated[str, Field(pattern=rf"^({'|'.join(MEASURES)})@[1-9]\d*$"), Affects.NOTHING] = "nDCG@10"
    """`nDCG@k`, `MAP@k` or `Recall@k`."""
    depth: Annotated[PositiveInt, Affects.NOTHING] = 100
    """The most items that the run file lists for a query. Above 100, stages with no `depth` of their own follow it."""
    query_fields: list[str] = Field(default_factory=list)
    """Columns that templates may read, besides `text`."""
    item_fields: list[str] = Field(default_factory=list)
    """The same, besides `title` and `text`."""
    train_split: str = "train"
    """In BEIR's layout, the file under `qrels` to train and validate on."""
    test_split: Annotated[str, Affects.NOTHING] = "test"
    """The one whose queries are predicted. Its labels are never used."""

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
    wording: ClassVar[dict[str, str]] = {
        "query": "{text:64}",
        "item": "{title:32} {text:256}",
        "instruction": "Find the passage that best answers this search.",
    }

    def __init__(self, config: RetrievalConfig) -> None:
        super().__init__(config)
        self.metric, self.submission_depth = config.metric, config.depth

    def read_train(self, path: Path) -> RankingSet:
        folder = self._folder(path)
        return RankingSet.build(folder.queries(), folder.items(), folder.labels())

    def has_test(self, path: Path) -> bool:
        return len(self._folder(path).test_queries()) > 0

    def read_test(self, path: Path) -> RankingSet:
        folder = self._folder(path)
        return RankingSet.build(folder.test_queries(), folder.items())

    def measure(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        listed = scores.top(self.config.depth)

        def measured(name: str) -> pd.Series:
            kind, depth = name.split("@")
            return MEASURES[kind](data, listed, int(depth))

        others = {name: measured(name) for name in ALWAYS_REPORTED if name != self.metric}
        return pd.DataFrame({"value": measured(self.metric), "weight": 1.0, **others})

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

    def _folder(self, path: Path) -> Folder:
        config = self.config
        return Folder(path, config.query_fields, config.item_fields, config.train_split, config.test_split)
