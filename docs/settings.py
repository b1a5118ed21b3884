"""Prints settings.md from the settings classes. `make docs` runs it."""

import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from rankstack.commands.plan import PlanConfig
from rankstack.commands.predict import PredictConfig
from rankstack.commands.tune import TuneConfig
from rankstack.core.settings import nested_schema
from rankstack.heads.losses import RankingLoss
from rankstack.recipes import registry
from rankstack.recipes.schema import Recipe
from rankstack.recipes.study import StudyConfig
from rankstack.stages.base import RecallConfig, RerankConfig, StageConfig

OPENING = """# Settings

Every key that a recipe, `predict` or a study takes, generated from the code by `make docs`. [Recipes](recipes.md) and
[Stages](stages.md) explain how they work together.
"""
NAMES = {bool: "true or false", int: "integer", float: "number", str: "text", Path: "path"}
SHARED = {"Every stage": StageConfig, "Stages that list items": RecallConfig, "Stages that rerank": RerankConfig}
SHARED["Every loss"] = RankingLoss


def describe(annotation):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return describe(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (Union, UnionType):
        return ", ".join(describe(each) for each in arguments if each is not NoneType)
    if origin in (list, tuple, dict):
        kind = {list: "list", tuple: "pair", dict: "mapping"}[origin]
        return f"{kind} of {describe(arguments[-1])}".removesuffix(" of anything")
    if annotation is StageConfig:
        return "[stages](#every-stage)"
    if annotation is RankingLoss:
        return "[a loss](#every-loss)"
    if nested_schema(annotation):
        return f"[{title(annotation)}](#{title(annotation).lower()})"
    return NAMES.get(annotation, "anything")


def title(schema):
    return schema.__name__.removesuffix("Config")


def default(name, field):
    if field.is_required():
        return "the task's" if name in ("query", "item", "instruction") else "required"
    if field.default_factory or field.default in (None, {}):
        return ""
    return "its defaults" if nested_schema(type(field.default)) else f"`{json.dumps(field.default, default=str)}`"


def section(heading, schema, pending):
    """A table of the schema's keys, without those that it takes unchanged from a shared section."""
    shared = {name: base for name, base in SHARED.items() if issubclass(schema, base) and schema is not base}
    inherited = {(name, repr(field.default)) for base in shared.values() for name, field in base.model_fields.items()}
    lines = [f"\n{heading}\n"]
    if links := [f"[{name.lower()}](#{name.lower().replace(' ', '-')})" for name in shared]:
        lines.append(f"Also takes the keys of {' and of '.join(links)}.\n")
    lines += ["| key | type | default | |", "| --- | --- | --- | --- |"]
    for name, field in schema.model_fields.items():
        if (name, repr(field.default)) not in inherited:
            text = " ".join((field.description or "").split())
            lines.append(f"| `{name}` | {describe(field.annotation)} | {default(name, field)} | {text} |")
            if (nested := nested_schema(field.annotation)) and nested not in (*pending, StageConfig, RankingLoss):
                pending.append(nested)
    return "\n".join(lines)


def main():
    pending = []
    print(OPENING, section("## Recipe", Recipe, pending), sep="")
    print(section("## Predict", PredictConfig, pending))
    print(section("## Plan", PlanConfig, pending))
    print(section("## Tune", TuneConfig, pending))
    print(section("## Study", StudyConfig, pending))
    for name in sorted(registry.names("tasks")):
        print(section(f"## Task {name}", registry.task_class(name).Config, pending))
    for name, schema in SHARED.items():
        print(section(f"## {name}", schema, pending))
    for kind in sorted(registry.names("heads") | registry.names("stages")):
        print(section(f"## Stage {kind}", registry.stage_class(kind).Config, pending))
    for kind in sorted(registry.names("losses")):
        print(section(f"## Loss {kind}", registry.loss_class(kind), pending))
    for schema in pending:  # it grows as it is read
        print(section(f"## {title(schema)}", schema, pending))


if __name__ == "__main__":
    main()
