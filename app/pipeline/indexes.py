"""A retriever's vectors of the catalogue, which a run saves so that predicting has only the queries to encode."""

from functools import partial
from pathlib import Path

from rankstack.core.files import digest
from rankstack.pipeline.cascade import Fitted
from rankstack.pipeline.datasets import TEST, Part
from rankstack.pipeline.fit import Fitting

INDEX = "index"


def build_indexes(fitting: Fitting, name: str, test: Part | None) -> list[Path]:
    """For each of the stage's final models, a folder of files to add to its own. Empty if it searches no catalogue."""
    stage, scoring, example = (
        fitting.graph.applied[name].view(for_training=False),
        fitting.scoring,
        fitting.data.example,
    )
    if not (name in fitting.graph.rankers and stage.backbone and not stage.inputs and example.shared):
        return []
    part = test or Part.of(TEST, example.select(example.sample(1)).without_labels())

    def build(fitted: Fitted, result: Path, _: Path) -> None:
        data = scoring.inputs(name, part)(0).data
        scoring.load(stage, fitted).save_catalogue_work(data, result)

    folders, keys = [], scoring.keys(name, part, for_training=False)
    for number, fitted in enumerate(fitting.final_models(name)):
        if test:  # which leaves this model loaded, with the vectors in its memory
            scoring.model_outputs(name, test, False, number)
        folders.append(fitting.cache.get(digest(INDEX, keys[number]), name, INDEX, partial(build, fitted)))
    return folders
