"""Times a few real steps of each stage on a small sample, and projects them to the whole run."""

import time

from rankstack.pipeline.cache import Cache
from rankstack.pipeline.datasets import TrainingData
from rankstack.pipeline.fit import Fitting
from rankstack.pipeline.time_estimates import final_training
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import error_context

QUERIES_A_PART = 48


def probe_stages(whole: Fitting) -> dict[str, dict[str, float]]:
    """By stage: the projected seconds of `training` and `scoring`, and of scoring `1,000 queries`.

    One process is timed, and more are taken to divide the time. GBDTs are left out: a sample says nothing about them.
    """
    recipe, found = whole.graph.recipe, {}
    update = {
        "stages": {name: each.model_copy(update={"folds": None}) for name, each in recipe.stages.items()},
        "split": recipe.split.model_copy(update={"holdout": True}),
        "runtime": recipe.runtime.model_copy(update={"processes": 1, "machines": 1, "trackers": []}),
    }
    graph = Graph(recipe.model_copy(update=update))
    test = whole.data.read_test()
    with Cache.temporary() as cache:
        projections: dict[str, float] = {}
        sample = Fitting(graph, whole.data.sampled(QUERIES_A_PART), cache, projections)
        with sample.scoring:
            for name in graph.order:
                if not any(each in graph.fusions for each in graph.cascade(name)):
                    found[name] = {"training": _training_seconds(name, whole, sample, projections)}
                    if name in graph.applied:
                        once, each = _scoring_seconds(name, sample)
                        each /= recipe.runtime.process_count if graph.stages[name].backbone else 1
                        scored = _queries_scored(name, whole, len(test.data.queries) if test else 0)
                        found[name] |= {
                            "scoring": once * len(whole.fold_models(name)) + each * scored,
                            "1,000 queries": 1000 * each,
                        }
    return found


def _training_seconds(name: str, whole: Fitting, sample: Fitting, projections: dict[str, float]) -> float:
    stage, model = whole.graph.stages[name], sample.model(name, (0,))
    model.folder()
    models = len(whole.fold_models(name)) + final_training(whole.folds, name)
    seconds = sample.cache.uses[model.key].seconds
    if name in projections:
        seconds = projections[name] / (whole.graph.recipe.runtime.trainer_count if stage.distributes else 1)
    elif name not in whole.graph.row_makers:
        return seconds * models
    return seconds * models * _rows(name, whole.data, whole.graph) / max(_rows(name, sample.data, sample.graph), 1)


def _rows(name: str, data: TrainingData, graph: Graph) -> int:
    """Generated rows are taken to grow with the real ones."""
    sets = graph.stages[name].training_sets
    parts = [part for each in sets for part in ([data.sets[each]] if each in data.sets else data.folds[1:])]
    return sum(len(part.data.queries) for part in parts)


def _scoring_seconds(name: str, sample: Fitting) -> tuple[float, float]:
    """What a model spends once, such as on a catalogue, and what on each query."""
    graph, scoring = sample.graph, sample.scoring
    first, second = (scoring.inputs(name, part)(0).without_labels() for part in sample.data.folds[:2])
    model = scoring.load(graph.applied[name].view(for_training=False), sample.model(name, (0,)))
    seconds = []
    for shard in (first, second):
        started = time.perf_counter()
        with error_context(f"stages.{name}"):
            model(shard)
        seconds.append(time.perf_counter() - started)
    each = seconds[1] / len(second.data.queries)
    return max(seconds[0] - each * len(first.data.queries), 0), each


def _queries_scored(name: str, whole: Fitting, test_queries: int) -> int:
    graph, data = whole.graph, whole.data
    readers = [each for each in graph.order if name in graph.fit_reads(each) and each not in graph.fusions]
    validated = sum(len(part.data.queries) for part in whole.validated)
    everything = sum(len(part.data.queries) for part in (*data.folds, *data.sets.values()))
    tested = test_queries * len(whole.final_models(name)) * (name in graph.predictors)
    return (everything if readers else validated) + tested
