"""Train and run ranking cascades from a YAML file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankstack.comparing import compare
    from rankstack.core.errors import UserError
    from rankstack.exporting import export
    from rankstack.housekeeping import cache_usage
    from rankstack.launching import join
    from rankstack.planning import plan
    from rankstack.predicting import predict
    from rankstack.ranking import Ranker, load
    from rankstack.running import run

__all__ = ["Ranker", "UserError", "cache_usage", "compare", "export", "join", "load", "plan", "predict", "run"]

# Imported on first use, so that `rankstack --help` doesn't wait for torch.
_HOMES = {
    "Ranker": "ranking",
    "UserError": "core.errors",
    "cache_usage": "housekeeping",
    "compare": "comparing",
    "export": "exporting",
    "join": "launching",
    "load": "ranking",
    "plan": "planning",
    "predict": "predicting",
    "run": "running",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rankstack' has no attribute '{name}'")
    return getattr(import_module(f"rankstack.{_HOMES[name]}"), name)
