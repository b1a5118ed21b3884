"""Decides which rows each model trains on and which model scores each part, and trains through the cache."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from rankstack import registry
from rankstack.cache import Builder, Cache
from rankstack.core.errors import UserError
from rankstack.core.files import content_digest, digest
from rankstack.core.progress import say
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.graph import Graph
from rankstack.launching import Launcher
from rankstack.parts import Part, TrainingData
from rankstack.recipe import about
from rankstack.scoring import Fitted, Scoring
from rankstack.stages.base import TRAIN, Job
from rankstack.stages.gbdt import NestedJob

TRAINING = "training"


class Fitting:
    """Nothing runs until a folder is asked for, so the keys alone can say what a run would do."""

    def __init__(
        self, graph: Graph, data: TrainingData, cache: Cache, projections: dict[str, float] | None = None
    ) -> None:
        """Given `projections`, models take a few steps only, and it receives the seconds that all would take."""
        graph = Graph(graph.recipe, data.sets_with_copies)
        graph.check_folds()
        self.graph, self.data, self.cache, self.projections = graph, data, cache, projections
        self.launcher = Launcher(graph.recipe)
        self.scoring = Scoring(graph, cache, self.models)
        self._models: dict[tuple[str, int | None, int | None], Fitted] = {}
        self._fingerprints = {name: graph.stages[name].fingerprint() for name in graph.order}

    def models(self, name: str, part: Part) -> list[Fitted]:
        """A fold is scored by the model that left it out. Failing that, scores are in-sample, for mining only."""
        if not part.is_training:
            return self.final_models(name)
        folds = self.graph.own_folds(name)
        if part.also_blind_to is not None and part.fold in folds and self.graph.trains_per_pair_of_folds(name):
            rows_are_left = len(self.data.folds) > 2
            return [self.model(name, part.also_blind_to, part.fold if rows_are_left else None)]
        preferred = (part.blind_to, part.fold, part.also_blind_to, folds[0])
        return [self.model(name, next(fold for fold in preferred if fold in folds))]

    @property
    def validated(self) -> list[Part]:
        return [self.data.folds[fold] for fold in self.graph.reported_folds]

    def fold_models(self, name: str) -> list[Fitted]:
        if not self.graph.trains_per_fold(name):
            return [self.model(name, None)]
        return [self.model(name, fold) for fold in self.graph.own_folds(name)]

    def final_models(self, name: str) -> list[Fitted]:
        stage, models = self.graph.stages[name], self.fold_models(name)
        if stage.config.final == "refit":
            return [self.model(name, None)]
        if stage.config.final == "mean_scores" or len(models) == 1:
            return models
        key = digest("mean", [model.key for model in models])
        return [self._cached(name, key, lambda result, _: stage.average([model.folder() for model in models], result))]

    def model(self, name: str, fold: int | None, second_fold: int | None = None) -> Fitted:
        """The model that has seen nothing of `fold`, nor the rows of `second_fold`. With None, it trains on all."""
        known = (name, fold, second_fold) if self.graph.trains_per_fold(name) else (name, None, None)
        if known not in self._models:
            self._models[known] = self._cached(name, self._key(*known), partial(self._fit, *known))
        return self._models[known]

    def job(self, name: str, fold: int | None, work: Path, second_fold: int | None = None) -> Job:
        """What a model trains on. Everything that it reads is computed first."""
        graph, start, left_out = self.graph, self._start(name, fold), _left_out(fold, second_fold)
        parts, shards = self._parts(name, left_out), self._shards(name, left_out)
        watched = None
        if graph.stages[name].watches_validation and (fold is not None or not graph.trains_per_fold(name)):
            part = self.data.folds[graph.reported_folds[0] if fold is None else fold]
            watched = self.scoring.inputs(name, part, for_training=True)(0)

        nested = {each: self._shards(name, [each]) for each in self._nested_folds(name)}
        make_job = partial(NestedJob, shards_without=lambda each: nested[each]()) if nested else partial(Job)
        return make_job(
            title=f"{name}, fold {' and '.join(map(str, left_out))}" if left_out else name,
            shards=shards,
            size=sum(int(self.data.may_train(part.data, left_out).sum()) for part in parts),
            trial_share=self.data.trial_share,
            validation=watched,
            start=start.folder() if start else None,
            seed=self._seed(name),
            runtime=graph.recipe.runtime,
            work=work,
            probe=None if self.projections is None else partial(self.projections.__setitem__, name),
        )

    def _cached(self, name: str, key: str, build: Builder) -> Fitted:
        return Fitted(key, lambda: self.cache.get(key, name, TRAINING, build))

    def _seed(self, name: str) -> int:
        own: int | None = self.graph.stages[name].config.seed
        return self.graph.recipe.seed if own is None else own

    def _shards(self, name: str, left_out: list[int]) -> Callable[[], Iterator[Shard]]:
        parts = self._parts(name, left_out)
        readers = [self.scoring.reader(self._reads(name, left_out, part), part, for_training=True) for part in parts]

        def shards() -> Iterator[Shard]:
            for part, read in zip(parts, readers, strict=True):
                for shard in map(read, range(len(part.shards))):
                    allowed = self.data.may_train(shard.data, left_out)
                    if allowed.any():
                        yield shard if allowed.all() else shard.select(allowed)

        return shards

    def _parts(self, name: str, left_out: list[int]) -> list[Part]:
        stage, parts = self.graph.stages[name], []
        for rows in stage.training_sets:
            if rows == TRAIN:
                folds = self.graph.honest_folds(name) if stage.fuses else range(len(self.data.folds))
                parts += [self.data.folds[fold] for fold in folds if fold not in left_out]
            elif rows in self.data.sets:
                parts.append(self.data.sets[rows])
            else:
                maker = self.model(rows, left_out[0] if left_out else None)
                parts.append(self.data.generated(rows, maker.key, maker.folder))
        return parts

    def _start(self, name: str, fold: int | None) -> Fitted | None:
        if earlier := self.graph.start(name):
            return self.model(earlier, fold)
        folder = self.graph.stages[name].init_from
        return Fitted(content_digest(Path(folder)), Path(folder).resolve) if folder else None

    def _reads(self, name: str, left_out: list[int], part: Part) -> dict[str, Part]:
        """The stages that training reads, each with the part as it is to be scored.

        Out-of-fold scores come from models that saw the fold to be validated, so they serve only where they must:
        for the inputs on real rows, which have to look as they will on new ones.
        """
        graph, stages = self.graph, self.graph.fit_reads(name)
        if not left_out:
            return dict.fromkeys(stages, part)
        inputs = set(graph.reads(name)) - {graph.stages[name].teacher} if part.fold is not None else set()
        out_of_fold, blind = replace(part, also_blind_to=left_out[0]), replace(part, blind_to=left_out[0])
        return {each: out_of_fold if each in inputs else blind for each in stages}

    def _nested_folds(self, name: str) -> list[int]:
        """For a GBDT, the folds whose labels can be taken out of the features that its other folds train on."""
        folds = self.graph.honest_folds(name) if self.graph.stages[name].fuses else []
        if len(folds) < 2:  # its inner folds all lie in one, which no input has seen
            return []
        plain = self._row_keys(name, [])
        differs = any(row not in plain for fold in folds for row in self._row_keys(name, [fold]))
        return folds if differs else []

    def _row_keys(self, name: str, left_out: list[int]) -> list[object]:
        return [
            (
                part.key,
                self.graph.stages[name].learns_labels and part.label_key,
                [
                    self.scoring.keys(*read, for_training=True, with_hardware=False)
                    for read in self._reads(name, left_out, part).items()
                ],
            )
            for part in self._parts(name, left_out)
        ]

    def _key(self, name: str, fold: int | None, second_fold: int | None) -> str:
        stage, start, left_out = self.graph.stages[name], self._start(name, fold), _left_out(fold, second_fold)
        rows = self._row_keys(name, left_out)
        return digest(
            stage.version,
            registry.task_version(self.graph.recipe.task["name"]),
            stage.config.affecting(Affects.MODEL),
            self._fingerprints[name],
            rows and self._seed(name),
            rows,
            [self._row_keys(name, [each]) for each in self._nested_folds(name)],
            [self.data.folds[each].key for each in sorted(left_out)],
            start and start.key,
        )

    def _fit(self, name: str, fold: int | None, second_fold: int | None, result: Path, work: Path) -> None:
        stage, job = self.graph.stages[name], self.job(name, fold, work, second_fold)
        self.scoring.release()
        shutil.rmtree(result)  # an interrupted try may have begun to save
        result.mkdir()
        with about(f"stages.{name}"):
            if stage.training_sets:
                if not job.size:
                    raise UserError(
                        "no rows are left to train on, since all repeat or were made from the validation fold."
                    )
                say(f"{job.title}: training on {job.size:,} queries")
            if stage.distributes and job.runtime.trainer_count > 1:
                self.launcher.train(name, fold, result, work)
            else:
                stage.fit(job, result)
        job.runtime.free_memory()


def _left_out(*folds: int | None) -> list[int]:
    return [fold for fold in folds if fold is not None]
