"""The one model that a process holds for scoring."""

from pathlib import Path
from typing import Any

from rankstack.backbones.engines.spare import spare
from rankstack.backbones.runtime import Runtime
from rankstack.stages.base import AppliedStage, Model


class Slot:
    """Where a model has the same base as the one before it, only their adapters are swapped."""

    def __init__(self) -> None:
        self.model: Model | None = None

    def load(self, stage: AppliedStage[Any], folder: Path, runtime: Runtime) -> Model:
        checkpoint = stage.checkpoint(folder)
        with spare.wanted():
            self._close()
            spare.release(unless=checkpoint.base if checkpoint else None)
            runtime.free_memory()
            self.model = stage.load(folder, runtime)
        return self.model

    def clear(self, runtime: Runtime) -> None:
        self._close()
        spare.release()
        runtime.free_memory()

    def _close(self) -> None:
        model, self.model = self.model, None
        if model is not None:
            model.close()
