"""Brings the manifest of a run that an earlier release saved up to today's format. Its files are never rewritten."""

from collections.abc import Callable
from typing import Any

Manifest = dict[str, Any]


FORMAT_1_DEFAULTS: dict[str, dict[str, Any]] = {  # by kind. Templates, `readout` and `answers` were always saved
    "lexical": {"tokenizer": "simple", "language": "english", "stem": False, "k1": 1.5, "b": 0.75},
    "two_tower": {"similarity": "cosine", "append_eos": True},
    "pairwise": {"prompt": "", "token_types": True},
    "gbdt": {"shrink": False},
}


def _from_format_1(manifest: Manifest) -> None:
    """Where a default has changed, spell out the one that the run was trained under."""
    recipe = manifest["recipe"]
    is_deep = recipe["task"]["name"] == "retrieval" and recipe["task"]["depth"] > 100
    for stage in recipe["stages"].values():
        stage |= FORMAT_1_DEFAULTS.get(stage["kind"], {})
        if stage.keys() >= {"input", "gate", "train"}:  # a head that reranks
            stage.setdefault("combine", False)
        if is_deep and "train_depth" in stage and "gate" not in stage:  # a search, which didn't follow task.depth
            stage["depth"] = stage.get("depth") or stage["train_depth"] or 100


MIGRATIONS: list[Callable[[Manifest], None]] = [_from_format_1]
FORMAT = len(MIGRATIONS) + 1


def migrate(manifest: Manifest) -> Manifest:
    """Change a finished run's manifest in place, and return it."""
    for step in MIGRATIONS[manifest["format"] - 1 :]:
        step(manifest)
    return manifest
