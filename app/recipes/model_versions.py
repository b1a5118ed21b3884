"""Finds, before anything trains, what a recipe needs from outside: models and optional packages."""

from rankstack.backbones.config import BackboneConfig
from rankstack.core.errors import UserError
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import error_context


def pin_models(graph: Graph) -> tuple[Graph, list[UserError]]:
    """The graph with every model tied to an exact version, and what stands in the way of running it."""
    stages, problems = dict(graph.recipe.stages), []
    pins: dict[tuple[str, str | None], BackboneConfig] = {}
    for name in graph.order:
        try:
            with error_context(f"stages.{name}"):
                if backbone := graph.stages[name].backbone:
                    if (model := (backbone.model, backbone.revision)) not in pins:
                        pins[model] = backbone.pinned()
                    pinned = backbone.model_copy(update={"model": pins[model].model, "revision": pins[model].revision})
                    stages[name] = stages[name].model_copy(update={"backbone": pinned})
                graph.stages[name].check_environment()
        except UserError as problem:
            problems.append(problem)
    return Graph(graph.recipe.model_copy(update={"stages": stages})), problems
