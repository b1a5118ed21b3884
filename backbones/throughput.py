"""How long counted work takes: its operations at the device's stated rate, plus its bytes at the stated bandwidth."""

from dataclasses import dataclass
from typing import Self

from rankstack.backbones.memory import Shape
from rankstack.backbones.runtime import Runtime

LAUNCH_SECONDS = 5e-4  # what Python takes to start one layer's kernels, below which no pass goes
# Bytes moved for each that a layer keeps. Eager attention also biases, masks, normalises and casts its weights.
VECTOR_TRAFFIC, ATTENTION_TRAFFIC = 2, 5
ADAPTER_TRAFFIC = 6  # an adapter's output is written, scaled and added: this many moves of a projection's mean side
ATTENTION_EFFICIENCY = 0.5  # of the stated rate: its products are narrow, and it has a mask and a softmax between them
BYTES_A_TRAINED_WEIGHT = 48  # in a step: its gradient is zeroed, added to and clipped, then AdamW reads and writes


@dataclass(frozen=True)
class Counts:
    """Numbers that add up, and scale."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, name) + getattr(other, name) for name in self.__dataclass_fields__))

    def __mul__(self, factor: float) -> Self:
        return type(self)(*(getattr(self, name) * factor for name in self.__dataclass_fields__))


@dataclass(frozen=True)
class Passes(Counts):
    """Through a backbone's layers."""

    count: float = 0
    tokens: float = 0  # padding included
    attended: float = 0  # pairs of tokens


NONE = Passes()


@dataclass(frozen=True)
class Work(Counts):
    forward: Passes = NONE
    backward: Passes = NONE
    steps: float = 0  # of the optimiser
    replies: float = 0
    head_operations: float = 0  # in the matrix products outside the backbone


@dataclass(frozen=True)
class Throughput:
    """Of one model on one device. Without a `shape`, it is a head that has no backbone."""

    shape: Shape | None
    runtime: Runtime
    quantization: str | None = None
    rank: int = 0  # of its adapter
    recomputing: bool = False

    def seconds(self, work: Work) -> float:
        seconds = self._seconds(work.head_operations, 0)
        if (shape := self.shape) is None:
            return seconds
        forward = work.forward + work.backward * self.recomputing
        # A backward pass does each product twice, but frozen weights need no gradient of their own.
        seconds += self._through_layers(shape, forward, products=1)
        seconds += self._through_layers(shape, work.backward * 2, products=0.5 if self.rank else 1)
        return seconds + self._seconds(0, work.steps * shape.trained * BYTES_A_TRAINED_WEIGHT)

    def _through_layers(self, shape: Shape, passes: Passes, products: float) -> float:
        size = self.runtime.dtype.itemsize
        weights = products * (shape.projected + shape.active_experts) + shape.adapter_weights(self.rank)
        attending = shape.layers * shape.attention_width * passes.attended / ATTENTION_EFFICIENCY
        operations = 2 * weights * passes.tokens + 4 * attending
        adapted = ADAPTER_TRAFFIC * size * shape.adapter_weights(1) / 2 / max(shape.layers, 1) if self.rank else 0
        vectors = (VECTOR_TRAFFIC * shape.vector_bytes(size) + adapted) * passes.tokens
        attention = ATTENTION_TRAFFIC * shape.attention_bytes * passes.attended
        read = shape.weight_bytes(size, self.quantization)
        if self.quantization and not shape.checkpoint.config.engine_traits.reads_quantized:
            read += 2 * size * shape.projected  # each matrix is expanded before it is used
        moved = shape.layers * (vectors + attention) + products * read * passes.count
        return max(self._seconds(operations, moved), LAUNCH_SECONDS * shape.layers * passes.count)

    def _seconds(self, operations: float, moved: float) -> float:
        assert self.runtime.tflops
        bandwidth = self.runtime.bandwidth
        return operations / (self.runtime.tflops * 1e12) + (moved / (bandwidth * 1e9) if bandwidth else 0)
