"""How much of a GPU a model needs, from its config alone, and so where it goes."""

import copy
from dataclasses import dataclass
from functools import cached_property

import torch

from rankstack.backbones import vllm_limits
from rankstack.backbones.adapters import ADAPTER_CONFIG, projections
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BITSANDBYTES, QUANTISERS
from rankstack.backbones.runtime import GIB, Runtime
from rankstack.core.files import read_json

CUDA_OVERHEAD = 0.75 * GIB  # the context, and the libraries' workspaces
FRAGMENTATION = 1.1
BYTES_A_4BIT_WEIGHT = 0.53  # with its share of the scales
TYPICAL_TOKENS = 512


class Shape:
    """The sizes of a model that decide its memory and its speed."""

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
        # transformers stacks a layer's experts in one tensor, of which a token uses a few slices.
        stacks = [weight for name, weight in model.named_parameters() if "expert" in name and weight.ndim == 3]
        chosen = getattr(described, "num_experts_per_tok", None) or 1
        self.experts: int = sum(weight.numel() for weight in stacks)
        self.active_experts: int = sum(chosen * weight[0].numel() for weight in stacks)
        self.inner_width = getattr(described, "intermediate_size", None) or 4 * self.width
        if stacks:
            shared = sum(shape.numel() for name, shape in self.matrices.items() if "expert" in name)
            self.inner_width = (self.active_experts + shared) // (3 * self.width * self.layers)

        heads = described.num_attention_heads
        head_width = getattr(described, "head_dim", None) or self.width // heads
        self.attention_width = heads * head_width
        self.key_width = (getattr(described, "num_key_value_heads", None) or heads) * head_width
        self.eager_heads = 0 if model._supports_sdpa else heads  # those whose attention weights are held
        self.vocabulary = described.vocab_size

    @cached_property
    def projected(self) -> int:
        return sum(shape.numel() for shape in self.matrices.values())

    @property
    def trained(self) -> int:
        lora = self.checkpoint.config.lora
        return self.adapter_weights(lora.rank) if lora else self.parameters

    def adapter_weights(self, rank: int) -> int:
        lora = self.checkpoint.config.lora
        endings = tuple((lora and lora.targets) or [""])
        return rank * sum(sum(shape) for name, shape in self.matrices.items() if name.endswith(endings))

    def weight_bytes(self, size: int, quantization: str | None) -> float:
        quantised = self.projected if quantization else 0
        if quantization and QUANTISERS.get(quantization) != BITSANDBYTES:  # which replaces only linear layers
            quantised += self.experts
        return (self.parameters - quantised) * size + quantised * BYTES_A_4BIT_WEIGHT

    def vector_bytes(self, size: int) -> int:
        """What one layer makes of one token, besides its attention weights."""
        # Counted in vectors. Under autocast, each projection keeps a copy of its input, and norms keep float32.
        narrow = 9 if size == 4 else 18 if self.checkpoint.is_causal else 13
        wide = 4 if self.checkpoint.is_causal else 2  # a gated feed-forward block keeps twice as much
        return int(size * (narrow * self.width + wide * self.inner_width))

    @property
    def attention_bytes(self) -> int:
        """What one layer makes of one pair of tokens: weights in float32, and again in half precision."""
        return int(6 * self.eager_heads)

    def layer_bytes(self, size: int) -> int:
        """What one layer keeps of one token for the backward pass."""
        return self.vector_bytes(size) + self.attention_bytes * (self.checkpoint.config.max_tokens or TYPICAL_TOKENS)


def training_bytes(shape: Shape, runtime: Runtime, recomputing: bool) -> float:
    """On each GPU, with a full micro-batch."""
    size, checkpoint = runtime.dtype.itemsize, shape.checkpoint
    state = 16 * shape.trained  # in float32: the weight, its gradient and two moments
    if checkpoint.config.lora:
        state += int(shape.weight_bytes(size, checkpoint.quantization))
    in_layers = shape.projected + shape.experts
    if runtime.fsdp and shape.layers:
        unsharded = 1 - in_layers / shape.parameters * (1 - 2 / shape.layers)
        state = int(state * (unsharded + (1 - unsharded) / runtime.trainer_count))
    kept = shape.layer_bytes(size) * (2 if recomputing else shape.layers + 1) + shape.layers * shape.width * 4
    casts = 0 if checkpoint.config.lora or recomputing or size == 4 else size * in_layers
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


def place(checkpoint: Checkpoint, runtime: Runtime, averaged: int = 1) -> Placement:
    """Full precision before 4 bits, and more replicas before fewer. If nothing fits, the nearest miss.

    `averaged` is how many folds' adapters will make up one that isn't saved yet.
    """
    if runtime.device_type == "cpu":
        return Placement()
    config, total = checkpoint.config, runtime.process_count
    shape, rank = Shape(checkpoint), adapter_rank(checkpoint, averaged)
    splits = [gpus for gpus in range(1, total + 1) if total % gpus == 0]
    if config.engine == "vllm":
        asked = min(config.vllm.get("tensor_parallel_size", 0), total)
        splits = [asked] if asked else splits
        choices = [Placement(gpus, False, _vllm_bytes(shape, runtime, rank, gpus)) for gpus in splits]
    else:
        size, choices = runtime.dtype.itemsize, []
        working = CUDA_OVERHEAD + FRAGMENTATION * shape.layer_bytes(size) * runtime.batch_tokens
        may_quantize = runtime.quantize_to_fit and not checkpoint.quantization and config.engine_traits.quantizes
        for quantize in (False, True) if may_quantize else (False,):
            weights = shape.weight_bytes(size, "nf4" if quantize else checkpoint.quantization)
            weights += 4 * shape.adapter_weights(rank)
            choices += [Placement(gpus, quantize, working + weights / gpus) for gpus in splits]
    return next((each for each in choices if each.gpu_bytes <= runtime.gpu_bytes), choices[-1])


def adapter_rank(checkpoint: Checkpoint, averaged: int = 1) -> int:
    """Of the adapter that scores, or 0 without one. Averaging adapters adds up their ranks."""
    if checkpoint.adapter:
        return int(read_json(checkpoint.adapter / ADAPTER_CONFIG).get("r", 0))
    lora = checkpoint.config.lora
    return averaged * lora.rank if lora and not checkpoint.has_own_weights else 0


def _vllm_bytes(shape: Shape, runtime: Runtime, rank: int, gpus: int) -> float:
    """The least that it starts with on each GPU, and the share of the GPU that it may not touch."""
    checkpoint, size = shape.checkpoint, runtime.dtype.itemsize
    settings = vllm_limits.DEFAULTS | checkpoint.config.vllm
    weights = shape.weight_bytes(size, checkpoint.quantization) / gpus - settings.get("cpu_offload_gb", 0) * GIB
    # Every projection gets a slot of the padded rank. Each GPU holds whole the factor on the residual stream's side.
    slots = sum(shape.width + (sum(matrix) - shape.width) / gpus for matrix in shape.matrices.values())
    adapter = size * slots * vllm_limits.lora_rank(rank) if rank else 0
    cache = size * 2 * shape.layers * shape.key_width * vllm_limits.model_length(checkpoint) / gpus
    activations = size * (6 * shape.width + 3 * shape.inner_width / gpus) * settings["max_num_batched_tokens"]
    sampling = 4 * 4 * shape.vocabulary * settings["max_num_seqs"]  # a few copies of the logits, in float32
    untouched = (1 - settings["gpu_memory_utilization"]) * runtime.gpu_bytes
    return float(CUDA_OVERHEAD + max(weights, 0) + adapter + cache + activations + sampling + untouched)
