"""Loads a checkpoint's weights onto their devices, in their precision."""

from typing import Any

import torch

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BITSANDBYTES
from rankstack.backbones.engines.base import Output
from rankstack.backbones.memory import Placement, place
from rankstack.backbones.runtime import Runtime
from rankstack.core.errors import require_extra

# The kernels that gptqmodel picks by itself pass no gradient back, and say nothing about it.
TRAINABLE_KERNELS = {"gptq": "torch", "awq": "torch_awq"}


def load_model(
    checkpoint: Checkpoint, output: Output, runtime: Runtime, dtype: torch.dtype, trainable: bool
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that the checkpoint lacks."""
    import transformers

    auto_classes: dict[Output, Any] = {
        "token_states": checkpoint.family.body,
        "last_state": checkpoint.family.body,
        "token_logits": checkpoint.language_model_class,
        "class_logits": "AutoModelForSequenceClassification",
        "masked_logits": "AutoModelForMaskedLM",
    }
    placement = Placement() if trainable else place(checkpoint, runtime)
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
    if output == "class_logits":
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
        getattr(transformers, auto_classes[output]),
        config=architecture,
        dtype=dtype,
        output_loading_info=True,
        **arguments,
    )
    for module in model.modules():
        # On some CPUs, bitsandbytes repacks a layer for good at its first evaluation, and it can't train after.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def in_nf4(compute_dtype: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )
