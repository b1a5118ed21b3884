"""What metrics.json says of a run: each stage's quality and cost."""

import math
from pathlib import Path
from typing import Any

from safetensors import safe_open

from rankstack.backbones.memory import Shape
from rankstack.core.data import table_digest
from rankstack.core.files import digest, read_json
from rankstack.core.settings import Affects
from rankstack.pipeline.datasets import TEST, Part
from rankstack.pipeline.fit import TRAINING, Fitting
from rankstack.pipeline.validate import Validation
from rankstack.stages.base import REPORT, BaseStage


def run_metrics(
    fitting: Fitting, test: Part | None, validations: dict[str, Validation], submitted: str
) -> dict[str, Any]:
    graph, recipe = fitting.graph, fitting.graph.recipe
    parts = fitting.validated
    stages, applied = {}, {each for name in validations for each in graph.cascade(name)}
    weighing = {name for name in validations if graph.rankers[name].weighs}
    for name in graph.order:
        # Looking at a model also counts its time, where only its cached scores were needed.
        folders = [model.folder() for model in fitting.fold_models(name) if fitting.cache.has(model.key)]
        reports = [read_json(folder / REPORT) for folder in folders if (folder / REPORT).is_file()]
        uses = [use for use in fitting.cache.uses.values() if use.stage == name]
        stages[name] = {
            "kind": graph.stages[name].config.kind,
            **(validations[name].figures(recipe.unseen_share) if name in validations else {}),
            **({"reports": reports} if reports else {}),
            **({"weights": fitting.combinations.final(name).weights} if name in weighing else {}),
            "cascade": graph.cascade(name),
            "trained_for_it": graph.upstream(name),
            "seconds": sum(use.seconds for use in uses),
            "training_seconds": sum(use.seconds for use in uses if use.purpose == TRAINING),
            "test_seconds": sum(use.seconds for use in uses if use.purpose == TEST),
            "scoring_seconds": _scoring_seconds(fitting, name, parts) if name in applied else None,
            "peak_bytes": max((use.peak_bytes for use in uses), default=0),
            "parameters": _parameters(graph.stages[name], folders[0]) if folders else None,
            "trained": any(use.computed for use in uses if use.purpose == TRAINING),
            "cached": not any(use.computed for use in uses),
        }
    return {
        "task": recipe.task["name"],
        "metric": recipe.plugin.metric,
        "folds": fitting.folds.validated if validations else [],
        "queries": sum(len(part.data.queries) for part in parts),
        "test_queries": len(test.data.queries) if test else 0,
        "test_queries_trained_on": fitting.data.count_trained_on(test) if test else 0,
        "keys": {
            "split": digest([_identity(part) for part in parts]),
            "task": digest(recipe.plugin.config.affecting(Affects.MODEL)),
            "text": fitting.data.text_key,
        },
        "submitted": submitted,
        "not_validated": {
            name: graph.stages[name].config.final
            for name in graph.cascade(submitted)
            if graph.stages[name].backbone and fitting.folds.final_is_new(name)
        },
        "stages": stages,
    }


def _scoring_seconds(fitting: Fitting, name: str, parts: list[Part]) -> float:
    """For the validation queries, once the model is loaded."""
    uses = []
    for part in parts:
        fitting.scoring.outputs(name, part)
        uses += [fitting.cache.uses[key] for key in fitting.scoring.keys(name, part, for_training=False)]
    return sum(use.seconds - use.loading_seconds for use in uses)


def _parameters(stage: BaseStage[Any], folder: Path) -> int:
    count = 0
    for path in folder.rglob("*.safetensors"):
        with safe_open(path, "numpy") as weights:
            count += sum(math.prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
    checkpoint = stage.checkpoint(folder)
    return count + (Shape(checkpoint).parameters if checkpoint and not checkpoint.has_own_weights else 0)


def _identity(part: Part) -> object:
    """Which queries a fold validates, among which items and against which labels."""
    return part.label_key, table_digest(part.data.queries[["id", "group"]]), table_digest(part.data.items[["id"]])
