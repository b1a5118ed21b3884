"""Works out what a variant would have made of the validation queries, from the run's saved scores.

A blend or a GBDT runs again. A reranker's scores are looked up, since they don't depend on its depth or its gate.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd

from rankstack.artifacts.saved_run import SavedRun
from rankstack.artifacts.submission import from_id_columns
from rankstack.core.arrays import Array
from rankstack.core.errors import UserError
from rankstack.core.scores import Scores
from rankstack.core.shard import Shard
from rankstack.pipeline.cascade import Combiner
from rankstack.pipeline.combinations import cross_validated
from rankstack.recipes.external_sets import with_item_text
from rankstack.recipes.graph import Graph
from rankstack.stages.base import Stage
from rankstack.stages.common.combination import Rankings
from rankstack.stages.common.shortlist import merge, shortlist
from rankstack.tuning.variants import Variant

MOST_QUERIES = 10_000
MOST_UNSCORED = 0.05  # the share of a reranker's candidates that may be new to it. They count as passed on
RANKINGS_HELD = 32


class UnknownScoresError(Exception):
    """The variant needs scores that the run didn't compute."""


class Replay:
    def __init__(self, saved: SavedRun, graph: Graph) -> None:
        self.saved, self.graph, self.task = saved, graph, graph.recipe.plugin
        self.scores = lru_cache(RANKINGS_HELD)(self._scores)
        self.recorded, self._combiner = cache(self._recorded), cache(self._cross_validated)
        submitted = saved.manifest["submitted"]
        validated = pd.read_parquet(saved.verify(f"scores/{submitted}/validation"), columns=["query_id"])["query_id"]
        data = with_item_text(self.task.read_train(graph.recipe.data_path), saved.item_text()).labelled()
        data = data.select(data.queries["id"].isin(validated))
        if len(data.queries) != validated.nunique():
            raise self._other_data()
        self.data = data.select(data.sample(MOST_QUERIES))
        self.units = self.measure(Variant(submitted)).join(self.data.queries[["id", "group"]])
        known = pd.read_parquet(saved.verify(f"validation/{submitted}.parquet")).set_index("id")["value"]
        if not np.allclose(self.units["value"], known.reindex(self.units["id"]), atol=1e-4):
            raise self._other_data()

    def measure(self, variant: Variant) -> pd.DataFrame:
        return self.task.measure(self.data, self.scores(variant))[["value", "weight"]]

    def confidences(self, name: str) -> Array:
        scores = self.recorded(name)
        return scores.segments.max(scores.pairs["probability"].to_numpy())

    def _recorded(self, name: str) -> Scores:
        wanted = [("query_id", "in", list(self.data.queries["id"]))]
        table = pd.read_parquet(self.saved.verify(f"scores/{name}/validation"), filters=wanted)
        if (scores := from_id_columns(table, self.data)) is None:
            raise self._other_data()
        return scores

    def _scores(self, variant: Variant) -> Scores:
        name = variant.submit
        if not variant.changes:
            return self.recorded(name)
        stage = variant.graph(self.graph).rankers[name].view(for_training=False)
        has_other_inputs = any(change.stage != name for change in variant.changes)
        rankings = self._rankings(stage, lambda each: self.scores(variant.up_to(each, self.graph)), has_other_inputs)
        return self._combiner(name)(rankings) if stage.weighs else rankings.own

    def _cross_validated(self, name: str) -> Combiner:
        """The run's own weights were learnt from all these rows, and so would flatter them."""
        stage = self.graph.rankers[name].view(for_training=False)
        return cross_validated([self._rankings(stage, self.recorded, False)], self.data.queries["group"])

    def _rankings(self, stage: Stage[Any], scores_of: Callable[[str], Scores], has_other_inputs: bool) -> Rankings:
        name, inputs = stage.name, {each: scores_of(each) for each in stage.inputs}
        reads_only_scores = set(self.graph.reads(name)) <= self.graph.rankers.keys()
        if stage.is_replayable and reads_only_scores:
            model: Any = stage.load(self.saved.final_models(name)[0].folder(), self.graph.recipe.runtime)
            own = model(Shard(self.data.without_labels(), inputs, fold=0, is_training=True))
        elif name in self.graph.rerankers and not stage.is_replayable:
            is_exact = self.graph.rerankers[name].score_scope == "pair" or not has_other_inputs
            own = _looked_up(
                self.recorded(name), inputs[stage.inputs[0]], partial(shortlist, config=stage.config), is_exact
            )
        else:
            raise UnknownScoresError
        weighed = {each: own if each == name else inputs[each] for each in stage.weighs}
        return Rankings(self.data, own, weighed, corrects_input=name in weighed)

    def _other_data(self) -> UserError:
        return UserError(f"{self.graph.recipe.data} is not the data that the run validated on. Give that as data=DIR.")


def _looked_up(recorded: Scores, earlier: Scores, choose: Callable[[Scores], Array], is_exact: bool) -> Scores:
    """What a reranker would make of this input, before its scores are combined with the input's."""
    asked = earlier.pairs[choose(earlier)]
    if asked.empty:
        return earlier.passed_on()
    rows = recorded.find(asked["query"], asked["item"])
    known = (rows >= 0) & recorded.pairs["rescored"].to_numpy()[rows]
    if not is_exact or known.mean() < 1 - MOST_UNSCORED:
        raise UnknownScoresError
    rescored = recorded.pairs.iloc[rows[known]]
    return merge(earlier, rescored, recorded.outputs.drop(columns="rest").loc[rescored["query"].unique()])
