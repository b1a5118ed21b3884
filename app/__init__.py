"""Train and run ranking cascades from a YAML file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankstack.commands.cache import cache_usage
    from rankstack.commands.compare import compare
    from rankstack.commands.evaluate import evaluate
    from rankstack.commands.export import export
    from rankstack.commands.join import join
    from rankstack.commands.load import Ranker, load
    from rankstack.commands.plan import plan
    from rankstack.commands.predict import predict
    from rankstack.commands.run import run
    from rankstack.commands.tune import tune
    from rankstack.commands.verify import verify
    from rankstack.core.errors import UserError

__all__ = [
    "Ranker",
    "UserError",
    "cache_usage",
    "compare",
    "evaluate",
    "export",
    "join",
    "load",
    "plan",
    "predict",
    "run",
    "tune",
    "verify",
]

# Imported on first use, so that `rankstack --help` doesn't wait for torch. Other names are their modules'.
_HOMES = {"Ranker": "commands.load", "UserError": "core.errors", "cache_usage": "commands.cache"}


def __dir__() -> list[str]:
    return list(__all__)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rankstack' has no attribute '{name}'")
    return getattr(import_module("rankstack." + _HOMES.get(name, f"commands.{name}")), name)
