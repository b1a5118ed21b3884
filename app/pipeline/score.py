"""A cascade that holds one model at a time, and keeps every output in the cache."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from rankstack.backbones.memory import place
from rankstack.core.files import digest
from rankstack.core.scores import shard_file
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.distributed.cluster import Cluster
from rankstack.distributed.replicas import Replicas
from rankstack.distributed.slot import Slot
from rankstack.pipeline.cache import Cache
from rankstack.pipeline.cascade import Cascade, Fitted, Models, Outputs, Work
from rankstack.pipeline.datasets import Part
from rankstack.recipes.graph import Graph
from rankstack.stages.base import AppliedStage, Model


class Scoring(Cascade):
    isolates: ClassVar[bool] = False
    """Whether even a single replica of a backbone gets a process of its own."""

    def __init__(self, graph: Graph, cache: Cache, learnt: Models, cluster: Cluster | None = None) -> None:
        super().__init__(graph, learnt)
        self.cache, self.runtime = cache, graph.recipe.runtime
        self.replicas, self._slot = Replicas(graph.recipe, cluster or Cluster()), Slot()
        self._keys: dict[tuple[object, ...], list[str]] = {}
        self._loaded: dict[str, Model] = {}
        self._loading_seconds = 0.0  # for the entry that is being built

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def keys(self, name: str, part: Part, for_training: bool, with_hardware: bool = True) -> list[str]:
        """One for each model that scores the part. Fit keys leave out the hardware, which only rounds."""
        how = (part.is_training, part.blind_to, part.also_blind_to, part.uncombined)
        known = (name, part.key, how, for_training, with_hardware)
        if known not in self._keys:
            stage, as_input = self.graph.applied[name].view(for_training), self.as_input(name, part)
            common = (
                stage.config.affecting(Affects.SCORING),
                part.key,
                [self.output_keys(each, as_input, for_training, with_hardware) for each in self.graph.reads(name)],
                with_hardware and self._hardware(stage),
                part.is_training,
                not part.is_training and stage.test_fingerprint(),
            )
            self._keys[known] = [digest(model.key, common) for model in self.models(name, part)]
        return self._keys[known]

    def output_keys(self, name: str, part: Part, for_training: bool, with_hardware: bool = True) -> list[str]:
        """What a stage that reads these scores depends on: the models' outputs, and how they are combined."""
        combiner = self.graph.applied[name].weighs and self.learnt.combiner_key(name, part, with_hardware)
        return [*self.keys(name, part, for_training, with_hardware), *([combiner] if combiner else [])]

    def has(self, name: str, part: Part) -> bool:
        return all(key in self.cache.uses for key in self.keys(name, part, for_training=False))

    def keep(self, name: str, part: Part, for_training: bool, model: int | None, work: Work) -> Outputs:
        def build(result: Path, _: Path) -> float:
            interrupted = {
                number for number in range(len(part.shards)) if shard_file(result / "pairs", number).exists()
            }
            for number, output in work(interrupted):
                output.write(result, number)
            loading, self._loading_seconds = self._loading_seconds, 0
            return loading

        keys = self.keys(name, part, for_training)
        folder = self.cache.get(digest(keys) if model is None else keys[model], name, part.name, build)
        return partial(self.graph.applied[name].output.read, folder)

    def prepare(self, model: Model, part: Part, read: Callable[[int], Shard]) -> None:
        """Indexing a catalogue counts as loading, since it takes as long for any number of queries."""
        if part.data.shared and len(part.data.queries):
            started = time.perf_counter()
            model.prepare(read(0).without_labels().data)
            self._loading_seconds += time.perf_counter() - started

    def load(self, stage: AppliedStage[Any], fitted: Fitted) -> Model:
        """The last model stays loaded, since the next part often needs the same one."""
        folder, started = fitted.folder(), time.perf_counter()
        if (key := digest(fitted.key, stage.config.affecting(Affects.SCORING))) not in self._loaded:
            self._loaded.clear()
            self._loaded[key] = self._place(stage, folder)
        self._loading_seconds = time.perf_counter() - started
        return self._loaded[key]

    def release(self) -> None:
        """Free the loaded model's memory, and that of the processes that scored."""
        self._loaded.clear()
        self.replicas.stop()
        self._slot.clear(self.runtime)

    def _place(self, stage: AppliedStage[Any], folder: Path) -> Model:
        processes, needs_children = self.runtime.process_count, self.isolates or self.replicas.cluster.is_open
        if checkpoint := stage.checkpoint(folder) if needs_children or processes > 1 else None:
            gpus = place(checkpoint, self.runtime).gpus
            if gpus < processes or needs_children:
                self._slot.clear(self.runtime)
                self.replicas.load(stage, folder, gpus)
                return self.replicas
            self.replicas.stop()  # it takes all the GPUs, and the children's share of them
        self.replicas.close()
        return self._slot.load(stage, folder, self.runtime)

    def _hardware(self, stage: AppliedStage[Any]) -> object:
        runtime = self.runtime
        gpus = runtime.quantize_to_fit and (runtime.process_count, runtime.gpu_bytes)
        return stage.backbone and (
            stage.backbone.engine,
            runtime.device_type,
            str(runtime.dtype),
            runtime.fast_paths,
            gpus,
        )
