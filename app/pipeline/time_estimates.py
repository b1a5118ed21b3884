"""How long a stage takes in a run and on the hidden test, from its counted work and the runtime's stated rates."""

from dataclasses import dataclass, replace

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.memory import Shape, adapter_rank, place, recomputes
from rankstack.backbones.throughput import Throughput
from rankstack.pipeline.dry_run import Counted
from rankstack.pipeline.folds import Folds
from rankstack.pipeline.size_estimates import averaged_adapters, final_models, stored_bytes
from rankstack.pipeline.stand_ins import StandIns
from rankstack.stages.base import TRAIN

DISK_BYTES_A_SECOND = 2e8


@dataclass(frozen=True)
class Seconds:
    training: float  # of all its models
    scoring: float  # in the run, for validation and for later stages to train on
    test: float  # with loading; 0 if it serves only in training


def estimate_seconds(name: str, counted: Counted, stand_ins: StandIns, test_queries: int) -> Seconds:
    folds, graph = stand_ins.folds, stand_ins.graph
    stage, runtime = graph.stages[name], graph.recipe.runtime
    fitting = scoring = Throughput(None, runtime)
    busy, loading = 1, 0.0
    if stage.backbone:
        checkpoint, averaged = Checkpoint(stage.backbone), averaged_adapters(folds, name)
        shape, placement = Shape(checkpoint), place(checkpoint, runtime, averaged)
        quantization = "nf4" if placement.quantize else checkpoint.quantization
        scoring = Throughput(shape, runtime, quantization, adapter_rank(checkpoint, averaged))
        fitting = replace(scoring, quantization=checkpoint.quantization, rank=adapter_rank(checkpoint))
        fitting = replace(fitting, recomputing=bool(stage.train_config) and recomputes(checkpoint, runtime))
        # Split by layers, a model is taken to use one of its GPUs at a time.
        busy = runtime.process_count // (1 if stage.backbone.engine == "vllm" else placement.gpus)
        loading = stored_bytes(shape) / DISK_BYTES_A_SECOND

    # Folds mostly ask for the same generated rows, which are written once.
    models = 1 if name in graph.row_makers else len(folds.models(name))
    training = (models + final_training(folds, name)) * fitting.seconds(counted.training)

    validated = len(stand_ins.labelled.queries) * len(folds.validated) / folds.split.folds
    in_the_run = counted.a_query * validated + counted.a_training_query * _queries_read(name, stand_ins)
    on_the_test = scoring.seconds(counted.a_query * test_queries) / busy + scoring.seconds(counted.catalogue)
    return Seconds(
        training=training / (runtime.trainer_count if stage.distributes else 1),
        scoring=scoring.seconds(in_the_run) / busy + models * scoring.seconds(counted.catalogue),
        test=final_models(folds, name) * (loading + on_the_test) if name in graph.predictors else 0,
    )


def final_training(folds: Folds, name: str) -> float:
    """What the model that predicts adds, as a share of one fold's training."""
    stage = folds.graph.stages[name]
    if stage.config.final not in ("continued", "refit") or not folds.trains_per_fold(name):
        return 0
    if stage.config.final == "refit" or not (train := stage.train_config):
        return 1
    return min(2 / (folds.split.folds - 1), 1) * train.continued().epochs / train.epochs


def _queries_read(name: str, stand_ins: StandIns) -> int:
    """How many it scores for later stages to train on. Each fold's model scores an added set."""
    graph, models = stand_ins.graph, len(stand_ins.folds.models(name))
    readers = [
        graph.stages[reader]
        for reader in graph.order
        if reader not in graph.fusions and any(name in graph.cascade(each) for each in graph.fit_reads(reader))
    ]
    sets = {each for reader in readers for each in reader.training_sets}
    return sum(len(stand_ins.rows(each).queries) * (1 if each == TRAIN else models) for each in sets)
