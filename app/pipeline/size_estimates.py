"""How large a bundle's models will be. Its wheels and GBDTs are left out."""

from collections.abc import Mapping

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.memory import Shape, adapter_rank
from rankstack.pipeline.dry_run import Counted
from rankstack.pipeline.folds import Folds
from rankstack.pipeline.stand_ins import StandIns


def bundle_bytes(counts: Mapping[str, Counted], stand_ins: StandIns, in_4_bits: bool) -> float:
    """`in_4_bits` is as under `--quantize`. Stages that share a base model share its copy."""
    graph, folds = stand_ins.graph, stand_ins.folds
    bases, total = {}, 0.0
    for name in counts.keys() & graph.predictors:
        stage, own = graph.stages[name], float(counts[name].saved_bytes)
        if counts[name].catalogue.forward.tokens:
            own += 4 * len(stand_ins.labelled.items) * stand_ins.width(name)
        if stage.backbone:
            checkpoint = Checkpoint(stage.backbone)
            shape, quantised = Shape(checkpoint), in_4_bits and checkpoint.is_causal
            own += 4 * shape.adapter_weights(adapter_rank(checkpoint, averaged_adapters(folds, name)))
            if (stage.train_config or graph.start(name)) and not stage.backbone.lora:
                own += shape.weight_bytes(2, "nf4") if quantised else 4 * shape.parameters
            else:
                stored = stored_bytes(shape)
                bases[stage.backbone.model] = min(shape.weight_bytes(2, "nf4"), stored) if quantised else stored
        total += final_models(folds, name) * own
    return total + sum(bases.values())


def stored_bytes(shape: Shape) -> float:
    """Of the pretrained checkpoint's files."""
    config = shape.checkpoint.config.model_copy(update={"quantize": None})
    dtype = shape.checkpoint.architecture.dtype
    return shape.weight_bytes(dtype.itemsize if dtype else 4, Checkpoint(config).quantization)


def final_models(folds: Folds, name: str) -> int:
    """How many of the stage's models score the test set."""
    return len(folds.final(name)) if folds.graph.stages[name].config.final == "mean_scores" else 1


def averaged_adapters(folds: Folds, name: str) -> int:
    """How many folds' adapters make up the one that scores the test set."""
    return len(folds.final(name)) if folds.graph.stages[name].config.final == "mean_adapters" else 1
