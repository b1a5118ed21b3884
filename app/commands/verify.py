"""`verify`: check that a bundle's models score here as they did where it was exported."""

import tempfile
from dataclasses import dataclass
from typing import Any

from rankstack.artifacts.bundle import probes
from rankstack.artifacts.saved_run import TRUST, SavedRun
from rankstack.core.errors import UserError
from rankstack.core.files import StrPath
from rankstack.recipes import loader
from rankstack.reports.display import Block, Displayed


@dataclass(frozen=True, repr=False)
class Verification(Displayed):
    stages: dict[str, probes.Agreement]

    @property
    def failures(self) -> list[str]:
        return [name for name, agreement in self.stages.items() if not agreement.holds]

    def blocks(self) -> list[Block]:
        rows = [
            {"stage": name, "measure": each.measure, "found": each.value, "at least": each.least}
            for name, each in self.stages.items()
        ]
        verdict = "Every model scores as it did at export."
        if self.failures:
            verdict = (
                f"Not as at export: {', '.join(self.failures)}. Check that each base model is the one that the run "
                "was trained on. If it is, try runtime.fast_paths=false, or another runtime.precision or engine."
            )
        return [rows, verdict] if rows else [verdict]


def verify(bundle: StrPath, *overrides: str, **settings: Any) -> Verification:
    """Score a bundle's probes, and compare with the scores that were saved at export.

    Args:
        bundle: The folder that `export` wrote.
        overrides, settings: As for `predict`. Only those count that say which models run, and where and how.
    """
    saved, given = SavedRun(bundle), loader.read_overrides(overrides, settings)
    if not (saved.is_bundle and (saved.folder / probes.FOLDER).is_dir()):
        raise UserError(f"{bundle} has no probes. `rankstack export` saves them for each stage with a backbone.")
    values = {key: given[key] for key in ("profile", "runtime", "submit", TRUST) if key in given}
    values["stages"] = _backbones_only(given.get("stages", {}))
    with tempfile.TemporaryDirectory(prefix="rankstack-") as cache:  # so that no saved reply stands in for a model
        return Verification(probes.score(saved, saved.open(values | {"cache": cache})))


def _backbones_only(stages: Any) -> Any:
    """What is malformed stays, for the recipe to refuse."""
    if not (isinstance(stages, dict) and all(isinstance(each, dict) for each in stages.values())):
        return stages
    return {name: {"backbone": each["backbone"]} for name, each in stages.items() if "backbone" in each}
