"""The stages of a recipe, and how they depend on each other."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import pandas as pd

from rankstack.core.data import SIDES, RankingSet, Side
from rankstack.core.errors import UserError, unknown
from rankstack.recipes import registry
from rankstack.recipes.schema import Recipe, error_context
from rankstack.stages.base import (
    TRAIN,
    AppliedStage,
    BaseStage,
    FieldStage,
    FusionStage,
    Model,
    RerankStage,
    RowsStage,
    Stage,
    Templates,
)


class Graph:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.stages: dict[str, BaseStage[Any]] = {
            name: registry.stage_class(config.kind)(name, config, recipe.plugin, recipe.cache)
            for name, config in recipe.stages.items()
        }
        self.applied: dict[str, AppliedStage[Any]] = self._of_class(AppliedStage)
        self.field_makers: dict[str, FieldStage[Any]] = self._of_class(FieldStage)
        self.row_makers: dict[str, RowsStage[Any]] = self._of_class(RowsStage)
        self.rerankers: dict[str, RerankStage[Any]] = self._of_class(RerankStage)
        self.fusions: dict[str, FusionStage[Any]] = self._of_class(FusionStage)
        self._scorers: dict[str, Stage[Any]] = self._of_class(Stage)
        for name in self.stages:
            with error_context(f"stages.{name}"):
                self._check_references(name)
        try:
            TopologicalSorter({name: self.needs(name) for name in self.stages}).prepare()
        except CycleError as error:
            raise UserError(f"stages need each other in a cycle: {' → '.join(error.args[1])}.") from None
        if recipe.until:
            self._check_makes_scores(recipe.until)
        self.order = _upstream([recipe.until] if recipe.until else self.stages, self.needs)
        self.rankers = {name: self._scorers[name] for name in self.order if name in self._scorers}
        if not self.rankers:
            raise UserError("no stage of this recipe makes scores.")
        if recipe.submit and not recipe.until:
            self._check_makes_scores(recipe.submit)

    @cached_property
    def predictors(self) -> list[str]:
        """The stages that run on the test set: the chosen one or else all that no other needs, and what they read."""
        needed = {each for name in self.order for each in self.needs(name)}
        chosen = self.recipe.until or self.recipe.submit
        last = [name for name in self.rankers if name not in needed] or list(self.rankers)[-1:]
        return _upstream([chosen] if chosen else last, self.reads)

    def reads(self, name: str) -> list[str]:
        """The stages whose scores or text this stage reads when it is applied."""
        stage = self.applied.get(name)
        return [*stage.inputs, *self._fields_in(stage.templates())] if stage else []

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
            stages = [self.applied[each] for each in self.cascade(name)]
            return any(each.fallback for each in stages), any(each.backbone for each in stages)

        return _upstream(sorted((name for name in self.predictors if name in self.rankers), key=lateness), self.reads)

    @contextmanager
    def loaded(self, name: str, folder: Path) -> Iterator[Model]:
        """A stage's model, in this process."""
        with closing(self.applied[name].view(for_training=False).load(folder, self.recipe.runtime)) as model:
            yield model
        self.recipe.runtime.free_memory()

    def without_labels(self) -> "Graph":
        """These stages as they run on data that has no labels, if they can."""
        stages = {name: stage.without_labels() for name, stage in self.stages.items()}
        graph = Graph(self.recipe.model_copy(update={"stages": stages}))
        for name in graph.order:
            if graph.stages[name].training_sets or (name in graph.applied and graph.applied[name].weighs):
                raise UserError(
                    f"stages.{name} learns from labels, and the data has none. Add some, or use only stages that learn "
                    "nothing: lexical, import, a pretrained model with train=null, and a blend with fixed weights."
                )
        return graph

    def check_data(self, data: RankingSet, folds: pd.Series) -> None:
        self.check_templates(data)
        for name in self.order:
            with error_context(f"stages.{name}"):
                self.stages[name].check(data, folds)

    def check_templates(self, data: RankingSet) -> None:
        made = {name: stage.side for name, stage in self.field_makers.items()}
        fields = {side: [*data.fields(side), *(name for name in made if made[name] == side)] for side in SIDES}
        for name in self.order:
            with error_context(f"stages.{name}"):
                if name in made and fields[made[name]].count(name) > 1:
                    raise UserError("the task has a field of this name. Rename the stage.")
                for template, readable in self.stages[name].fit_templates():
                    template.check({side: fields[side] for side in readable}, data.ordered)

    def check_fields(self, data: RankingSet, *sides: Side) -> None:
        """Refuse rows to be scored that lack a field which a template reads."""
        wanted = {
            (slot.side or readable[0], slot.field)
            for template, readable in self._scoring_templates
            for slot in template.slots
            if slot.field not in self.stages and not any(slot.field in data.table(each) for each in readable[1:])
        }
        for side in sides or SIDES:
            if lacking := sorted(field for own, field in wanted if own == side and field not in data.table(side)):
                raise UserError(f"each {side} needs {', '.join(lacking)}. Give an empty text where there is none.")

    @cached_property
    def _scoring_templates(self) -> Templates:
        return [each for name in self.predictors for each in self.applied[name].templates()]

    def _fields_in(self, templates: Templates) -> list[str]:
        read = dict.fromkeys(slot.field for template, _ in templates for slot in template.slots)
        return [field for field in read if field in self.field_makers]

    def _of_class(self, kind: type) -> dict[str, Any]:
        return {name: stage for name, stage in self.stages.items() if isinstance(stage, kind)}

    def _check_makes_scores(self, name: str) -> None:
        if name not in self.stages:
            raise unknown("stage", name, self._scorers)
        if name not in self._scorers:
            raise UserError(f"the stage '{name}' makes {self.stages[name].makes}, not scores.")

    def _check_references(self, name: str) -> None:
        stage = self.stages[name]
        for other in (*(self.applied[name].inputs if name in self.applied else ()), *stage.fit_inputs):
            self._check_makes_scores(other)
        for other in self._scorers[name].vector_inputs if name in self._scorers else ():
            if not self._scorers[other].keeps_vectors:
                raise UserError(f"it reads the vectors of '{other}', which must be a two_tower with keep_vectors=true.")
        for rows in stage.training_sets:
            if rows not in (sets := [TRAIN, *self.recipe.sets, *self.row_makers]):
                raise unknown("training set", rows, sets)
        if start := self.start(name):
            ours, theirs = stage.backbone, self.stages[start].backbone
            if not (ours and theirs and ours.model == theirs.model):
                raise UserError(f"it starts from '{start}', so both need the same backbone.model.")
        elif stage.init_from and not any(Path(stage.init_from).glob("*config.json")):
            raise UserError(
                f"init_from is no folder with a model, and an {unknown('stage', stage.init_from, self.stages)}"
            )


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
