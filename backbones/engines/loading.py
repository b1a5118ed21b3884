"""Loads a checkpoint's weights onto their devices, in their precision."""

from typing import Any

import torch

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BITSANDBYTES
from rankstack.backbones.engines.base import Output
from rankstack.backbones.engines.spare import Origin, spare
from rankstack.backbones.memory import Placement, place
from rankstack.backbones.runtime import Runtime
from rankstack.core.errors import require_extra

# The kernels that gptqmodel picks by itself pass no gradient back, and say nothing about it.
TRAINABLE_KERNELS = {"gptq": "torch", "awq": "torch_awq"}


def load_model(
    checkpoint: Checkpoint, output: Output, runtime: Runtime, dtype: torch.dtype, trainable: bool
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that the checkpoint lacks. It may be one that is loaded already."""
    auto_classes: dict[Output, Any] = {
        "token_states": checkpoint.family.body,
        "last_state": checkpoint.family.body,
        "token_logits": checkpoint.language_model_class,
        "class_logits": "AutoModelForSequenceClassification",
        "masked_logits": "AutoModelForMaskedLM",
    }
    auto_class, placement = auto_classes[output], Placement() if trainable else place(checkpoint, runtime)
    # An embedder's base can serve a reranker next only if it has its output layer.
    has_idle_head = spare.is_wanted and output == "last_state" and _was_saved_with_a_head(checkpoint)
    if has_idle_head:
        auto_class = auto_classes["token_logits"]
    quantizes = bool(checkpoint.config.quantize or placement.quantize)
    origin = None
    if checkpoint.is_causal and not trainable and output != "class_logits":
        config = checkpoint.config
        settings = (auto_class, dtype, quantizes, placement.gpus, config.layers, config.trust_remote_code, runtime)
        origin = Origin(checkpoint.base, settings)
    if (model := spare.take(origin)) is not None:
        return model, set()

    model, lacking = _load(checkpoint, auto_class, runtime, dtype, placement, trainable)
    if origin and not lacking:
        spare.register(model, origin)
    return model, {name for name in lacking if not has_idle_head or name.startswith(f"{model.base_model_prefix}.")}


def _was_saved_with_a_head(checkpoint: Checkpoint) -> bool:
    """As a plain language model, whose body is then what `AutoModel` loads."""
    architecture = checkpoint.architecture
    is_plain = architecture is checkpoint.text_architecture and not checkpoint.config.trust_remote_code
    return is_plain and any(name.endswith("ForCausalLM") for name in architecture.architectures or ())


def _load(
    checkpoint: Checkpoint, auto_class: str, runtime: Runtime, dtype: torch.dtype, placement: Placement, trainable: bool
) -> tuple[Any, set[str]]:
    import transformers

    # Under FSDP no GPU ever holds the whole model: each takes its share from the host's memory.
    arguments: dict[str, Any] = {"device_map": {"": "cpu" if runtime.shards_weights else runtime.torch_device()}}
    if placement.gpus > 1:
        arguments = {
            "device_map": "balanced",
            "max_memory": dict.fromkeys(range(placement.gpus), int(runtime.gpu_bytes)),
        }
    if checkpoint.config.quantize or placement.quantize:
        require_extra(*BITSANDBYTES, "loading a model in 4 bits")
        arguments["quantization_config"] = in_nf4(dtype)
    if auto_class == "AutoModelForSequenceClassification":
        arguments["ignore_mismatched_sizes"] = True  # a head with other labels is replaced
    architecture = checkpoint.architecture
    if trainable and checkpoint.quantization in TRAINABLE_KERNELS:
        architecture.quantization_config["backend"] = TRAINABLE_KERNELS[checkpoint.quantization]
    if checkpoint.quantization == "bitsandbytes":  # it may have been saved for bf16, which a T4 lacks
        architecture.quantization_config["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    architecture.use_cache = checkpoint.text_architecture.use_cache = (
        False  # a cache would let packed sequences see each other
    )
    model, report = checkpoint.load(
        getattr(transformers, auto_class),
        config=architecture,
        dtype=dtype,
        output_loading_info=True,
        **arguments,
    )
    for module in model.modules():
        # On some CPUs, bitsandbytes repacks a layer for good at its first evaluation, and it can't train after.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if placement.gpus > 1:
        _positions_on(runtime.torch_device(), model)
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _positions_on(device: torch.device, model: Any) -> None:
    """A device map puts the rotary embeddings last, though they run first, so a pass would begin on a busy GPU."""
    from accelerate.hooks import remove_hook_from_module

    if (rotary := getattr(model.get_decoder(), "rotary_emb", None)) is not None:
        remove_hook_from_module(rotary).to(device)


def in_nf4(compute_dtype: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )
