"""Applies stages to parts of the data, shard by shard, through the cache."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from rankstack.backbones.memory import place
from rankstack.cache import Cache
from rankstack.copies import Copies
from rankstack.core.data import RankingSet
from rankstack.core.fields import Field
from rankstack.core.files import digest
from rankstack.core.progress import progress
from rankstack.core.scores import Scores, shard_file
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.graph import Graph
from rankstack.parts import Part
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

    isolates: ClassVar[bool] = False
    """Whether even a single copy of a backbone gets a process of its own."""

    def __init__(self, graph: Graph, cache: Cache, models: Callable[[str, Part], list[Fitted]]) -> None:
        self.graph, self.cache, self.models = graph, cache, models
        self.runtime = graph.recipe.runtime
        self._keys: dict[tuple[object, ...], list[str]] = {}
        self._loaded: dict[str, Model] = {}
        self.copies = Copies(graph.recipe)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def keys(self, name: str, part: Part, for_training: bool, with_hardware: bool = True) -> list[str]:
        """One for each model that scores the part. Fit keys leave out the hardware, which only rounds."""
        known = (name, part.key, part.is_training, part.blind_to, part.also_blind_to, for_training, with_hardware)
        if known not in self._keys:
            stage = self.graph.stages[name].view(for_training)
            read = [self.keys(*each, for_training, with_hardware) for each in self._reads(name, part).items()]
            common = (
                stage.config.affecting(Affects.SCORING),
                part.key,
                read,
                with_hardware and self._hardware(stage),
                part.is_training,
                not part.is_training and stage.test_fingerprint(),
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

    def has(self, name: str, part: Part) -> bool:
        return all(key in self.cache.uses for key in self.keys(name, part, for_training=False))

    def scores(self, name: str, part: Part) -> Iterator[tuple[RankingSet, Scores]]:
        folder = self.folder(name, part)
        return ((data, Scores.read(folder, number)) for number, data in enumerate(part.shards))

    def reader(self, stages: Mapping[str, Part], part: Part, for_training: bool) -> Callable[[int], Shard]:
        """Reads a shard with these stages' scores and text, all of which are computed first, one model at a time."""
        folders = {name: self.folder(name, scored, for_training) for name, scored in stages.items()}

        def read(number: int) -> Shard:
            kinds = {name: Scores if self.graph.stages[name].makes == "scores" else Field for name in folders}
            results = {name: kinds[name].read(folder, number) for name, folder in folders.items()}
            return Shard.of(part.shards[number], results, part.fold, part.is_training)

        return read

    def inputs(self, name: str, part: Part, for_training: bool = False) -> Callable[[int], Shard]:
        """Reads a shard with all that the stage reads when it is applied."""
        return self.reader(self._reads(name, part), part, for_training)

    def release(self) -> None:
        """Free the loaded model's memory, and that of the processes that scored."""
        self.copies.stop()
        self._unload()

    def load(self, stage: Stage[Any], model: Fitted) -> Model:
        """The last model stays loaded, since the next part often needs the same one."""
        folder, processes = model.folder(), self.runtime.process_count
        if (key := digest(model.key, stage.config.affecting(Affects.SCORING))) not in self._loaded:
            self._unload()
            checkpoint = stage.checkpoint(folder) if self.isolates or processes > 1 else None
            if checkpoint and ((cards := place(checkpoint, self.runtime).cards) < processes or self.isolates):
                self.copies.load(stage, folder, cards)
                self._loaded[key] = self.copies
            else:
                if checkpoint:  # it takes all the cards, and the children's share of them
                    self.copies.stop()
                self._loaded[key] = stage.load(folder, self.runtime)
        return self._loaded[key]

    def fill(self, stage: Stage[Any], fitted: Fitted, part: Part, read: Callable[[int], Shard], result: Path) -> float:
        """Write the model's output for each shard. Returns the seconds that loading took."""
        started, sizes = time.perf_counter(), [len(data.queries) for data in part.shards]
        model = self.load(stage, fitted)
        loading = time.perf_counter() - started
        with progress(f"{stage.name} on {part.name}", sum(sizes), "queries") as bar:
            model.survey(read(number).without_labels() for number, size in enumerate(sizes) if size)
            for number, size in enumerate(sizes):
                if not shard_file(result / "pairs", number).exists():  # else an interrupted run scored it
                    nothing_to_rank = not size and stage.makes == "scores"
                    (Scores.empty() if nothing_to_rank else model(read(number).without_labels())).write(result, number)
                bar.update(size)
        return loading

    def _reads(self, name: str, part: Part) -> dict[str, Part]:
        """The stages that this one reads, each with the part as it is to be scored."""
        if part.also_blind_to is not None and not self.graph.scores_per_pair_of_folds(name):
            part = replace(part, also_blind_to=None)
        return dict.fromkeys(self.graph.reads(name), part)

    def _hardware(self, stage: Stage[Any]) -> tuple[str, str, str] | None:
        runtime, precision = self.runtime, str(self.runtime.dtype)
        if not runtime.fast_paths:
            precision += ", plain"
        if runtime.quantize_to_fit:
            precision += f" in {runtime.process_count} x {runtime.card_bytes}"
        return (stage.backbone.engine, runtime.device_type, precision) if stage.backbone else None

    def _unload(self) -> None:
        if self._loaded:
            self._loaded.popitem()[1].close()
        self.runtime.free_memory()

    def _apply(self, stage: Stage[Any], fitted: Fitted, key: str, part: Part, for_training: bool) -> Path:
        def build(result: Path, _: Path) -> float:
            read = self.inputs(stage.name, part, for_training)
            fitted.folder()
            with about(f"stages.{stage.name}"):
                return self.fill(stage, fitted, part, read, result)

        return self.cache.get(key, stage.name, part.name, build)
