"""Trains each model that the fold rules call for, through the cache."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from rankstack.core.errors import UserError
from rankstack.core.files import content_digest, digest
from rankstack.core.progress import say
from rankstack.core.settings import Affects
from rankstack.core.shard import Shard
from rankstack.distributed.launcher import Launcher
from rankstack.pipeline.cache import Builder, Cache
from rankstack.pipeline.cascade import Combiner, Fitted, Models
from rankstack.pipeline.combinations import Combinations
from rankstack.pipeline.datasets import Part, TrainingData
from rankstack.pipeline.folds import Folds, LeftOut
from rankstack.pipeline.score import Scoring
from rankstack.pipeline.shared_job import share_job, shared_job
from rankstack.recipes import registry
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import error_context
from rankstack.stages.base import TRAIN, Job

TRAINING = "training"


class Fitting(Models):
    """Nothing runs until a folder is asked for, so the keys alone can say what a run would do."""

    def __init__(
        self, graph: Graph, data: TrainingData, cache: Cache, projections: dict[str, float] | None = None
    ) -> None:
        """Given `projections`, models take a few steps only, and it receives the seconds that all would take."""
        self.graph, self.data, self.cache, self.projections = graph, data, cache, projections
        self.folds = Folds(graph, data.sets_with_duplicates)
        self.launcher = Launcher(graph.recipe, cache.unfinished)
        self.scoring = Scoring(graph, cache, self, self.launcher.cluster)
        self.combinations = Combinations(self.folds, data.folds, self.scoring)
        self._models: dict[tuple[str, LeftOut], Fitted] = {}
        self._fingerprints = {name: graph.stages[name].fingerprint() for name in graph.order}

    @property
    def validated(self) -> list[Part]:
        return [self.data.folds[fold] for fold in self.folds.validated]

    def models(self, name: str, part: Part) -> list[Fitted]:
        return [self.model(name, self.folds.scorer(name, part))] if part.is_training else self.final_models(name)

    def combiner(self, name: str, part: Part) -> Combiner | None:
        return self.combinations.combiner(name, part)

    def combiner_key(self, name: str, part: Part, with_hardware: bool) -> str | None:
        return self.combinations.key(name, part, with_hardware)

    def as_input(self, name: str, part: Part) -> Part:
        return self.folds.as_input(name, part)

    def fold_models(self, name: str) -> list[Fitted]:
        return [self.model(name, left_out) for left_out in self.folds.models(name)]

    def final_models(self, name: str) -> list[Fitted]:
        final = self.graph.stages[name].config.final
        models = [self.model(name, each) for each in self.folds.final(name)]
        if final == "refit":
            return [self.model(name, ())]
        if final == "continued" and self.folds.trains_per_fold(name):
            return [self._continued(name, self.folds.final(name)[0])]
        if final == "mean_scores" or len(models) == 1:
            return models

        def average(result: Path, _: Path) -> None:
            self.graph.applied[name].average([model.folder() for model in models], result)

        return [self._cached(name, digest("mean", [model.key for model in models]), average)]

    def model(self, name: str, left_out: LeftOut) -> Fitted:
        left_out = left_out if self.folds.trains_per_fold(name) else ()
        if (name, left_out) not in self._models:
            build = partial(self._fit, name, partial(self.job, name, left_out))
            self._models[name, left_out] = self._cached(name, self._key(name, left_out), build)
        return self._models[name, left_out]

    def job(self, name: str, left_out: LeftOut, work: Path, start: Fitted | None = None) -> Job:
        """What a model trains on. Everything that it reads is computed first."""
        start, shards = start or self._start(name, left_out), self._shards(name, left_out)
        masks = (self.folds.may_train(name, part, part.data, left_out) for part in self._parts(name, left_out))
        validation = None
        if self.graph.stages[name].watches_validation and (fold := self.folds.watched(name, left_out)) is not None:
            validation = self.scoring.inputs(name, self.data.folds[fold], for_training=True)(0)
        return Job(
            title=f"{name}, fold {' and '.join(map(str, left_out))}" if left_out else name,
            shards=shards,
            size=sum(int(mask.sum()) for mask in masks),
            trial_share=self.data.trial_share,
            validation=validation,
            start=start.folder() if start else None,
            seed=self._seed(name),
            runtime=self.graph.recipe.runtime,
            work=work,
            probe=None if self.projections is None else partial(self.projections.__setitem__, name),
            shards_without={fold: self._shards(name, (fold,)) for fold in self._nested_folds(name)},
        )

    def _continued(self, name: str, left_out: LeftOut) -> Fitted:
        first = self.model(name, left_out)

        def job(work: Path) -> Job:
            new = self.data.folds[left_out[0]].data.queries.index.to_numpy()
            return replace(self.job(name, (), work, first), title=f"{name}, continued", new_queries=new)

        return self._cached(name, digest("continued", first.key, self._key(name, ())), partial(self._fit, name, job))

    def _cached(self, name: str, key: str, build: Builder) -> Fitted:
        return Fitted(key, lambda: self.cache.get(key, name, TRAINING, build))

    def _seed(self, name: str) -> int:
        own: int | None = self.graph.stages[name].config.seed
        return self.graph.recipe.seed if own is None else own

    def _shards(self, name: str, left_out: LeftOut) -> Callable[[], Iterator[Shard]]:
        readers = {
            part: self.scoring.reader(self.folds.training_reads(name, left_out, part), part, for_training=True)
            for part in self._parts(name, left_out)
        }

        def shards() -> Iterator[Shard]:
            for part, read in readers.items():
                for shard in map(read, range(len(part.shards))):
                    allowed = self.folds.may_train(name, part, shard.data, left_out)
                    if allowed.any():
                        yield shard if allowed.all() else shard.select(allowed)

        return shards

    def _parts(self, name: str, left_out: LeftOut) -> list[Part]:
        parts = []
        for rows in self.graph.stages[name].training_sets:
            if rows == TRAIN:
                parts += [self.data.folds[fold] for fold in self.folds.training_folds(name, left_out)]
            elif rows in self.data.sets:
                parts.append(self.data.sets[rows])
            else:
                maker = self.model(rows, left_out[:1])
                parts.append(self.data.generated(rows, maker.key, maker.folder))
        return parts

    def _start(self, name: str, left_out: LeftOut) -> Fitted | None:
        if earlier := self.graph.start(name):
            return self.model(earlier, left_out[:1])
        folder = self.graph.stages[name].init_from
        return Fitted(content_digest(Path(folder)), Path(folder).resolve) if folder else None

    def _nested_folds(self, name: str) -> list[int]:
        """None where leaving a fold out changes no feature, since one table then serves all."""
        folds = self.folds.nested(name)
        plain = self._row_keys(name, ()) if folds else []
        differs = any(row not in plain for fold in folds for row in self._row_keys(name, (fold,)))
        return folds if differs else []

    def _row_keys(self, name: str, left_out: LeftOut) -> list[object]:
        def row_key(part: Part) -> object:
            reads = self.folds.training_reads(name, left_out, part).items()
            scores = [self.scoring.output_keys(*read, for_training=True, with_hardware=False) for read in reads]
            labels = self.graph.stages[name].learns_labels and part.label_key
            return part.key, labels, scores, self.folds.train_share(name, part)

        return list(map(row_key, self._parts(name, left_out)))

    def _key(self, name: str, left_out: LeftOut) -> str:
        stage, start, rows = self.graph.stages[name], self._start(name, left_out), self._row_keys(name, left_out)
        return digest(
            type(stage).__name__,
            stage.version,
            registry.task_version(self.graph.recipe.task["name"]),
            stage.config.affecting(Affects.MODEL),
            self._fingerprints[name],
            rows and self._seed(name),
            rows,
            [self._row_keys(name, (fold,)) for fold in self._nested_folds(name)],
            [self.data.folds[fold].key for fold in sorted(left_out)],
            start and start.key,
        )

    def _fit(self, name: str, make_job: Callable[[Path], Job], result: Path, work: Path) -> None:
        stage, job = self.graph.stages[name], make_job(work)
        self.scoring.release()
        shutil.rmtree(result)  # an interrupted try may have begun to save
        result.mkdir()
        with error_context(f"stages.{name}"):
            if stage.training_sets and not job.size:
                cause = "all repeat or were made from the validation fold"
                is_thinned = self.folds.split.train_share < 1
                raise UserError(
                    f"no rows are left to train on, since {'split.train_share is too low' if is_thinned else cause}."
                )
            if stage.training_sets:
                say(f"{job.title}: training on {job.size:,} queries")
            if not stage.distributes:
                stage.fit(job, result)
            else:
                share_job(job, stage)
                if job.runtime.trainer_count > 1:
                    self.launcher.train(name, result, work)
                else:
                    stage.fit(shared_job(work, job.runtime, job.probe), result)
        job.runtime.free_memory()
