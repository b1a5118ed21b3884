"""Labelled queries to show beside a candidate: those that have it as a positive."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import PositiveInt

from rankstack.core.data import RankingSet, stable_hash
from rankstack.core.errors import UserError
from rankstack.core.settings import Settings
from rankstack.core.templates import Draft, Piece, Template, plain_text

FILE = "examples.parquet"
KEPT_AN_ITEM = 32


class ExamplesConfig(Settings):
    template: str
    """How an example query is written."""
    count: PositiveInt = 2
    tokens: PositiveInt = 96
    """The budget of each example."""
    lead_in: str = "\nIt was the answer to: "


class Examples:
    """Drawn from the rows that the model trained on and saved with it, so they follow its fold."""

    def __init__(self, config: ExamplesConfig, table: pd.DataFrame) -> None:
        self.config, self.table = config, table
        self._by_item: dict[str, list[tuple[str, str]]] = {}
        for item, group, text in table.itertuples(index=False):
            self._by_item.setdefault(item, []).append((group, text))

    @classmethod
    def collect(cls, config: ExamplesConfig, data: RankingSet) -> Self:
        labels = data.labels.take(np.argsort(stable_hash(data.column("query", "id", data.labels["query"]))))
        labels = labels.groupby("item").head(KEPT_AN_ITEM)
        columns = {
            "item": data.column("item", "id", labels["item"]),
            "group": data.column("query", "group", labels["query"]),
            "text": list(map(plain_text, Template(config.template, "query").drafts(data, labels["query"]))),
        }
        return cls(config, pd.DataFrame(columns))

    @classmethod
    def load(cls, config: ExamplesConfig, folder: Path | None) -> Self:
        if not (folder and (folder / FILE).is_file()):
            raise UserError("examples come from the training rows, so a stage that shows them has to train.")
        return cls(config, pd.read_parquet(folder / FILE))

    def save(self, folder: Path) -> None:
        self.table.to_parquet(folder / FILE, index=False)

    def drafts(self, data: RankingSet, pairs: pd.DataFrame, training: bool) -> list[Draft]:
        """A training row never sees its own group. A test row's may only share an id with one, so it hides nothing."""
        groups = data.column("query", "group", pairs["query"])
        drafts = []
        for item, own_group in zip(data.column("item", "id", pairs["item"]), groups, strict=True):
            texts = [text for group, text in self._by_item.get(item, ()) if not (training and group == own_group)]
            shown = [(Piece(self.config.lead_in), Piece(text, self.config.tokens)) for text in texts]
            drafts.append([piece for example in shown[: self.config.count] for piece in example])
        return drafts


def join_examples(folders: Sequence[Path], target: Path) -> None:
    if (folders[0] / FILE).is_file():
        pd.concat(pd.read_parquet(folder / FILE) for folder in folders).drop_duplicates().to_parquet(
            target / FILE, index=False
        )
