"""Mistakes that the user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

from rankstack.core.synonyms import SYNONYMS


class UserError(Exception):
    """A problem with the config, data or environment. The CLI prints it without a traceback and exits 2."""


def unknown(what: str, name: str, valid: Iterable[str]) -> UserError:
    """The error for a name that doesn't exist, with the nearest one that does."""
    if what == "setting" and name in SYNONYMS:
        return UserError(f"unknown setting '{name}'. {SYNONYMS[name].suggestion()}")
    choices = sorted(valid)
    if nearest := get_close_matches(name, choices, n=1):
        return UserError(f"unknown {what} '{name}'. Did you mean '{nearest[0]}'?")
    return UserError(f"unknown {what} '{name}'. Choose from: {', '.join(choices) or '(none)'}.")


def out_of_memory() -> UserError:
    return UserError("the GPU ran out of memory. `rankstack plan` says which settings would make this stage fit.")


def require_extra(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise UserError(f"{purpose} needs {module}. Install rankstack with its [{extra}] extra.")
