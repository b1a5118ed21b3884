"""`Scores`: the one schema for every ranking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array, Segments, pair_keys
from rankstack.core.data import Side
from rankstack.core.errors import UserError
from rankstack.core.files import replacing

PAIR_TYPES = {"query": np.int32, "item": np.int32, "score": np.float32, "probability": np.float32, "rescored": bool}
SMALLEST_PROBABILITY = 1e-12
ROUNDING = 1e-5  # what a whole pool's probabilities may lack of 1. Left in, trees would split on it


@dataclass(frozen=True, eq=False)
class Scores:
    """A ranking of items for each query.

    pairs:   query, item, score (raw), probability, rescored (by this stage), and any more numbers that the
             stage passes on. By query, then best first
    outputs: indexed by query. `rest` is the probability outside the listed items; a stage may add more,
             such as a `position`
    query_vectors, item_vectors: indexed by key, where the stage was asked to keep them
    """

    pairs: pd.DataFrame
    outputs: pd.DataFrame
    query_vectors: pd.DataFrame | None = None
    item_vectors: pd.DataFrame | None = None

    @classmethod
    def listed(cls, pairs: pd.DataFrame | Mapping[str, Any], rows: Any = slice(None)) -> Self:
        """From these rows of the pairs, which put them in order."""
        columns = {name: np.asarray(values, PAIR_TYPES.get(name))[rows] for name, values in pairs.items()}
        if not (np.isfinite(columns["score"]).all() and np.isfinite(columns["probability"]).all()):
            raise UserError(
                "a score came out as NaN or infinite. The likely cause is fp16 overflow "
                "(set runtime.precision=bf16 or fp32) or training that diverged (lower train.rate)."
            )
        segments = Segments(columns["query"])
        rest = (1 - segments.sum(columns["probability"])).astype(np.float32)
        rest[rest < ROUNDING] = 0
        return cls(pd.DataFrame(columns), pd.DataFrame({"rest": rest}, index=pd.Index(segments.keys, name="query")))

    @classmethod
    def ranked(cls, query: Any, item: Any, score: Any, probability: Any) -> Self:
        """From pairs in any order. The highest score comes first, and ties go to the lower item key."""
        columns = {"query": query, "item": item, "score": score, "probability": probability}
        order = np.lexsort((item, -np.asarray(score), query))
        return cls.listed(columns | {"rescored": np.ones(len(order), bool)}, order)

    @classmethod
    def empty(cls) -> Self:
        return cls.ranked([], [], [], [])

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Join the scores of different queries."""
        parts = [part for part in parts if len(part.pairs)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        pairs = pd.concat([part.pairs for part in parts]).sort_values("query", kind="stable", ignore_index=True)
        indexed = {}
        for name in parts[0].tables().keys() - {"pairs"}:
            table = pd.concat([getattr(part, name) for part in parts])
            indexed[name] = table[~table.index.duplicated()].sort_index()
        return cls(pairs, **indexed)

    @cached_property
    def segments(self) -> Segments:
        return Segments(self.pairs["query"].to_numpy())

    @cached_property
    def ranks(self) -> Array:
        """Each pair's rank for its query, from 1."""
        return self.segments.places() + 1

    @cached_property
    def log_probabilities(self) -> Array:
        return np.asarray(np.log(self.pairs["probability"].to_numpy().clip(SMALLEST_PROBABILITY)))

    @cached_property
    def _pair_index(self) -> pd.Index:
        return pd.Index(pair_keys(self.pairs["query"], self.pairs["item"]))

    def find(self, queries: Any, items: Any) -> Array:
        """The row of each of these pairs, or -1 where it isn't listed."""
        return np.asarray(self._pair_index.get_indexer(pair_keys(queries, items)))

    def rows_of(self, query: int) -> slice:
        nth = self.segments.keys.searchsorted(np.int32(query))
        return slice(self.segments.starts[nth], self.segments.starts[nth] + self.segments.sizes[nth])

    def vectors(self, side: Side, keys: Any) -> Array:
        table = self.query_vectors if side == "query" else self.item_vectors
        assert table is not None, "the stage graph checks that vectors are kept"
        index = table.index.to_numpy()
        return np.asarray(table.to_numpy()[index.searchsorted(np.asarray(keys, index.dtype))], np.float32)

    def with_outputs(self, outputs: pd.DataFrame) -> Self:
        return replace(self, outputs=self.outputs.assign(**outputs.astype(np.float32)))

    def top(self, depth: int | None) -> Self:
        if depth is None or self.segments.sizes.max(initial=0) <= depth:
            return self
        kept = self.listed(self.pairs, self.ranks <= depth)
        return replace(self, pairs=kept.pairs, outputs=self.outputs.assign(rest=kept.outputs["rest"]))

    def select(self, queries: Any) -> Self:
        pairs = self.pairs[self.pairs["query"].isin(queries)].reset_index(drop=True)
        return replace(self, pairs=pairs, outputs=self.outputs[self.outputs.index.isin(queries)])

    def passed_on(self) -> Self:
        """As a reranker gives them when it has rescored nothing."""
        pairs = self.pairs[list(PAIR_TYPES)].assign(rescored=False)
        return type(self)(pairs, self.outputs.filter(["rest", "position"]))

    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: table for name in self.__dataclass_fields__ if (table := getattr(self, name)) is not None}

    def write(self, folder: Path, shard: int) -> None:
        """Write one shard. Its pairs go last, so that their file shows the shard to be whole."""
        for name, table in reversed(self.tables().items()):
            with replacing(shard_file(folder / name, shard)) as temporary:
                table.rename(columns=str).to_parquet(temporary, index=name != "pairs")

    @classmethod
    def read(cls, folder: Path, shard: int) -> Self:
        files = {name: shard_file(folder / name, shard) for name in cls.__dataclass_fields__}
        tables = {name: pd.read_parquet(file) for name, file in files.items() if file.exists()}
        # As one block, a table of vectors gives up its array without a copy.
        vectors = {
            name: pd.DataFrame(table.to_numpy(), table.index) for name, table in tables.items() if "vectors" in name
        }
        return cls(**tables | vectors)


def shard_file(folder: Path, shard: int) -> Path:
    return folder / f"{shard:05}.parquet"
