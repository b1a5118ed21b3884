"""Decides which rows each model trains on and which model scores each part, and trains through the cache."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from rankstack.cache import Builder, Cache
from rankstack.core.errors import UserError
from rankstack.core.files import content_digest, digest
from rankstack.core.progress import say
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.graph import Graph
from rankstack.launching import Launcher
from rankstack.parts import TEST, Part, TrainingData
from rankstack.recipe import about
from rankstack.scoring import Fitted, Scoring
from rankstack.stages.base import TRAIN, Job

TRAINING = "training"


class Fitting:
    """Nothing runs until a folder is asked for, so the keys alone can say what a run would do."""

    def __init__(
        self, graph: Graph, data: TrainingData, cache: Cache, projections: dict[str, float] | None = None
    ) -> None:
        """Given `projections`, models take a few steps only, and it receives the seconds that all would take."""
        self.graph, self.data, self.cache, self.projections = graph, data, cache, projections
        self.launcher = Launcher(graph.recipe)
        self.scoring = Scoring(graph, cache, self.models)
        self._models: dict[tuple[str, int | None], Fitted] = {}
        self._fingerprints = {name: graph.stages[name].fingerprint() for name in graph.order}

    def models(self, name: str, part: Part) -> list[Fitted]:
        """A fold is scored by the model that left it out. Failing that, scores are in-sample, for mining only."""
        if part.name == TEST:
            return self.final_models(name)
        folds = self.graph.own_folds(name)
        return [self.model(name, next(fold for fold in (part.blind_to, part.fold, folds[0]) if fold in folds))]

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

    def model(self, name: str, fold: int | None) -> Fitted:
        """The model that has seen nothing of `fold`. With None, it trains on every row."""
        fold = fold if self.graph.trains_per_fold(name) else None
        if (name, fold) not in self._models:
            self._models[name, fold] = self._cached(name, self._key(name, fold), partial(self._fit, name, fold))
        return self._models[name, fold]

    def job(self, name: str, fold: int | None, work: Path) -> Job:
        """What a model trains on. Everything that it reads is computed first."""
        graph, parts, start = self.graph, self._parts(name, fold), self._start(name, fold)
        readers = [self.scoring.reader(self._reads(name, fold, part), part, for_training=True) for part in parts]
        watched = None
        if graph.stages[name].watches_validation and (fold is not None or not graph.trains_per_fold(name)):
            part = self.data.folds[graph.reported_folds[0] if fold is None else fold]
            watched = self.scoring.inputs(name, part, for_training=True)(0)

        def shards() -> Iterator[Shard]:
            for part, read in zip(parts, readers, strict=True):
                for shard in map(read, range(len(part.shards))):
                    allowed = self.data.may_train(shard.data, fold)
                    if allowed.any():
                        yield shard if allowed.all() else shard.select(allowed)

        return Job(
            title=name if fold is None else f"{name}, fold {fold}",
            shards=shards,
            size=sum(int(self.data.may_train(part.data, fold).sum()) for part in parts),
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

    def _parts(self, name: str, fold: int | None) -> list[Part]:
        stage, parts = self.graph.stages[name], []
        for rows in stage.training_sets:
            if rows == TRAIN and stage.fuses:
                parts += [self.data.folds[honest] for honest in self.graph.honest_folds(name)]
            elif rows == TRAIN:
                parts += [part for part in self.data.folds if part.fold != fold]
            elif rows in self.data.sets:
                parts.append(self.data.sets[rows])
            else:
                maker = self.model(rows, fold)
                parts.append(self.data.generated(rows, maker.key, maker.folder))
        return parts

    def _start(self, name: str, fold: int | None) -> Fitted | None:
        if earlier := self.graph.start(name):
            return self.model(earlier, fold)
        folder = self.graph.stages[name].init_from
        return Fitted(content_digest(Path(folder)), Path(folder).resolve) if folder else None

    def _reads(self, name: str, fold: int | None, part: Part) -> dict[str, Part]:
        """The stages that training reads, each with the part as it is to be scored.

        A teacher's out-of-fold scores come from models that saw `fold`, and the student would learn from those.
        """
        teacher = self.graph.stages[name].teacher
        return {each: replace(part, blind_to=fold) if each == teacher else part for each in self.graph.fit_reads(name)}

    def _key(self, name: str, fold: int | None) -> str:
        stage, start = self.graph.stages[name], self._start(name, fold)
        rows = [
            (
                part.key,
                stage.learns_labels and part.label_key,
                [
                    self.scoring.keys(*read, for_training=True, with_hardware=False)
                    for read in self._reads(name, fold, part).items()
                ],
            )
            for part in self._parts(name, fold)
        ]
        return digest(
            stage.version,
            stage.config.affecting(Affects.MODEL),
            self._fingerprints[name],
            rows and self._seed(name),
            rows,
            fold is not None and self.data.folds[fold].key,
            start and start.key,
        )

    def _fit(self, name: str, fold: int | None, result: Path, work: Path) -> None:
        stage, job = self.graph.stages[name], self.job(name, fold, work)
        self.scoring.release()
        shutil.rmtree(result)  # an interrupted try may have begun to save
        result.mkdir()
        with about(f"stages.{name}"):
            if stage.training_sets:
                if not job.size:
                    raise UserError("no rows are left to train on, since all were made from the validation fold.")
                say(f"{job.title}: training on {job.size:,} queries")
            if stage.distributes and job.runtime.trainer_count > 1:
                self.launcher.train(name, fold, result, work)
            else:
                stage.fit(job, result)
        job.runtime.free_memory()
