"""The stages of a recipe, and how they depend on each other."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack import registry
from rankstack.core.data import SIDES, RankingSet, Side
from rankstack.core.errors import UserError, unknown
from rankstack.core.templates import Template
from rankstack.recipe import Recipe, about
from rankstack.stages.base import TRAIN, Model, Product, Stage


class Graph:
    def __init__(self, recipe: Recipe, sets_with_copies: Collection[str] = ()) -> None:
        """Only the training data can tell which external sets repeat its queries, so `Fitting` gives those."""
        self.recipe, self.sets_with_copies = recipe, sets_with_copies
        self.stages: dict[str, Stage[Any]] = {
            name: registry.stage_class(config.kind)(name, config, recipe.plugin, recipe.cache)
            for name, config in recipe.stages.items()
        }
        for name in self.stages:
            with about(f"stages.{name}"):
                self._check_references(name)
        try:
            TopologicalSorter({name: self.needs(name) for name in self.stages}).prepare()
        except CycleError as error:
            raise UserError(f"stages need each other in a cycle: {' → '.join(error.args[1])}.") from None
        if recipe.until:
            self._check_makes(recipe.until, "scores")
        self.order = _upstream([recipe.until] if recipe.until else self.stages, self.needs)
        if not self.rankers:
            raise UserError("no stage of this recipe makes scores.")
        if recipe.submit and not recipe.until:
            self._check_makes(recipe.submit, "scores")

    @property
    def rankers(self) -> list[str]:
        return [name for name in self.order if self.stages[name].makes == "scores"]

    @cached_property
    def predictors(self) -> list[str]:
        """The stages that run on the test set: the chosen one or else all that no other needs, and what they read."""
        needed = {each for name in self.order for each in self.needs(name)}
        chosen = self.recipe.until or self.recipe.submit
        return _upstream(
            [chosen] if chosen else [name for name in self.rankers if name not in needed] or self.rankers[-1:],
            self.reads,
        )

    def reads(self, name: str) -> list[str]:
        """The stages whose scores or text this stage reads when it is applied."""
        return [*self.stages[name].inputs, *self._fields_in(self.stages[name].templates())]

    def fit_reads(self, name: str) -> list[str]:
        return [*self.stages[name].fit_inputs, *self._fields_in(self.stages[name].fit_templates())]

    def start(self, name: str) -> str | None:
        """The stage whose model this one starts from."""
        start = self.stages[name].init_from
        return start if start in self.stages else None

    def needs(self, name: str) -> list[str]:
        made_rows = [each for each in self.stages[name].training_sets if each in self.stages]
        return [*self.reads(name), *self.fit_reads(name), *made_rows, *filter(None, [self.start(name)])]

    def cascade(self, name: str) -> list[str]:
        """The stages that run, in order, to give this stage's scores for new data."""
        return _upstream([name], self.reads)

    def upstream(self, name: str) -> list[str]:
        """The stage, and all that have to be trained for it."""
        return _upstream([name], self.needs)

    def soonest_first(self) -> list[str]:
        """The predictors in the order that gives a ranking soonest, and leaves the rerankers what time is left."""

        def lateness(name: str) -> tuple[bool, bool]:
            stages = [self.stages[each] for each in self.cascade(name)]
            return any(each.can_skip for each in stages), any(each.backbone for each in stages)

        return _upstream(sorted((name for name in self.predictors if name in self.rankers), key=lateness), self.reads)

    @contextmanager
    def loaded(self, name: str, folder: Path) -> Iterator[Model]:
        """A stage's model, in this process."""
        with closing(self.stages[name].view(for_training=False).load(folder, self.recipe.runtime)) as model:
            yield model
        self.recipe.runtime.free_memory()

    def check_data(self, data: RankingSet, folds: pd.Series) -> None:
        self.check_templates(data)
        for name in self.order:
            with about(f"stages.{name}"):
                self.stages[name].check(data, folds)

    def check_templates(self, data: RankingSet) -> None:
        made = {name: self.stages[name].config.side for name in self._making("a field")}
        fields = {side: [*data.fields(side), *(name for name in made if made[name] == side)] for side in SIDES}
        for name in self.order:
            with about(f"stages.{name}"):
                if name in made and fields[made[name]].count(name) > 1:
                    raise UserError("the task has a field of this name. Rename the stage.")
                for template, readable in self.stages[name].fit_templates():
                    template.check({side: fields[side] for side in readable}, data.ordered)

    def check_fields(self, data: RankingSet, *sides: Side) -> None:
        """Refuse rows to be scored that lack a field which a template reads."""
        wanted = {
            (slot.side or readable[0], slot.field)
            for name in self.predictors
            for template, readable in self.stages[name].templates()
            for slot in template.slots
            if slot.field not in self.stages and not any(slot.field in data.table(each) for each in readable[1:])
        }
        for side in sides or SIDES:
            if lacking := sorted(field for own, field in wanted if own == side and field not in data.table(side)):
                raise UserError(f"each {side} needs {', '.join(lacking)}. Give an empty text where there is none.")

    def _fields_in(self, templates: list[tuple[Template, tuple[Side, ...]]]) -> list[str]:
        read = dict.fromkeys(slot.field for template, _ in templates for slot in template.slots)
        return [field for field in read if field in self._making("a field")]

    def _making(self, product: Product) -> list[str]:
        return [name for name, stage in self.stages.items() if stage.makes == product]

    def _check_makes(self, name: str, product: Product) -> None:
        if name not in self.stages:
            raise unknown("stage", name, self._making(product))
        if self.stages[name].makes != product:
            raise UserError(f"the stage '{name}' makes {self.stages[name].makes}, not {product}.")

    def _check_references(self, name: str) -> None:
        stage = self.stages[name]
        for other in (*stage.inputs, *stage.fit_inputs):
            self._check_makes(other, "scores")
        for other in stage.vector_inputs:
            if not getattr(self.stages[other].config, "keep_vectors", False):
                raise UserError(f"it reads the vectors of '{other}', which must be a two_tower with keep_vectors=true.")
        for rows in stage.training_sets:
            if rows not in (sets := [TRAIN, *self.recipe.sets, *self._making("rows")]):
                raise unknown("training set", rows, sets)
        if start := self.start(name):
            ours, theirs = stage.backbone, self.stages[start].backbone
            if not (ours and theirs and ours.model == theirs.model):
                raise UserError(f"it starts from '{start}', so both need the same backbone.model.")
        elif stage.init_from and not any(Path(stage.init_from).glob("*config.json")):
            raise UserError(
                f"init_from is no folder with a model, and an {unknown('stage', stage.init_from, self.stages)}"
            )

    # The fold rules that follow from the recipe. Predicting needs none of them.

    def trains_per_fold(self, name: str) -> bool:
        """Whether real labels reach its model, by any path. It must then leave out the fold that it validates."""
        return name in self._per_fold

    def own_folds(self, name: str) -> list[int]:
        split = self.recipe.split
        default = split.default_folds if self.trains_per_fold(name) else range(split.folds)
        return sorted(set(self.stages[name].config.folds or default))

    def honest_folds(self, name: str) -> list[int]:
        """The folds that it has a model for, as has every stage whose output goes into its scores or its training.

        A start and a maker of rows train for whichever fold is asked of them, so only what they read counts.
        """
        read = [other for each in self.upstream(name) for other in (*self.reads(each), *self.fit_reads(each))]
        return sorted(set.intersection(*(set(self.own_folds(each)) for each in {name, *read})))

    @cached_property
    def reported_folds(self) -> list[int]:
        """All stages are validated on the same rows, so that their metrics compare."""
        return sorted(set(self.recipe.split.default_folds).intersection(*map(self.honest_folds, self.rankers)))

    def trains_per_pair_of_folds(self, name: str) -> bool:
        """Whether it is cheap enough to leave out two folds: the one that it scores, and its reader's."""
        return self.trains_per_fold(name) and self._is_cheap(name)

    def scores_per_pair_of_folds(self, name: str) -> bool:
        """Whether it scores a fold anew for each of its reader's folds. A costly stage does only if much would leak."""
        behind = filter(self.trains_per_fold, self.cascade(name))
        return self._is_cheap(name) or any(self.stages[each].memorises_labels for each in behind)

    def check_folds(self) -> None:
        for name in self.order:
            with about(f"stages.{name}"):
                self._check_folds(name)
        if not self.reported_folds:
            raise UserError("the stages have no fold in common to validate on. Give each the split's fold 0.")

    @cached_property
    def _per_fold(self) -> set[str]:
        found: set[str] = set()
        for name in _upstream(self.stages, self.needs):
            stage = self.stages[name]
            read = [other for each in self.fit_reads(name) for other in self.cascade(each)]
            from_rows = any(self._varies_by_fold(rows, stage.learns_labels) for rows in stage.training_sets)
            from_stages = bool(stage.training_sets) and not found.isdisjoint(read)
            if self.start(name) in found or (not stage.fuses and (from_rows or from_stages)):
                found.add(name)
        return found

    def _varies_by_fold(self, training_set: str, with_labels: bool) -> bool:
        if training_set in self.stages:  # even the text of generated rows comes from labels
            return True
        if training_set == TRAIN or training_set in self.sets_with_copies:
            return with_labels
        return with_labels and self.recipe.sets[training_set].source is not None

    def _is_cheap(self, name: str) -> bool:
        stage = self.stages[name]
        return not (stage.backbone or stage.distributes or stage.fuses)

    def _check_folds(self, name: str) -> None:
        stage, folds = self.stages[name], self.own_folds(name)
        if folds[-1] >= self.recipe.split.folds:
            raise UserError(f"folds are numbered from 0 to {self.recipe.split.folds - 1}.")
        on_added_rows_only = stage.training_sets and TRAIN not in stage.training_sets
        teachers = self.fit_reads(name) if on_added_rows_only else filter(None, [stage.teacher])
        if any(self.stages[each].fuses for teacher in teachers for each in self.cascade(teacher)):
            raise UserError("a GBDT trains on the validation rows, so it can't teach a stage that they validate.")
        for other in filter(self.trains_per_fold, stage.vector_inputs if stage.saves_vectors else ()):
            if len(self.own_folds(other)) > 1 or self.stages[other].config.final == "refit":
                raise UserError(
                    f"'{other}' needs one model for all rows. Freeze it, or hold out one fold and don't refit."
                )
        if not (self.trains_per_fold(name) and len(folds) > 1):
            return
        if stage.config.final == "mean_adapters" and not stage.can_average:
            raise UserError("this kind of stage has no weights to average. Use final=mean_scores or refit.")
        if stage.config.final == "mean_scores" and getattr(stage.config, "keep_vectors", False):
            raise UserError("keep_vectors needs one final model. Use final=mean_adapters or refit.")


def _upstream(names: Iterable[str], needs: Callable[[str], list[str]]) -> list[str]:
    """These stages and all that they need: each after its needs, and otherwise in the order given."""
    order: list[str] = []

    def visit(name: str) -> None:
        if name not in order:
            for needed in needs(name):
                visit(needed)
            order.append(name)

    for name in names:
        visit(name)
    return order
