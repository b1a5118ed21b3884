"""Counts a stage's work by running its own code on a sample, with backbones that have no weights."""

import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

from rankstack.backbones.engines.dry import DryRuntime
from rankstack.backbones.throughput import Work
from rankstack.core.data import RankingSet
from rankstack.core.errors import UserError
from rankstack.core.files import files_under
from rankstack.pipeline.stand_ins import StandIns, stratified
from rankstack.stages.base import AppliedStage, BaseStage, Job

GROUPS = 16  # of siblings, in a sample
CATALOGUE_ITEMS = 512
# Over a catalogue, a step's negatives and examples come from other rows, so a few steps are drawn from many.
GROUPS_TO_DRAW_FROM, FEWEST_DRAWN = 16_384, 32


@dataclass(frozen=True)
class Counted:
    """The work of one of a stage's models."""

    training: Work = field(default_factory=Work)
    catalogue: Work = field(default_factory=Work)  # done once, however many queries follow
    a_query: Work = field(default_factory=Work)
    a_training_query: Work = field(default_factory=Work)  # scored for later stages, at `train_depth`
    saved_bytes: int = 0  # besides its backbone's weights


def count(name: str, stand_ins: StandIns) -> Counted:
    with tempfile.TemporaryDirectory(prefix="rankstack-") as scratch:
        run = _DryRun(name, stand_ins, Path(scratch))
        counted = Counted(run.fit(), saved_bytes=sum(file.stat().st_size for file in files_under(run.folder).values()))
        if isinstance(stage := run.stage, AppliedStage):
            catalogue, a_query = run.score(stage, for_training=False)
            is_alike = stage.config.view(True) == stage.config.view(False)
            a_training_query = a_query if is_alike else run.score(stage, for_training=True)[1]
            counted = replace(counted, catalogue=catalogue, a_query=a_query, a_training_query=a_training_query)
    return counted


class _DryRun:
    def __init__(self, name: str, stand_ins: StandIns, scratch: Path) -> None:
        self.name, self.stand_ins, self.graph = name, stand_ins, stand_ins.graph
        self.scratch, self.folder = scratch, scratch / "model"
        self.folder.mkdir()
        self.runtime = DryRuntime.of(self.graph.recipe.runtime)
        self.stage = self._stage()

    def fit(self) -> Work:
        if not self.stage.training_sets:
            return Work()
        data, train = self.stand_ins.training_rows(self.name), self.stage.train_config
        if self.name in self.graph.row_makers:
            return self._write_rows(data)
        if train is None:
            return self._counted(partial(self.stage.fit, self._job(data), self.folder))
        sample, an_epoch = stratified(data, GROUPS_TO_DRAW_FROM if data.shared else GROUPS, train.oversample)
        share = min(max(train.batch_size, FEWEST_DRAWN) / len(sample.queries), 1) if data.shared else 1
        brief = train.model_copy(update={"epochs": share, "oversample": 0, "evals": 0, "patience": None})
        work = self._counted(partial(self._stage(train=brief).fit, self._job(sample), self.folder))
        queries = train.epochs * an_epoch
        return replace(work * (queries / (share * len(sample.queries))), steps=queries / train.batch_size)

    def score(self, stage: AppliedStage[Any], for_training: bool) -> tuple[Work, Work]:
        """What a model does once for a catalogue, and what for each query."""
        whole = self.stand_ins.labelled
        data = stratified(whole, GROUPS)[0].without_labels()
        if data.shared:
            data = replace(data, items=data.items.iloc[:CATALOGUE_ITEMS])
        shard = self.stand_ins.shard(data, self.graph.reads(self.name), for_training)
        with closing(stage.view(for_training).load(self.folder, self.runtime)) as model:
            first = self._counted(partial(model, shard))
            # A model keeps its work on a catalogue, so only the queries' is done again. Text is never written twice.
            keeps_work = data.shared and self.name not in self.graph.rerankers.keys() | self.graph.field_makers.keys()
            queries = self._counted(partial(model, shard)) if keeps_work else first
        return (first + queries * -1) * (len(whole.items) / len(data.items)), queries * (1 / len(data.queries))

    def _write_rows(self, data: RankingSet) -> Work:
        job = replace(self._job(stratified(data, GROUPS)[0]), trial_share=GROUPS / len(data.items))

        def write() -> None:
            with suppress(UserError):  # no filler passes its checks, so no judge is asked either
                self.stage.fit(job, self.folder)

        work = self._counted(write)
        return work * (len(self.stand_ins.rows(self.name).queries) / max(work.replies, 1))

    def _stage(self, **changes: Any) -> BaseStage[Any]:
        """With a cache of its own, which no filler outlives."""
        real = self.graph.stages[self.name]
        return type(real)(self.name, real.config.model_copy(update=changes), real.task, self.scratch / "cache")

    def _job(self, data: RankingSet) -> Job:
        return self.stand_ins.job(self.name, data, self.runtime, self.scratch)

    def _counted(self, run: Callable[[], object]) -> Work:
        self.runtime.tally.work = Work()
        with FlopCounterMode(display=False) as heads:
            run()
        return self.runtime.tally.work + Work(head_operations=heads.get_total_flops())
