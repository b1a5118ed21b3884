"""`Task`: what a plugin tells the framework about its data. It holds no model code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import pandas as pd
from pandas.api.types import is_numeric_dtype

from rankstack.core.data import BOOKKEEPING, RankingSet, Side
from rankstack.core.errors import UserError
from rankstack.core.scores import Scores
from rankstack.core.settings import Settings
from rankstack.core.tables import as_ids, as_text


class Task[SettingsT: Settings](ABC):
    Config: ClassVar[type[Settings]] = Settings
    """The schema of the recipe's `task` section."""

    metric: str
    """The metric's name. Higher is better."""

    units: ClassVar[str] = "queries"
    """What the metric has a value for, in the plural."""

    wording: ClassVar[dict[str, str]]
    """Defaults for the stages' `query` and `item` templates, and for an LLM's `instruction`."""

    text_fields: ClassVar[dict[Side, str]] = {}
    """The field that a plain string fills in Python, for each side on which one field is enough."""

    stems_words: ClassVar[bool] = False
    """Whether its text is prose, which BM25 then stems by default."""

    submission_depth: int | None = None
    """How many items a query's submission lists, if the user chooses that. Stages then list as many."""

    sample: ClassVar[Path | None] = None
    """A small data folder, used for `data=sample`."""

    submission_name: ClassVar[str] = "submission.csv"

    competition: ClassVar[str | None] = None
    """Its slug on Kaggle, for an exported notebook to attach."""

    hidden_queries: ClassVar[int] = 1000
    """About how many queries the hidden test has, for that notebook to rehearse."""

    def __init__(self, config: SettingsT) -> None:
        self.config = config

    @abstractmethod
    def read_train(self, path: Path) -> RankingSet:
        """The queries to train and validate on. Without labels, only a recipe that learns nothing can run."""

    def read_test(self, path: Path) -> RankingSet:
        """The queries to predict for. It must read no labels."""
        raise UserError("this task has no test set.")

    def has_test(self, path: Path) -> bool:
        """Whether training data at `path` comes with a test set. A run without one writes no submission."""
        return type(self).read_test is not Task.read_test

    @abstractmethod
    def measure(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        """A `value` and a `weight` for each unit that the metric counts; their weighted mean is the metric.

        The index is a query key: the query's own, or any one of its pool's where the unit is a pool. Any
        other column is a further metric, and is reported beside the first.
        """

    @abstractmethod
    def decode(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        """The submission's rows for one shard. Rows of all shards are then sorted by their index."""

    def slices(self, data: RankingSet) -> pd.DataFrame:
        """Columns of categories, indexed as the queries are, by which a report breaks the metric down."""
        return data.queries[[]]

    def from_tables(self, queries: pd.DataFrame, items: pd.DataFrame) -> RankingSet:
        """A set from rows that a user passes in Python, which may lack ids. Each query keeps its `row` number.

        A task with ordered pools, or with fields that its readers work out, has to override this.
        """
        cleaned = {
            name: column if name in BOOKKEEPING or is_numeric_dtype(column) else self.clean(as_text(column))
            for name, column in queries.items()
        }
        own = {"id": as_ids(queries.get("id", queries.index)), "row": queries.index}
        asked = pd.DataFrame(cleaned | own, queries.index, copy=False)
        return RankingSet.build(asked, items.assign(id=as_ids(items.get("id", items.index))))

    def check_output(self, source: Path, name: str) -> None:  # noqa: B027 - optional
        """Refuse, before any scoring, a file name that `write` couldn't serve."""

    def write(self, submission: pd.DataFrame, source: Path, path: Path, name: str) -> None:
        """Write to `path` the file to be called `name`. `source` is where the test data was read."""
        submission.to_csv(path, index=False, lineterminator="\n")

    @classmethod
    def recognises(cls, labels: Path) -> bool:
        """Whether this file has the form of its test labels, so that `evaluate` needs no run to name the task."""
        return False

    def read_submission(self, path: Path) -> pd.DataFrame:
        """A submission's file, as rows for `evaluate`."""
        raise UserError("this task can't read a submission.")

    def evaluate(self, submission: pd.DataFrame, labels: Path, names: Sequence[str]) -> pd.DataFrame:
        """A row for each unit in the file of test `labels`, by its id, with a column for each metric in `names`.

        `submission` is what `decode` or `read_submission` gave. With no `names`, the task's own metric comes first.
        It may add a `weight`, a `group` of units that rise and fall together, and whether the unit is `missing`.
        """
        raise UserError("this task can't evaluate a submission.")

    def clean(self, text: pd.Series) -> pd.Series:
        """Tidy a column of query text as the readers do, so that external rows look like the task's own."""
        return text
