"""Train and run ranking cascades from a YAML file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankstack.core.errors import UserError
    from rankstack.planning import plan
    from rankstack.predicting import predict
    from rankstack.running import run

__all__ = ["UserError", "plan", "predict", "run"]

# Imported on first use, so that `rankstack --help` doesn't wait for torch.
_HOMES = {"UserError": "core.errors", "plan": "planning", "predict": "predicting", "run": "running"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rankstack' has no attribute '{name}'")
    return getattr(import_module(f"rankstack.{_HOMES[name]}"), name)
