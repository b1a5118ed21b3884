"""`Field`: text that a stage wrote for each query or item, for later templates to read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd

from rankstack.core.data import RankingSet, Side
from rankstack.core.files import replacing
from rankstack.core.scores import shard_file


@dataclass(frozen=True, eq=False)
class Field:
    side: Side
    texts: pd.Series  # indexed by key

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        texts = pd.concat(part.texts for part in parts)
        return cls(parts[0].side, texts[~texts.index.duplicated()].sort_index())

    def added_to(self, data: RankingSet, name: str) -> RankingSet:
        table = data.table(self.side).assign(**{name: self.texts})
        return replace(data, queries=table) if self.side == "query" else replace(data, items=table)

    def write(self, folder: Path, shard: int) -> None:
        with replacing(shard_file(folder, shard)) as temporary:
            self.texts.rename_axis(self.side).to_frame("text").to_parquet(temporary, index=True)

    @classmethod
    def read(cls, folder: Path, shard: int) -> Self:
        texts = pd.read_parquet(shard_file(folder, shard))["text"]
        return cls(texts.index.name, texts)
