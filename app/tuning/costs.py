"""How long `predict` would take with each variant of a run.

The run has measured each stage's seconds for its validation queries. A rehearsal on a few queries, in a new process,
adds what that leaves out: starting, loading, and the part of a reranker's time that doesn't grow with its depth.
"""

import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rankstack.artifacts.saved_run import SavedRun
from rankstack.core.data import RankingSet
from rankstack.core.scores import Scores
from rankstack.distributed.child import Child
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.datasets import TEST, Part, read_test
from rankstack.pipeline.score import Scoring
from rankstack.recipes.loader import Values
from rankstack.tuning.replay import Replay
from rankstack.tuning.variants import Change, Variant

REHEARSED_QUERIES = 64


class Rehearsed(NamedTuple):
    loading: float
    scoring: float
    queries: int


class Costs:
    def __init__(self, replay: Replay, overrides: Values, queries: int) -> None:
        """For this many `queries`. `overrides` are those that open the run."""
        self.replay, self.queries, self.metrics = replay, queries, replay.saved.metrics()
        sample = replay.data.select(replay.data.sample(REHEARSED_QUERIES)).without_labels()
        started = time.monotonic()
        with closing(Child()) as child:
            child.start(_rehearse, replay.saved.folder, overrides, sample)
            self._rehearsed: dict[str, Rehearsed] = child.result()
            self._starting = (
                time.monotonic() - started - sum(each.loading + each.scoring for each in self._rehearsed.values())
            )

    def seconds(self, variant: Variant) -> float:
        cascade = variant.graph(self.replay.graph).cascade(variant.submit)
        return self._starting + sum(self._stage_seconds(name, variant) for name in cascade)

    def _stage_seconds(self, name: str, variant: Variant) -> float:
        graph, rehearsed = self.replay.graph, self._rehearsed[name]
        a_query = (self.metrics["stages"][name]["scoring_seconds"] or 0) / self.metrics["queries"]
        seconds: float = a_query * self.queries * len(self.replay.saved.final_models(name))
        if name not in graph.rerankers or graph.rerankers[name].is_replayable:
            return rehearsed.loading + seconds
        queries, pairs = self._rescored(self.replay.scores(variant.up_to(name, graph)))
        if not queries:
            return 0
        all_queries, all_pairs = self._rescored(self.replay.recorded(name))
        # Time is taken to be linear in the depth, through the rehearsal's at depth 1 and the run's at its own.
        by_query = 1.0
        if graph.rerankers[name].score_scope == "pair" and all_pairs > all_queries:
            at_depth_1 = rehearsed.scoring / rehearsed.queries * all_pairs / max(seconds, 1e-9)
            by_query = float(np.clip((at_depth_1 - 1) * all_queries / (all_pairs - all_queries), 0, 1))
        return rehearsed.loading + seconds * (by_query * queries / all_queries + (1 - by_query) * pairs / all_pairs)

    def _rescored(self, scores: Scores) -> tuple[float, float]:
        """How many queries, and how many pairs, that would be among the queries to predict for."""
        counts, scale = scores.segments.sum(scores.pairs["rescored"].to_numpy()), self.queries / len(scores.outputs)
        return scale * np.count_nonzero(counts), scale * counts.sum()


def _rehearse(folder: Path, overrides: Values, sample: RankingSet) -> dict[str, Rehearsed]:
    saved = SavedRun(folder)
    graph = saved.open(overrides)
    task, source = graph.recipe.plugin, graph.recipe.data_path
    if task.has_test(source):  # reading it is part of the time
        test = read_test(task, source, saved.item_text()).data
        if any(stage.test_fingerprint() for stage in graph.applied.values()):  # imported scores cover no other queries
            sample = test.select(test.sample(REHEARSED_QUERIES))
    by_pair = [name for name, stage in graph.rerankers.items() if stage.score_scope == "pair"]
    shallow = tuple(Change(name, key, 1) for name in by_pair for key in ("depth", "gate"))
    graph, part = Variant(graph.predictors[-1], shallow).graph(graph), Part.of(TEST, sample)
    with Cache.temporary() as cache, Scoring(graph, cache, saved) as scoring:
        for name in saved.manifest["models"]:
            saved.verify(f"models/{name}")
            scoring.outputs(name, part)
    loading = {
        name: sum(use.loading_seconds for use in cache.uses.values() if use.stage == name) for name in cache.seconds()
    }
    return {
        name: Rehearsed(loading[name], seconds - loading[name], len(sample.queries))
        for name, seconds in cache.seconds().items()
    }
