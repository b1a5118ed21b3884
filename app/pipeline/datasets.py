"""The data of a run, in the parts that are scored and cached one by one: folds, external sets and the test."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from rankstack.core.arrays import Array
from rankstack.core.data import SIDES, RankingSet, Side, table_digest
from rankstack.core.errors import UserError
from rankstack.core.files import digest
from rankstack.core.progress import say
from rankstack.core.task import Task
from rankstack.core.templates import Template
from rankstack.pipeline.duplicates import find_duplicates
from rankstack.recipes import external_sets
from rankstack.recipes.graph import Graph
from rankstack.recipes.model_versions import pin_models
from rankstack.recipes.schema import error_context
from rankstack.stages.base import ROWS, TRAIN
from rankstack.trainers.folds import assign_folds, first_groups, read_folds

TEST = "test"
KEYS_A_SET, MOST_SETS = 2**25, 63  # sets that train together need int32 keys that don't clash


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    key: str  # names all but its labels
    label_key: str
    load: Callable[[], RankingSet]
    fold: int | None = None
    is_training: bool = False  # all but the test set
    blind_to: int | None = None  # score it with the models that left out this fold, in place of its own
    also_blind_to: int | None = None  # score it with models that left out this fold and its own, where that is cheap
    uncombined: bool = False  # leave each stage's own scores as they are, since weights are learnt on validation rows

    @classmethod
    def of(cls, name: str, data: RankingSet, fold: int | None = None, is_training: bool = False) -> Self:
        is_training = is_training or fold is not None
        return cls(name, digest(data.digest, fold), table_digest(data.labels), lambda: data, fold, is_training)

    @cached_property
    def data(self) -> RankingSet:
        return self.load()

    @cached_property
    def shards(self) -> list[RankingSet]:
        return self.data.shards()


def read_test(task: Task[Any], path: Path, item_text: dict[str, pd.Series]) -> Part:
    part = Part.of(TEST, external_sets.with_item_text(task.read_test(path), item_text))
    if not part.shards:
        raise UserError(f"{path}: the test set has no rows.")
    return part


class TrainingData:
    """Where the data has no labels, every fold is empty, and `graph` has the stages as they then run."""

    def __init__(self, graph: Graph) -> None:
        everything = graph.recipe.plugin.read_train(graph.recipe.data_path)
        self.has_labels = len(everything.labels) > 0
        self.graph = graph = graph if self.has_labels else graph.without_labels()
        self.recipe = recipe = graph.recipe
        self.extra = recipe.extra or Path()
        self.item_text = {}
        for field, config in recipe.item_text.items():
            with error_context(f"item_text.{field}"):
                self.item_text[field] = external_sets.read_item_text(config, self.extra, everything.items["id"])
        self.text_key = everything.digest
        everything = external_sets.with_item_text(everything, self.item_text)
        for field, texts in self.item_text.items():
            if not texts.index.isin(everything.items["id"]).any():
                raise UserError(f"item_text.{field}: none of the file's ids is an item's. Check its id column.")

        train = everything.labelled()
        self.trial_share = min((recipe.limit or np.inf) / max(train.queries["group"].nunique(), 1), 1)
        if recipe.limit:
            train = train.select(first_groups(train.queries["group"], recipe.limit))
        folds = pd.Series(self._assign_folds(everything, train), train.queries.index)
        graph.check_data(everything, folds)
        self.folds = [Part.of(f"fold {n}", train.select(folds == n), n) for n in range(recipe.split.folds)]
        self.example = self.folds[0].data if self.has_labels else everything  # shows the fields and any catalogue

        used = {name for stage in graph.order for name in graph.stages[stage].training_sets}
        self._offsets = _offsets([*recipe.sets, *graph.row_makers])
        self._fold_of_id = _folds_by_id(everything, folds) if used - {TRAIN} else pd.Series()
        self._content = _content_fields(graph, train)
        self._generated: dict[tuple[str, str], Part] = {}
        self.sets = {}
        for name in sorted(used & recipe.sets.keys()):
            with error_context(f"sets.{name}"):
                rows = external_sets.read_set(name, recipe.sets[name], self.extra, recipe.plugin, everything)
                rows = self._added(name, external_sets.with_item_text(rows, self.item_text))
                self.sets[name] = Part.of(f"set {name}", rows, is_training=True)
        self.sets_with_duplicates = {name for name, part in self.sets.items() if "source_folds" in part.data.queries}

    @classmethod
    def ready_to_train(cls, graph: Graph) -> Self:
        """With the models of its `graph` pinned. It refuses a machine that lacks any of what the run needs."""
        graph.recipe.runtime.check_machine()
        graph, problems = pin_models(graph)
        if problems:
            raise problems[0]
        return cls(graph)

    def read_test(self) -> Part | None:
        task, path = self.recipe.plugin, self.recipe.data_path
        return read_test(task, path, self.item_text) if task.has_test(path) else None

    def count_trained_on(self, test: Part) -> int:
        """How many test queries are labelled training queries too: by their text, and in a pool of their own its id."""
        if not (fields := [name for name in self._content["query"] if name in test.data.queries]):
            return 0

        def content(data: RankingSet) -> pd.Series:
            texts = data.queries[fields if data.shared else [*fields, "siblings_id"]]
            plain = {name: text.str.casefold().str.replace(r"\s+", "", regex=True) for name, text in texts.items()}
            return pd.util.hash_pandas_object(pd.DataFrame(plain), index=False)

        return int(content(test.data).isin(pd.concat(content(part.data) for part in self.folds)).sum())

    def sampled(self, count: int) -> Self:
        """With about this many queries in each part."""

        def cut(part: Part) -> Part:
            return Part.of(part.name, part.data.select(part.data.sample(count)), part.fold, part.is_training)

        sample = copy.copy(self)
        if not self.has_labels:  # then any queries will do, since nothing trains
            sample.folds = [cut(Part.of(part.name, self.example, part.fold)) for part in self.folds]
            return sample
        sample.folds, sample.sets = list(map(cut, self.folds)), {name: cut(part) for name, part in self.sets.items()}
        sample.trial_share *= len(sample.folds[0].data.queries) / len(self.folds[0].data.queries)
        return sample

    def generated(self, name: str, key: str, folder: Callable[[], Path]) -> Part:
        """The rows that a stage makes, which need not exist yet."""

        def load() -> RankingSet:
            rows = pd.read_parquet(folder() / ROWS)
            return self._added(name, external_sets.as_training_set(name, rows, self.folds[0].data))

        # Which of them are duplicates depends on every fold's text.
        rows_key = digest(key, self._offsets[name], [part.key for part in self.folds], self._content)
        return self._generated.setdefault(
            (name, rows_key), Part(f"set {name}", rows_key, key, cache(load), is_training=True)
        )

    def _assign_folds(self, everything: RankingSet, train: RankingSet) -> Array:
        split = self.recipe.split
        if not self.has_labels:
            return np.empty(0, np.int32)
        if split.file:
            return read_folds(split.file, split.folds, everything, train)
        return assign_folds(train.queries["group"], split.folds)

    def _added(self, name: str, data: RankingSet) -> RankingSet:
        """A set ready to train beside the folds, with its keys clear of theirs.

        Its `source_folds` are those of the real queries that each row repeats or was made from, joined by spaces.
        """
        queries, duplicates = data.queries.copy(), self._duplicates(name, data)
        # A copy joins its original's group, so that neither is shown to the other as an example.
        groups = duplicates["group"].groupby(level=0).first()
        queries.loc[groups.index, "group"] = groups
        if len(folds := pd.concat([duplicates["fold"], self._folds_of_sources(queries)]).dropna().astype(int)):
            joined = folds.groupby(level=0).unique().map(lambda own: " ".join(map(str, sorted(own))))
            queries["source_folds"] = joined.reindex(queries.index, fill_value="")
        return replace(data, queries=queries).shifted(self._offsets[name], self.folds[0].data)

    def _folds_of_sources(self, queries: pd.DataFrame) -> pd.Series:
        sources = queries.get("sources", pd.Series(dtype=str)).str.split().explode().dropna()
        if len(unknown := sources[~sources.isin(self._fold_of_id.index)]):
            raise UserError(f"the source {unknown.iloc[0]!r} is no training query or group of siblings.")
        return sources.map(self._fold_of_id)

    def _duplicates(self, name: str, data: RankingSet) -> pd.DataFrame:
        """The fold and the group of each training query that a row repeats, indexed by that row."""
        train = RankingSet.concat([part.data for part in self.folds])
        folds = pd.concat(pd.Series(part.fold, part.data.queries.index) for part in self.folds).sort_index()
        pairs = find_duplicates(data, train, folds.to_numpy(), self._content)
        if count := pairs["copy"].nunique():
            say(
                f"{name}: {count:,} of {len(data.queries):,} rows repeat training queries, "
                "and stay out of the folds that validate those"
            )
        originals = train.queries[["group"]].assign(fold=folds).iloc[pairs["original"].astype(int)]
        return originals.set_axis(data.queries.index[pairs["copy"].astype(int)])


def _content_fields(graph: Graph, data: RankingSet) -> dict[Side, list[str]]:
    """The text fields that the task's wording or a stage reads. Others may be ids, which a copy needn't keep."""
    templates = [Template(graph.recipe.plugin.wording[side], side) for side in SIDES]
    templates += [template for name in graph.order for template, _ in graph.stages[name].fit_templates()]
    read = {slot.field for template in templates for slot in template.slots}
    return {
        side: [field for field in data.fields(side) if field in read and field not in data.numbers(side)]
        for side in SIDES
    }


def _offsets(names: list[str]) -> dict[str, int]:
    """Where each set's keys start. It follows from the name, so that adding a set retrains nothing else."""
    if len(names) > MOST_SETS:
        raise UserError(f"a recipe can have {MOST_SETS} external and generated sets at most.")
    slots: dict[str, int] = {}
    for name in names:
        tries = (1 + int(digest(name, nth), 16) % MOST_SETS for nth in count())
        slots[name] = next(slot for slot in tries if slot not in slots.values())
    return {name: slot * KEYS_A_SET for name, slot in slots.items()}


def _folds_by_id(data: RankingSet, folds: pd.Series) -> pd.Series:
    """The fold of every query and group of siblings, labelled or not. NaN where its group has none."""
    queries = data.queries
    fold = folds.reindex(queries.index)
    for kin in ("siblings", "group"):  # a user's own folds may divide a group
        fold = fold.fillna(queries[kin].map(folds.groupby(queries[kin]).first()))
    by_id = pd.concat([fold.set_axis(queries["id"]), fold.set_axis(queries["siblings_id"])])
    return by_id[~by_id.index.duplicated()]
