"""How much of a GPU a model needs, from its config alone, and so where it goes."""

import copy
from dataclasses import dataclass
from functools import cached_property

import torch

from rankstack.backbones.adapters import projections
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.runtime import GIB, Runtime

CUDA_OVERHEAD = 0.75 * GIB  # the context, and the libraries' workspaces
FRAGMENTATION = 1.1
BYTES_A_4BIT_WEIGHT = 0.53  # with its share of the scales
TYPICAL_TOKENS = 512


class Shape:
    """The sizes of a model that decide its memory."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        import transformers

        self.checkpoint, described = checkpoint, checkpoint.text_architecture
        body, whole = getattr(transformers, checkpoint.family.body), copy.deepcopy(checkpoint.architecture)
        with torch.device("meta"):
            if body is transformers.AutoModel:
                model = body.from_config(whole, trust_remote_code=checkpoint.config.trust_remote_code)
            else:
                model = body(whole)
        self.matrices = {name: model.get_submodule(name).weight.shape for name in projections(model)}
        self.layers, self.width = described.num_hidden_layers, described.hidden_size
        self.parameters: int = sum(weight.numel() for weight in model.parameters())
        if checkpoint.is_causal and not getattr(described, "tie_word_embeddings", True):
            self.parameters += described.vocab_size * self.width
        self.inner_width = getattr(described, "intermediate_size", None) or 4 * self.width
        heads, length = described.num_attention_heads, checkpoint.config.max_tokens or TYPICAL_TOKENS
        self.attention_weights = 0 if model._supports_sdpa else heads * length  # a token's, where they are held

    @cached_property
    def projected(self) -> int:
        return sum(shape.numel() for shape in self.matrices.values())

    @property
    def trained(self) -> int:
        if not (lora := self.checkpoint.config.lora):
            return self.parameters
        endings = tuple(lora.targets or [""])
        return lora.rank * sum(sum(shape) for name, shape in self.matrices.items() if name.endswith(endings))

    def weight_bytes(self, size: int, in_4_bits: bool) -> float:
        return (self.parameters - self.projected) * size + self.projected * (BYTES_A_4BIT_WEIGHT if in_4_bits else size)

    def layer_bytes(self, size: int) -> int:
        """What one layer keeps of one token for the backward pass."""
        # Counted in vectors. Under autocast, each projection keeps a copy of its input, and norms keep float32.
        narrow = 9 if size == 4 else 18 if self.checkpoint.is_causal else 13
        wide = 4 if self.checkpoint.is_causal else 2  # a gated feed-forward block keeps twice as much
        return int(size * (narrow * self.width + wide * self.inner_width) + 6 * self.attention_weights)


def training_bytes(shape: Shape, runtime: Runtime, recomputing: bool) -> float:
    """On each GPU, with a full micro-batch."""
    size, checkpoint = runtime.dtype.itemsize, shape.checkpoint
    state = 16 * shape.trained  # in float32: the weight, its gradient and two moments
    if checkpoint.config.lora:
        state += int(shape.weight_bytes(size, bool(checkpoint.quantization)))
    if runtime.fsdp:
        unsharded = 1 - shape.projected / shape.parameters * (1 - 2 / shape.layers)
        state = int(state * (unsharded + (1 - unsharded) / runtime.trainer_count))
    kept = shape.layer_bytes(size) * (2 if recomputing else shape.layers + 1) + shape.layers * shape.width * 4
    casts = 0 if checkpoint.config.lora or recomputing or size == 4 else size * shape.projected
    return float(CUDA_OVERHEAD + state + FRAGMENTATION * (kept * runtime.batch_tokens + casts))


def recomputes(checkpoint: Checkpoint, runtime: Runtime) -> bool:
    """Whether training uses gradient checkpointing: as the recipe says, or else only if it has to."""
    if (asked := checkpoint.config.gradient_checkpointing) is not None:
        return asked
    return runtime.device_type == "cuda" and training_bytes(Shape(checkpoint), runtime, False) > runtime.gpu_bytes


@dataclass(frozen=True)
class Placement:
    """How a model scores."""

    gpus: int = 1  # that one replica is split across
    quantize: bool = False  # to 4 bits, though the recipe didn't ask
    gpu_bytes: float = 0


def place(checkpoint: Checkpoint, runtime: Runtime) -> Placement:
    """Full precision before 4 bits, and more replicas before fewer. If nothing fits, the nearest miss."""
    if runtime.device_type == "cpu":
        return Placement()
    shape, size, total = Shape(checkpoint), runtime.dtype.itemsize, runtime.process_count
    working = CUDA_OVERHEAD + FRAGMENTATION * shape.layer_bytes(size) * runtime.batch_tokens
    may_quantize = runtime.quantize_to_fit and not checkpoint.quantization and checkpoint.config.engine_traits.quantizes
    adapter = 4 * shape.trained if checkpoint.config.lora else 0
    choices = []
    for quantize in (False, True) if may_quantize else (False,):
        weights = shape.weight_bytes(size, quantize or bool(checkpoint.quantization)) + adapter
        splits = [gpus for gpus in range(1, total + 1) if total % gpus == 0]
        choices += [Placement(gpus, quantize, working + weights / gpus) for gpus in splits]
    return next((each for each in choices if each.gpu_bytes <= runtime.gpu_bytes), choices[-1])
