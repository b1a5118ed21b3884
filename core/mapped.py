"""Many shards as one, in files that are memory-mapped. Processes share its pages, and none has to hold it whole."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pyarrow import feather

from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet, joined
from rankstack.core.files import read_json, write_json
from rankstack.core.scores import Scores
from rankstack.core.shard import Shard

CONTENTS = "shard.json"
TABLES = ("queries", "items", "labels")
VECTORS = ("query_vectors", "item_vectors")


def write_mapped(shards: Callable[[], Iterator[Shard]], folder: Path) -> None:
    """As `Shard.concat` joins them, but with vectors in half precision. It goes over the shards twice."""
    sets, is_training = [], False
    outlines: dict[str, list[_Outline]] = {}
    for shard in shards():
        sets.append(shard.data)
        is_training |= shard.is_training
        for name, scores in shard.inputs.items():
            outlines.setdefault(name, []).append(_Outline.of(scores))

    folder.mkdir(parents=True)
    data = RankingSet.concat(sets)
    for table in TABLES:
        _write_table(getattr(data, table), folder / table)
    writers = {name: _ScoresWriter(own, folder / str(nth)) for nth, (name, own) in enumerate(outlines.items())}
    for shard in shards() if writers else ():
        for name, writer in writers.items():
            writer.add(shard.inputs[name])
    inputs = {name: writer.columns for name, writer in writers.items()}
    kind = {"ordered": data.ordered, "shared": data.shared}
    write_json(folder / CONTENTS, {"kind": kind, "is_training": is_training, "inputs": list(inputs.items())})


def read_mapped(folder: Path) -> Shard:
    contents = read_json(folder / CONTENTS)
    data = RankingSet(**{table: _read_table(folder / table) for table in TABLES}, **contents["kind"])
    inputs = {name: _read_scores(folder / str(nth), own) for nth, (name, own) in enumerate(contents["inputs"])}
    return Shard(data, inputs, is_training=contents["is_training"])


class _Outline(NamedTuple):
    """All of one shard's scores but their pairs and vectors, which are the bulk."""

    outputs: pd.DataFrame
    sizes: pd.Series  # each query's number of pairs
    types: dict[str, np.dtype]  # of the pairs' columns
    vectors: dict[str, tuple[Array, int]]  # each table's keys and width

    @classmethod
    def of(cls, scores: Scores) -> Self:
        tables = {name: table for name, table in scores.tables().items() if name in VECTORS}
        vectors = {name: (table.index.to_numpy(), table.shape[1]) for name, table in tables.items()}
        sizes = pd.Series(scores.segments.sizes, scores.segments.keys)
        return cls(scores.outputs, sizes, dict(scores.pairs.dtypes), vectors)


class _ScoresWriter:
    """Lays out one stage's files, and then puts each shard's rows in their places."""

    def __init__(self, outlines: Sequence[_Outline], folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        _write_table(joined([each.outputs for each in outlines]), folder / "outputs")
        sizes = pd.concat([each.sizes for each in outlines]).sort_index()
        self.starts = sizes.cumsum() - sizes
        types = {name: dtype for each in outlines for name, dtype in each.types.items()}
        self.columns = list(types)
        for nth, dtype in enumerate(types.values()):
            np.lib.format.open_memmap(folder / f"{nth}.npy", "w+", dtype, (int(sizes.sum()),))
        self.unwritten = {}  # a catalogue's vectors come with every shard, and the first are kept
        for name, (_, width) in outlines[0].vectors.items():
            keys = np.unique(np.concatenate([each.vectors[name][0] for each in outlines]))
            np.save(folder / f"{name}_keys.npy", keys)
            np.lib.format.open_memmap(folder / f"{name}.npy", "w+", np.float16, (len(keys), width))
            self.unwritten[name] = keys, np.ones(len(keys), bool)

    def add(self, scores: Scores) -> None:
        segments = scores.segments
        rows = segments.spread(self.starts.loc[segments.keys].to_numpy()) + segments.places()
        for nth, column in enumerate(self.columns):
            np.load(self.folder / f"{nth}.npy", "r+")[rows] = scores.pairs.get(column, np.nan)
        for name, (keys, unwritten) in self.unwritten.items():
            table = scores.tables()[name]
            rows = keys.searchsorted(table.index.to_numpy())
            new = unwritten[rows]
            np.load(self.folder / f"{name}.npy", "r+")[rows[new]] = table.to_numpy()[new]
            unwritten[rows] = False


def _read_scores(folder: Path, columns: list[str]) -> Scores:
    def mapped(name: object) -> Array:
        return np.asarray(np.load(folder / f"{name}.npy", "c"))

    vectors = {
        name: pd.DataFrame(mapped(name), pd.Index(mapped(f"{name}_keys")), copy=False)
        for name in VECTORS
        if (folder / f"{name}.npy").exists()
    }
    pairs = pd.DataFrame({name: mapped(nth) for nth, name in enumerate(columns)}, copy=False)
    return Scores(pairs, _read_table(folder / "outputs"), **vectors)


def _write_table(table: pd.DataFrame, path: Path) -> None:
    """Uncompressed and in one piece, so that reading it copies nothing."""
    feather.write_feather(table, path, compression="uncompressed", chunksize=max(len(table), 1))


def _read_table(path: Path) -> pd.DataFrame:
    return feather.read_table(path, memory_map=True).to_pandas(split_blocks=True)
