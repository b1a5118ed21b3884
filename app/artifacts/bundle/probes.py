"""A few queries and what each model made of them at export, to tell a wrong model or a broken kernel elsewhere."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from rankstack.artifacts.saved_run import SavedRun
from rankstack.backbones.memory import place
from rankstack.core.data import RankingSet
from rankstack.core.fields import Field
from rankstack.core.files import read_json, write_json
from rankstack.core.progress import say
from rankstack.core.scores import Scores
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.cascade import Outputs
from rankstack.pipeline.datasets import Part
from rankstack.pipeline.score import Scoring
from rankstack.recipes.graph import Graph

FOLDER, KIND = "probes", "set.json"
TABLES = ("queries", "items", "labels")
QUERIES, ITEMS = 8, 32
LEAST_CORRELATION, LEAST_CORRELATION_IN_4_BITS = 0.95, 0.8
LEAST_SHARED_WORDS = 0.2  # rounding alone can send a text another way, so this tells only nonsense
FLOAT32_ROUNDING = 1e-5


@dataclass(frozen=True)
class Agreement:
    measure: str
    value: float
    least: float

    @property
    def holds(self) -> bool:
        return self.value >= self.least


def write(bundle: SavedRun, data: RankingSet) -> None:
    """`data` has labelled training queries. Models read `train_depth` items, so no later `depth` or `gate` matters."""
    graph, folder, part = bundle.open({}), bundle.folder / FOLDER, Part.of(FOLDER, _few(data))
    say(f"scoring {len(part.data.queries)} queries as probes")
    write_json(folder / KIND, {"ordered": data.ordered, "shared": data.shared})
    for name in TABLES:
        getattr(part.data, name).to_parquet(folder / f"{name}.parquet")
    with Cache.temporary() as cache, Scoring(graph, cache, bundle) as scoring:
        for name in _probed(graph):
            scoring.own_outputs(name, part, for_training=True)(0).write(folder / "expected" / name, 0)
            for read in graph.reads(name):
                scoring.outputs(read, part, for_training=True)(0).write(folder / "inputs" / read, 0)


def score(bundle: SavedRun, graph: Graph) -> dict[str, Agreement]:
    """By stage, how well its outputs here agree with those at export."""
    folder = bundle.verify(FOLDER)
    tables = {name: pd.read_parquet(folder / f"{name}.parquet") for name in TABLES}
    part, agreements = Part.of(FOLDER, RankingSet(**tables, **read_json(folder / KIND))), {}
    with Cache.temporary() as cache, _OnSavedInputs(graph, cache, bundle, folder / "inputs") as scoring:
        for name in _probed(graph):
            expected = graph.applied[name].output.read(folder / "expected" / name, 0)
            found = scoring.own_outputs(name, part, for_training=True)(0)
            if isinstance(expected, Field):
                agreements[name] = Agreement("shared words", shared_words(expected, found), LEAST_SHARED_WORDS)
            else:
                checkpoint = graph.stages[name].checkpoint(bundle.final_models(name)[0].folder())
                is_rounded = checkpoint and place(checkpoint, graph.recipe.runtime).quantize
                least = LEAST_CORRELATION_IN_4_BITS if is_rounded else LEAST_CORRELATION
                agreements[name] = Agreement("correlation", correlation(expected, found), least)
    return agreements


def correlation(expected: Scores, found: Scores) -> float:
    """Of the scores that the stage itself gave, less each query's mean, which a ranking doesn't depend on."""
    before, after = (
        each.pairs[each.pairs["rescored"]].set_index(["query", "item"])["score"] for each in (expected, found)
    )
    both = pd.concat([before, after], axis=1, join="inner").astype(float)
    if len(both) < len(before) / 2:  # a shallow retriever that lists other items
        return 0.0
    old, new = (both - both.groupby(level="query").transform("mean")).to_numpy().T
    if np.allclose(old, new, rtol=0, atol=FLOAT32_ROUNDING):  # ties have no correlation
        return 1.0
    return float(old @ new / (np.linalg.norm(old) * np.linalg.norm(new) or np.inf))


def shared_words(expected: Field, found: Field) -> float:
    """The Dice coefficient of each pair of texts, pooled."""
    pairs = [(Counter(old.split()), Counter(found.texts[key].split())) for key, old in expected.texts.items()]
    words = sum((old + new).total() for old, new in pairs)
    return 2 * sum((old & new).total() for old, new in pairs) / words if words else 1.0


class _OnSavedInputs(Scoring):
    """Each stage reads what it read at export, so that its scores don't move with an earlier stage's."""

    def __init__(self, graph: Graph, cache: Cache, bundle: SavedRun, inputs: Path) -> None:
        super().__init__(graph, cache, bundle)
        self._inputs = inputs

    def outputs(self, name: str, part: Part, for_training: bool = False) -> Outputs:
        return lambda number: self.graph.applied[name].output.read(self._inputs / name, number)


def _probed(graph: Graph) -> list[str]:
    return [name for name in graph.predictors if graph.stages[name].backbone]


def _few(data: RankingSet) -> RankingSet:
    """The first queries with their siblings. Of a catalogue they keep a few items, their positives first."""
    siblings = data.queries["siblings"]
    data = data.select(siblings.isin(siblings.iloc[:QUERIES]))
    if data.shared:
        keys = pd.unique(np.r_[data.labels["item"], data.items.index])[:ITEMS]
        data = replace(data, items=data.items.loc[np.sort(keys)])
    return data.without_labels()
