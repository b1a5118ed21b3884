"""Google AI4Code: put a notebook's markdown cells back among its code cells."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import pandas as pd

from rankstack.core.data import RankingSet, Side
from rankstack.core.errors import UserError, unknown
from rankstack.core.ordered import Decoding, positions
from rankstack.core.scores import Scores
from rankstack.core.settings import Affects, Settings
from rankstack.core.tables import has_column, read_table
from rankstack.core.task import Task
from rankstack.tasks.ai4code import competition, frames, jupyter
from rankstack.tasks.ai4code.notebook import END, Notebook, to_ranking_set
from rankstack.tasks.finding import TEST, entries, refuse_lookalikes


class AI4CodeConfig(Settings):
    decode: Annotated[Decoding, Affects.NOTHING] = "median"
    """How a markdown cell's probabilities over the gaps become its position."""
    end_text: str = "end of notebook"
    """The made-up code cell that stands for the gap after the last real one."""
    words_only: bool = False
    """Drop links and HTML tags from markdown, and punctuation from code, so that a small token budget holds more."""


class AI4Code(Task[AI4CodeConfig]):
    """A query is a markdown cell. An item is the gap before a code cell, or the notebook's end."""

    Config = AI4CodeConfig
    metric = "Kendall tau"
    units = "notebooks"
    sample = Path(__file__).parent / "sample"
    competition = "AI4Code"
    hidden_queries = 320_000  # of 20,000 notebooks
    text_fields: ClassVar[dict[Side, str]] = {"query": "markdown", "item": "code"}
    wording: ClassVar[dict[str, str]] = {
        "query": "{markdown:64}",
        "item": "{code:64}",
        "instruction": "A markdown cell was taken out of a Python notebook. Find the code cell that came next.",
    }

    def read_train(self, path: Path) -> RankingSet:
        if competition.is_layout_of(path):
            return self._to_set(competition.read_train(path))
        notebooks = jupyter.read(path / "train" if self.has_test(path) else path)
        return self._to_set(jupyter.grouped(notebooks))

    def has_test(self, path: Path) -> bool:
        if competition.is_layout_of(path) or ((path / "train").is_dir() and (path / "test").is_dir()):
            return True
        if any(entry.name.lower() == "train" for entry in entries(path)):  # or its test notebooks would be trained on
            refuse_lookalikes(path, TEST, "the test notebooks", "Make the folders train and test")
        return False

    def read_test(self, path: Path) -> RankingSet:
        if competition.is_layout_of(path):
            return self._to_set(competition.read_test(path))
        notebooks = jupyter.read(path / "test" if self.has_test(path) else path)
        return self._to_set(replace(each, order=None) for each in notebooks)

    def measure(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        """The competition pools inversions, which is a mean of notebooks' taus weighted by n(n-1)."""
        guessed = positions(data, scores, self.config.decode).to_numpy()
        true = data.labels["position"].to_numpy()
        rows = {}
        for queries, gaps in data.pools():
            code = _code_positions(gaps)
            truth = np.r_[code, true[queries]][_merged(code, guessed[queries])]
            rows[data.queries.index[queries.start]] = _tau_and_weight(truth)
        return pd.DataFrame.from_dict(rows, orient="index", columns=["value", "weight"])

    def decode(self, data: RankingSet, scores: Scores) -> pd.DataFrame:
        guessed = positions(data, scores, self.config.decode).to_numpy()
        markdown, gap_cells = data.queries["cell"].to_numpy(), data.items["cell"].to_numpy()
        queries_by_pool = {gaps.start: queries for queries, gaps in data.pools()}
        ends = np.flatnonzero(gap_cells == END)
        orders = []
        for gaps in map(slice, np.r_[0, ends[:-1] + 1], ends + 1):
            queries = queries_by_pool.get(gaps.start, slice(0))
            cells = np.r_[gap_cells[gaps][:-1], markdown[queries]]
            orders.append(" ".join(cells[_merged(_code_positions(gaps), guessed[queries])]))
        notebooks = data.items["pool_id"].to_numpy()[ends]
        return pd.DataFrame({"id": notebooks, "cell_order": orders}, index=notebooks)

    def slices(self, data: RankingSet) -> pd.DataFrame:
        cells = data.queries["query_count"] + data.queries["item_count"] - 1
        names = ["1 to 25", "26 to 50", "51 to 100", "over 100"]
        return pd.cut(cells, [0, 25, 50, 100, np.inf], labels=names).to_frame("cells in the notebook")

    def from_tables(self, queries: pd.DataFrame, items: pd.DataFrame) -> RankingSet:
        """`markdown` cells, and `code` cells in their order. A `pool` column tells several notebooks apart."""
        return frames.to_set(queries, items, self._to_set)

    def check_output(self, source: Path, name: str) -> None:
        if name.endswith(jupyter.SUFFIX) and not source.is_file():
            raise UserError(f"{name} can hold one notebook, and {source} is a folder. Give one file, or write a CSV.")

    def write(self, submission: pd.DataFrame, source: Path, path: Path, name: str) -> None:
        if name.endswith(jupyter.SUFFIX):
            jupyter.write_reordered(source, list(map(int, submission["cell_order"].item().split())), path)
        else:
            super().write(submission, source, path, name)

    @classmethod
    def recognises(cls, labels: Path) -> bool:
        return has_column(labels, "cell_order")

    def read_submission(self, path: Path) -> pd.DataFrame:
        table = read_table(path, ["id", "cell_order"])
        return table.rows.assign(id=table.ids("id", unique=True))

    def evaluate(self, submission: pd.DataFrame, labels: Path, names: Sequence[str]) -> pd.DataFrame:
        """The labels are a submission with the true orders."""
        if others := [name for name in names if name != self.metric]:
            raise unknown("metric", others[0], [self.metric])
        guesses, rows = dict(zip(submission["id"], submission["cell_order"], strict=True)), {}
        for name, order in self.read_submission(labels).itertuples(index=False):
            if name not in guesses:
                raise UserError(f"it lacks the labelled notebook {name!r}.")
            places, guess = {cell: place for place, cell in enumerate(order.split())}, guesses[name].split()
            if not sorted(guess) == sorted(order.split()) == sorted(places):
                raise UserError(f"it and the labels must both name each cell of the notebook {name!r} exactly once.")
            rows[name] = _tau_and_weight(np.array([places[cell] for cell in guess]))
        return pd.DataFrame.from_dict(rows, orient="index", columns=[self.metric, "weight"])

    def _to_set(self, notebooks: Iterable[Notebook]) -> RankingSet:
        return to_ranking_set(notebooks, self.config.end_text, self.config.words_only)


def _tau_and_weight(truth: np.ndarray) -> tuple[float, int]:
    """From the true positions of a notebook's cells, in the order guessed."""
    pairs = len(truth) * (len(truth) - 1)
    inversions = np.triu(truth[:, None] > truth[None, :]).sum()
    return 1 - 4 * inversions / max(pairs, 1), pairs


def _code_positions(gaps: slice) -> np.ndarray:
    """Code cells lie on the boundaries between the gaps."""
    count = gaps.stop - gaps.start
    return np.asarray(np.arange(1, count) / count)


def _merged(code: np.ndarray, markdown: np.ndarray) -> np.ndarray:
    return np.argsort(np.r_[code, markdown], kind="stable")
