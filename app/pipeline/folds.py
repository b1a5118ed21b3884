"""Every rule on which rows train a model, and on which model scores a row. Predicting needs none of them.

Nothing that gives a row its validation score may have trained on that row's label.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np

from rankstack.core.arrays import Array
from rankstack.core.data import RankingSet, fixed_share
from rankstack.core.errors import UserError
from rankstack.pipeline.datasets import Part
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import error_context
from rankstack.stages.base import TRAIN

LeftOut = tuple[int, ...]
"""The folds that a model has seen nothing of: none, its own, or its reader's and then the one that it scores."""


class Folds:
    def __init__(self, graph: Graph, sets_with_duplicates: Collection[str] = ()) -> None:
        """Only the training data can tell `sets_with_duplicates`, the external sets that repeat its queries."""
        self.graph, self.split = graph, graph.recipe.split
        sourced = (name for name, config in graph.recipe.sets.items() if config.source)
        self._labelled_sets = {TRAIN, *sets_with_duplicates, *sourced}
        for name in graph.order:
            with error_context(f"stages.{name}"):
                self._check(name)
        if not self.validated:
            raise UserError("the stages have no fold in common to validate on. Give each the split's fold 0.")

    # Which models there are.

    def trains_per_fold(self, name: str) -> bool:
        """Whether real labels reach its model, by any path. It must then leave out the fold that it validates."""
        return name in self._per_fold

    def of(self, name: str) -> list[int]:
        """The folds that the stage has a model for."""
        is_read = name in self._read_by_heads and not self.graph.stages[name].config.folds
        return list(range(self.split.folds)) if is_read else self._asked_for(name)

    def models(self, name: str) -> list[LeftOut]:
        return [(fold,) for fold in self.of(name)] if self.trains_per_fold(name) else [()]

    def final(self, name: str) -> list[LeftOut]:
        """The models that the final one is made of. Those that only give a later head its inputs are not among them."""
        return [(fold,) for fold in self._asked_for(name)] if self.trains_per_fold(name) else [()]

    def final_is_new(self, name: str) -> bool:
        """Whether the model that predicts is none of those that were validated, since it has seen all the rows."""
        final = self.graph.stages[name].config.final
        is_new = len(self.final(name)) > 1 if final == "mean_adapters" else final != "mean_scores"
        return is_new and self.trains_per_fold(name)

    def out_of_fold(self, name: str) -> list[int]:
        """The folds that it has a model for, as has every stage whose output goes into its scores or its training.

        A stage that is named in `init_from` or `train.data` trains for any fold on demand, so only its inputs count.
        """
        graph = self.graph
        read = [other for each in graph.upstream(name) for other in (*graph.reads(each), *graph.fit_reads(each))]
        return sorted(set.intersection(*(set(self.of(each)) for each in {name, *read})))

    @cached_property
    def validated(self) -> list[int]:
        """All stages are validated on the same folds, so that their metrics compare."""
        return sorted(set(self.split.default_folds).intersection(*map(self.out_of_fold, self.graph.rankers)))

    # Which rows train a model.

    def training_folds(self, name: str, left_out: LeftOut) -> list[int]:
        folds = self.out_of_fold(name) if name in self.graph.fusions else range(self.split.folds)
        return [fold for fold in folds if fold not in left_out]

    def train_share(self, name: str, part: Part) -> float:
        """Of the part's groups. A fusion trains on the validation rows, which are never thinned."""
        return 1 if part.fold is None or name in self.graph.fusions else self.split.train_share

    def may_train(self, name: str, part: Part, data: RankingSet, left_out: LeftOut) -> Array:
        """A mask of these rows of the part. An added row mustn't repeat a query of those folds, or be made from one."""
        if (share := self.train_share(name, part)) < 1:
            return fixed_share(data.queries["group"], share)
        if not left_out or "source_folds" not in data.queries:
            return np.ones(len(data.queries), bool)
        folds = data.queries["source_folds"].str.split().explode().dropna().astype(int)
        return np.asarray(~data.queries.index.isin(folds.index[folds.isin(left_out)]))

    def nested(self, name: str) -> list[int]:
        """A fusion's own folds, where each needs features that left it out. Under a hold-out, all have them."""
        folds = self.out_of_fold(name) if name in self.graph.fusions else []
        return folds if len(folds) > 1 else []

    def combination_folds(self, name: str, part: Part | None) -> tuple[tuple[int, ...], int | None]:
        """The folds whose out-of-fold scores teach the weights that combine this part's, or with None new queries';
        and a fold that the models behind those scores leave out too, where that is cheap.

        A fold that is the only one has to be cross-validated. With none, the stage's own scores are left as they are.
        """
        if name in self._read_by_heads:  # its reader has to train on scores of the form that it will meet
            folds = tuple(self.of(name))
        else:
            folds = tuple(self.out_of_fold(name) if self.trains_per_fold(name) else self.validated)
        if part is None or not part.is_training:
            return folds, None
        if part.fold not in folds or part.uncombined:
            return (), None
        reader = part.also_blind_to
        if others := tuple(fold for fold in folds if fold not in (part.fold, reader)):
            return others, (part.fold if reader is None else reader) if self._is_cheap(name) else None
        return (part.fold,), reader if self._is_cheap(name) else None

    def watched(self, name: str, left_out: LeftOut) -> int | None:
        """The fold on which a training may log its metric."""
        if self.trains_per_fold(name):
            return left_out[0] if left_out else None
        return self.validated[0]

    # Which model scores a row.

    def scorer(self, name: str, part: Part) -> LeftOut:
        """A fold is scored by the model that left it out. Failing that, scores are in-sample, for mining only."""
        folds = self.of(name)
        if part.also_blind_to is not None and part.fold in folds and self._is_cheap(name):
            rows_are_left = self.split.folds > 2
            return (part.also_blind_to, part.fold) if rows_are_left else (part.also_blind_to,)
        preferred = (part.blind_to, part.fold, part.also_blind_to, folds[0])
        return (next(fold for fold in preferred if fold in folds),)

    def training_reads(self, name: str, left_out: LeftOut, part: Part) -> dict[str, Part]:
        """The stages that training reads, each with the part as it is to be scored.

        Out-of-fold scores come from models that saw the fold to be validated, so they serve only where they must:
        for the inputs on real rows, which have to look as they will on new ones.
        """
        graph, stages = self.graph, self.graph.fit_reads(name)
        inputs = set(graph.reads(name)) - {graph.stages[name].teacher} if part.fold is not None else set()
        fold = left_out[0] if left_out else None
        out_of_fold, blind = replace(part, also_blind_to=fold), replace(part, blind_to=fold, uncombined=True)
        return {each: out_of_fold if each in inputs else blind for each in stages}

    def as_input(self, name: str, part: Part) -> Part:
        """The part as the stage's inputs score it. A costly stage scores each pair of folds only if much would leak."""
        if part.also_blind_to is None or self._is_cheap(name):
            return part
        behind = [self.graph.stages[each] for each in self.graph.cascade(name) if self.trains_per_fold(each)]
        return part if any(stage.memorises_labels for stage in behind) else replace(part, also_blind_to=None)

    def _asked_for(self, name: str) -> list[int]:
        default = self.split.default_folds if self.trains_per_fold(name) else range(self.split.folds)
        return sorted(set(self.graph.stages[name].config.folds or default))

    @cached_property
    def _read_by_heads(self) -> set[str]:
        """Stages whose scores a head learns from. On their own training rows they would look better than they are."""
        graph = self.graph
        readers = [stage for stage in graph.rankers.values() if TRAIN in stage.training_sets]
        read = {each for stage in readers for other in stage.learns_from_scores for each in graph.cascade(other)}
        # Vectors have to come from one model, and so all that is made from them does.
        single = {
            each for stage in graph.rankers.values() for each in stage.vector_inputs if self.trains_per_fold(each)
        }
        return {each for each in read if graph.stages[each].overfits and single.isdisjoint(graph.cascade(each))}

    @cached_property
    def _per_fold(self) -> set[str]:
        graph, found = self.graph, set[str]()
        for name in graph.order:
            stage = graph.stages[name]
            read = [other for each in graph.fit_reads(name) for other in graph.cascade(each)]
            from_labels = stage.learns_labels and not self._labelled_sets.isdisjoint(stage.training_sets)
            from_generated = not graph.row_makers.keys().isdisjoint(stage.training_sets)  # even their text has labels
            from_stages = bool(stage.training_sets) and not found.isdisjoint(read)
            validates_itself = name in graph.fusions
            if graph.start(name) in found or ((from_labels or from_generated or from_stages) and not validates_itself):
                found.add(name)
        return found

    def _is_cheap(self, name: str) -> bool:
        """Whether it can afford a model for each pair of folds."""
        stage = self.graph.stages[name]
        return not (stage.backbone or stage.distributes or name in self.graph.fusions)

    def _check(self, name: str) -> None:
        graph, stage, folds = self.graph, self.graph.stages[name], self.of(name)
        if folds[-1] >= self.split.folds:
            raise UserError(f"folds are numbered from 0 to {self.split.folds - 1}.")
        on_added_rows_only = stage.training_sets and TRAIN not in stage.training_sets
        teachers = graph.fit_reads(name) if on_added_rows_only else filter(None, [stage.teacher])
        if any(each in graph.fusions for teacher in teachers for each in graph.cascade(teacher)):
            raise UserError("a GBDT trains on the validation rows, so it can't teach a stage that they validate.")
        if stage.config.final == "continued" and self.trains_per_fold(name) and not stage.can_continue:
            raise UserError("this stage has no training to continue. Use final=refit.")
        if (ranker := graph.rankers.get(name)) is None:
            return
        for other in filter(self.trains_per_fold, ranker.vector_inputs if ranker.saves_vectors else ()):
            if len(self.of(other)) > 1 or graph.stages[other].config.final in ("continued", "refit"):
                raise UserError(
                    f"'{other}' needs one model for all rows. Freeze it, or hold out one fold and don't refit."
                )
        if len(self.final(name)) > 1 and ranker.config.final == "mean_adapters" and not ranker.can_average:
            raise UserError("this kind of stage has no weights to average. Use final=mean_scores or refit.")
        if len(self.final(name)) > 1 and ranker.config.final == "mean_scores" and ranker.keeps_vectors:
            raise UserError("keep_vectors needs one final model. Use final=mean_adapters or refit.")
