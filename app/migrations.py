"""Brings the manifest of a run that an earlier release saved up to today's format. Its files are never rewritten."""

from collections.abc import Callable
from typing import Any

Manifest = dict[str, Any]


def _from_format_1(manifest: Manifest) -> None:
    """Where a default has changed, spell out the one that the run was trained under."""


MIGRATIONS: list[Callable[[Manifest], None]] = [_from_format_1]
FORMAT = len(MIGRATIONS) + 1


def migrate(manifest: Manifest) -> Manifest:
    """Change a finished run's manifest in place, and return it."""
    for step in MIGRATIONS[manifest["format"] - 1 :]:
        step(manifest)
    return manifest
