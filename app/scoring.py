"""Applies stages to parts of the data, shard by shard, through the cache."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankstack.cache import Cache
from rankstack.core.data import RankingSet
from rankstack.core.fields import Field
from rankstack.core.files import digest
from rankstack.core.progress import progress
from rankstack.core.scores import Scores, shard_file
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.graph import Graph
from rankstack.parts import TEST, Part
from rankstack.recipe import about
from rankstack.stages.base import Model, Stage
from rankstack.stages.mixing import mean_of_folds


@dataclass(frozen=True)
class Fitted:
    """A model by its key. Asking for its folder may train it."""

    key: str
    folder: Callable[[], Path]


class Scoring:
    """`for_training` asks for scores as later stages train on them, whatever `depth` and `gate` say."""

    def __init__(self, graph: Graph, cache: Cache, models: Callable[[str, Part], list[Fitted]]) -> None:
        self.graph, self.cache, self.models = graph, cache, models
        self.runtime = graph.recipe.runtime
        self._keys: dict[tuple[object, ...], list[str]] = {}
        self._loaded: dict[str, Model] = {}

    def keys(self, name: str, part: Part, for_training: bool, with_hardware: bool = True) -> list[str]:
        """One for each model that scores the part. Fit keys leave out the hardware, which only rounds."""
        if (known := (name, part.key, part.blind_to, for_training, with_hardware)) not in self._keys:
            stage = self.graph.stages[name].view(for_training)
            read = [self.keys(each, part, for_training, with_hardware) for each in self.graph.reads(name)]
            hardware = stage.backbone and (stage.backbone.engine, self.runtime.device_type, str(self.runtime.dtype))
            common = (
                stage.config.affecting(Affects.SCORING),
                part.key,
                read,
                with_hardware and hardware,
                part.name == TEST and stage.test_fingerprint(),
            )
            self._keys[known] = [digest(model.key, common) for model in self.models(name, part)]
        return self._keys[known]

    def folder(self, name: str, part: Part, for_training: bool = False) -> Path:
        """Where the stage's output for this part is, computed now if need be."""
        stage, keys = self.graph.stages[name].view(for_training), self.keys(name, part, for_training)
        folders = [
            self._apply(stage, model, key, part, for_training)
            for model, key in zip(self.models(name, part), keys, strict=True)
        ]
        if len(folders) == 1:
            return folders[0]

        def average(result: Path, _: Path) -> None:
            for number, data in enumerate(part.shards):
                mean = (
                    mean_of_folds([Scores.read(folder, number) for folder in folders])
                    if len(data.queries)
                    else Scores.empty()
                )
                mean.write(result, number)

        return self.cache.get(digest(keys), name, part.name, average)

    def scores(self, name: str, part: Part) -> Iterator[tuple[RankingSet, Scores]]:
        folder = self.folder(name, part)
        return ((data, Scores.read(folder, number)) for number, data in enumerate(part.shards))

    def reader(self, stages: Mapping[str, Part], part: Part, for_training: bool) -> Callable[[int], Shard]:
        """Reads a shard with these stages' scores and text, all of which are computed first, one model at a time."""
        folders = {name: self.folder(name, scored, for_training) for name, scored in stages.items()}

        def read(number: int) -> Shard:
            data, inputs = part.shards[number], {}
            for name, folder in folders.items():
                if self.graph.stages[name].makes == "scores":
                    inputs[name] = Scores.read(folder, number)
                else:
                    data = Field.read(folder, number).added_to(data, name)
            return Shard(data, inputs, part.fold)

        return read

    def release(self) -> None:
        """Free the loaded model's memory."""
        if self._loaded:
            self._loaded.popitem()[1].close()
        self.runtime.free_memory()

    def load(self, stage: Stage[Any], model: Fitted) -> Model:
        """The last model stays loaded, since the next part often needs the same one."""
        folder = model.folder()
        if (key := digest(model.key, stage.config.affecting(Affects.SCORING))) not in self._loaded:
            self.release()
            self._loaded[key] = stage.load(folder, self.runtime)
        return self._loaded[key]

    def _apply(self, stage: Stage[Any], fitted: Fitted, key: str, part: Part, for_training: bool) -> Path:
        def build(result: Path, _: Path) -> None:
            read, numbers = (
                self.reader(dict.fromkeys(self.graph.reads(stage.name), part), part, for_training),
                range(len(part.shards)),
            )
            model = self.load(stage, fitted)
            title = f"{stage.name} on {part.name}"
            with about(f"stages.{stage.name}"), progress(title, len(part.data.queries), "queries") as bar:
                model.survey(read(number).without_labels() for number in numbers if len(part.shards[number].queries))
                for number in numbers:
                    size = len(part.shards[number].queries)
                    if not shard_file(result / "pairs", number).exists():  # else an interrupted run scored it
                        nothing_to_rank = not size and stage.makes == "scores"
                        (Scores.empty() if nothing_to_rank else model(read(number).without_labels())).write(
                            result, number
                        )
                    bar.update(size)

        return self.cache.get(key, stage.name, part.name, build)
