"""Runs a cascade: each stage's models on what the stages before it made of the same rows.

This is the one place that does so. Subclasses say where models and outputs are kept, and when to stop.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from rankstack.core.data import RankingSet
from rankstack.core.progress import progress
from rankstack.core.scores import Scores
from rankstack.core.shard import Shard
from rankstack.pipeline.datasets import Part
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import error_context
from rankstack.stages.base import AppliedStage, Model, Output
from rankstack.stages.common.combination import Rankings
from rankstack.stages.mixing import mean_of_folds

Outputs = Callable[[int], Any]
"""From a shard's number, a stage's output for it."""
Work = Callable[[Container[int]], Iterator[tuple[int, Output]]]
"""From the numbers of the shards that are done already, the others with their outputs."""
Combiner = Callable[[Rankings], Scores]


@dataclass(frozen=True)
class Fitted:
    """A model by its key. Asking for its folder may train it."""

    key: str
    folder: Callable[[], Path]


class Models(ABC):
    """What has been learnt for a recipe's stages, or will be when it is asked for."""

    @abstractmethod
    def final_models(self, name: str) -> list[Fitted]:
        """Those that score new queries."""

    def models(self, name: str, part: Part) -> list[Fitted]:
        """Those of the stage's models that score this part."""
        return self.final_models(name)

    @abstractmethod
    def combiner(self, name: str, part: Part) -> Combiner | None:
        """For a stage that weighs rankings. None leaves its own scores of this part as they are."""

    def combiner_key(self, name: str, part: Part, with_hardware: bool) -> str | None:
        return None

    def as_input(self, name: str, part: Part) -> Part:
        """The part as the stage's inputs score it."""
        return part


class Cascade(ABC):
    """`for_training` asks for scores as later stages train on them, whatever `depth` and `gate` say."""

    def __init__(self, graph: Graph, learnt: Models) -> None:
        self.graph, self.learnt = graph, learnt
        self.models, self.as_input = learnt.models, learnt.as_input

    @abstractmethod
    def load(self, stage: AppliedStage[Any], fitted: Fitted) -> Model: ...

    @abstractmethod
    def keep(self, name: str, part: Part, for_training: bool, model: int | None, work: Work) -> Outputs:
        """The outputs of the stage's model of this number, or with None their mean. `work` runs only if need be."""

    def outputs(self, name: str, part: Part, for_training: bool = False) -> Outputs:
        if self.graph.applied[name].weighs and (combine := self.learnt.combiner(name, part)):
            read = self.rankings(name, part, for_training)
            return lambda number: combine(read(number))
        return self.own_outputs(name, part, for_training)

    def rankings(self, name: str, part: Part, for_training: bool) -> Callable[[int], Rankings]:
        """Reads what a stage that weighs rankings makes one of."""
        own, names = self.own_outputs(name, part, for_training), self.graph.applied[name].weighs
        inputs = {each: self.outputs(each, self.as_input(name, part), for_training) for each in names if each != name}

        def read(number: int) -> Rankings:
            scores = own(number)
            weighed = {each: scores if each == name else inputs[each](number) for each in names}
            return Rankings(part.shards[number], scores, weighed, corrects_input=name in names)

        return read

    def own_outputs(self, name: str, part: Part, for_training: bool) -> Outputs:
        """The mean of the stage's models, before it is combined with any input."""
        numbers = range(len(self.models(name, part)))
        by_model = [self.model_outputs(name, part, for_training, number) for number in numbers]

        def average(_: Container[int]) -> Iterator[tuple[int, Output]]:
            for number, data in enumerate(part.shards):
                yield (
                    number,
                    mean_of_folds([each(number) for each in by_model]) if len(data.queries) else Scores.empty(),
                )

        return by_model[0] if len(by_model) == 1 else self.keep(name, part, for_training, None, average)

    def model_outputs(self, name: str, part: Part, for_training: bool, number: int) -> Outputs:
        """Of one of the models that score the part."""
        return self.keep(name, part, for_training, number, partial(self._work, name, part, for_training, number))

    def scores(self, name: str, part: Part) -> Iterator[tuple[RankingSet, Scores]]:
        outputs = self.outputs(name, part)
        return ((data, outputs(number)) for number, data in enumerate(part.shards))

    def reader(self, stages: Mapping[str, Part], part: Part, for_training: bool) -> Callable[[int], Shard]:
        """Reads a shard with these stages' scores and text, all of which are computed first, one model at a time."""
        outputs = {name: self.outputs(name, scored, for_training) for name, scored in stages.items()}

        def read(number: int) -> Shard:
            results = {name: each(number) for name, each in outputs.items()}
            return Shard.of(part.shards[number], results, part.fold, part.is_training)

        return read

    def inputs(self, name: str, part: Part, for_training: bool = False) -> Callable[[int], Shard]:
        """Reads a shard with all that the stage reads when it is applied."""
        return self.reader(dict.fromkeys(self.graph.reads(name), self.as_input(name, part)), part, for_training)

    def prepare(self, model: Model, part: Part, read: Callable[[int], Shard]) -> None:  # noqa: B027 - optional
        """Between loading a model and applying it."""

    def apply(
        self, stage: AppliedStage[Any], fitted: Fitted, part: Part, read: Callable[[int], Shard], done: Container[int]
    ) -> Iterator[tuple[int, Output]]:
        model, sizes = self.load(stage, fitted), [len(data.queries) for data in part.shards]
        if not stage.inputs:  # only a first stage indexes its items
            self.prepare(model, part, read)
        with progress(f"{stage.name} on {part.name}", sum(sizes), "queries") as bar:
            model.survey(read(number).without_labels() for number, size in enumerate(sizes) if size)
            for number, size in enumerate(sizes):
                if number not in done:
                    nothing_to_rank = not size and stage.name in self.graph.rankers
                    yield number, Scores.empty() if nothing_to_rank else model(read(number).without_labels())
                bar.update(size)

    def _work(
        self, name: str, part: Part, for_training: bool, number: int, done: Container[int]
    ) -> Iterator[tuple[int, Output]]:
        stage, fitted = self.graph.applied[name].view(for_training), self.models(name, part)[number]
        read = self.inputs(name, part, for_training)
        fitted.folder()
        with error_context(f"stages.{name}"):
            yield from self.apply(stage, fitted, part, read, done)


class ResidentCascade(Cascade):
    """For queries as they come: every model stays loaded in this process, and outputs stay in memory."""

    def __init__(self, graph: Graph, learnt: Models) -> None:
        super().__init__(graph, learnt)
        self._loaded: dict[str, Model] = {}
        self._kept: dict[tuple[str, int | None], Outputs] = {}
        self._combined: dict[str, Outputs] = {}
        for name in graph.predictors:
            with error_context(f"stages.{name}"):
                stage = graph.applied[name].view(for_training=False)
                stage.check_online()
                for each in learnt.final_models(name):
                    self._loaded[each.key] = stage.load(each.folder(), graph.recipe.runtime)

    def rank(self, shard: RankingSet) -> Scores:
        try:
            scores: Scores = self.outputs(self.graph.predictors[-1], Part("queries", "", "", lambda: shard))(0)
        finally:
            self._kept.clear()
            self._combined.clear()
        return scores

    def outputs(self, name: str, part: Part, for_training: bool = False) -> Outputs:
        if name not in self._combined:  # or each reader would combine this stage's rankings again
            self._combined[name] = cache(super().outputs(name, part, for_training))
        return self._combined[name]

    def load(self, stage: AppliedStage[Any], fitted: Fitted) -> Model:
        return self._loaded[fitted.key]

    def keep(self, name: str, part: Part, for_training: bool, model: int | None, work: Work) -> Outputs:
        if (name, model) not in self._kept:
            self._kept[name, model] = dict(work(())).__getitem__
        return self._kept[name, model]

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close()
        self.graph.recipe.runtime.free_memory()
