"""Some real queries, to calibrate a quantiser on and to see how far rewritten weights move the scores."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rankstack.artifacts.saved_run import SavedRun
from rankstack.backbones.tokenizer import Tokens
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.progress import say
from rankstack.core.scores import Scores
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.datasets import Part
from rankstack.pipeline.score import Scoring
from rankstack.recipes import external_sets
from rankstack.recipes.graph import Graph
from rankstack.stages.mixing import Union

QUERIES = 256


@dataclass(frozen=True)
class Measured:
    scores: dict[str, Scores]
    prompts: dict[str, list[Tokens]]


def measure(saved: SavedRun, graph: Graph, sample: Part, with_prompts: bool = False) -> Measured:
    prompts = {}
    with Cache.temporary() as cache, Scoring(graph, cache, saved) as scoring:
        rankers = [name for name in graph.predictors if name in graph.rankers]
        # Before they are combined, which would hide the drift of a reranker that has little weight.
        scores = {name: scoring.own_outputs(name, sample, for_training=False)(0) for name in rankers}
        scoring.release()
        for name in graph.predictors:
            if with_prompts and graph.stages[name].backbone:
                with graph.loaded(name, saved.final_models(name)[0].folder()) as model:
                    prompts[name] = model.prompts(scoring.inputs(name, sample)(0))
    return Measured(scores, prompts)


def training_queries(saved: SavedRun, graph: Graph, required: bool) -> RankingSet | None:
    """From `data=`, or else from where the run found its data. A visible test set may be too small to serve."""
    recipe = graph.recipe
    recipe = recipe.model_copy(update={"data": recipe.data or Path(saved.manifest["recipe"]["data"])})
    try:
        source = recipe.data_path
    except UserError:
        if required or graph.recipe.data:
            raise UserError(f"export needs the task's data, which is not at {recipe.data}. Give data=DIR.") from None
        say("the bundle gets no probes and no item vectors, since the run's data has moved. To add them, give data=DIR")
        return None
    data = external_sets.with_item_text(recipe.plugin.read_train(source), saved.item_text())
    return data.select(data.sample(QUERIES)).shards()[0]


def drift(before: Measured, after: Measured) -> dict[str, dict[str, float]]:
    """By stage: how often a query keeps its first pick, and how much of its probability moves to other items."""
    figures = {}
    for name, old in before.scores.items():
        both = (old, after.scores[name])
        union = Union(both)
        moved = union.segments.sum(np.abs(np.diff(union.column("probability", 0))[:, 0])) / 2
        firsts = [each.pairs["item"].to_numpy()[each.segments.starts] for each in both]
        figures[name] = {
            "same first pick": float(np.mean(firsts[0] == firsts[1])),
            "mean probability moved": float(moved.mean()),
            "most moved": float(moved.max()),
        }
    return figures
