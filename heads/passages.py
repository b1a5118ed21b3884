"""What heads share that can score a long item by its best passage."""

from abc import abstractmethod

from pydantic import PositiveInt

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.input_format import InputFormat
from rankstack.core.data import Side
from rankstack.heads.base import TextHeadConfig


class PassagesConfig(TextHeadConfig):
    passages: PositiveInt = 1
    """Read an item that doesn't fit in up to this many overlapping [passages](stages.md#long-texts), and score it
    by the best."""

    @abstractmethod
    def formats(self, checkpoint: Checkpoint) -> dict[Side, InputFormat]:
        """How its model reads each side."""
