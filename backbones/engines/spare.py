"""The base model that a closed engine has left loaded, for the next one to put its own adapter on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from rankstack.backbones.engines.base import free_weights

Source = tuple[str, str | None]  # as `Checkpoint.base`


class Origin(NamedTuple):
    source: Source
    settings: object  # all else that decides the model's class, precision and devices


class Spare:
    """It holds one model at most, and never one that an engine is using."""

    def __init__(self) -> None:
        self.is_wanted = False
        self._model: nn.Module | None = None
        self._origins: WeakKeyDictionary[nn.Module, Origin] = WeakKeyDictionary()

    @contextmanager
    def wanted(self) -> Iterator[None]:
        """Meanwhile, an engine that is closed leaves its base here."""
        self.is_wanted = True
        try:
            yield
        finally:
            self.is_wanted = False

    def register(self, model: nn.Module, origin: Origin) -> None:
        self._origins[model] = origin

    def accepts(self, model: nn.Module) -> bool:
        return self.is_wanted and model in self._origins

    def keep(self, model: nn.Module) -> None:
        self.release()
        self._model = model

    def take(self, origin: Origin | None) -> nn.Module | None:
        """The model if it has this origin. Any other is released, to make room."""
        if self._model is not None and self._origins[self._model] != origin:
            self.release()
        model, self._model = self._model, None
        return model

    def release(self, unless: Source | None = None) -> None:
        if self._model is not None and self._origins[self._model].source != unless:
            free_weights(self._model)
            self._model = None
            torch.cuda.empty_cache()


spare = Spare()  # one a process, as the GPUs' memory is
