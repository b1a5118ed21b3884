"""`Transformer`: a pretrained model, loaded, tuned, run in micro-batches and saved."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from rankstack.backbones import unpadded
from rankstack.backbones.adapters import load_adapter, new_adapter, save_adapter
from rankstack.backbones.batching import by_length, in_original_order, pad
from rankstack.backbones.checkpoint import Checkpoint, quietly
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array, chunks
from rankstack.core.errors import UserError
from rankstack.core.progress import progress

PASS_COST = 32  # one more forward pass costs about as much as padding of the token budget over this
MOST_PASSES_HELD = 4  # a loss over more tokens than this many budgets always caches gradients
# The kernels that gptqmodel picks by itself pass no gradient back, and say nothing about it.
TRAINABLE_KERNELS = {"gptq": "torch", "awq": "torch_awq"}

Reader = Callable[[Any, Tensor, Array], Tensor]
"""From the model's output, the attention mask and the sequences' indices: one row for each sequence."""


class Backbone(nn.Module):
    def close(self) -> None:
        """Free its memory for the next stage. Dropping it is not enough: libraries keep tracebacks that hold it."""
        for tensor in (*self.parameters(), *self.buffers()):  # AWQ and GPTQ keep their weights in buffers
            tensor.grad, tensor.data = None, tensor.data.new_empty(0)


class Transformer(Backbone):
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, auto_class: str, runtime: Runtime, trainable: bool
    ) -> None:
        super().__init__()
        if checkpoint.quantization == "awq" and runtime.device_type == "cuda":
            runtime = runtime.model_copy(update={"precision": "fp16"})  # all that its kernels take
        self.checkpoint, self.tokenizer, self.runtime = checkpoint, tokenizer, runtime
        self.device = runtime.torch_device()
        self.batch_tokens = runtime.batch_tokens
        self.cache_gradients = False
        config = checkpoint.config

        tunes_all = trainable and not (config.lora or checkpoint.adapter)
        if trainable and checkpoint.quantization and (tunes_all or checkpoint.has_own_weights):
            raise UserError("quantised weights train only with backbone.lora, on top of backbone.model itself.")
        model, new_names = _load(
            checkpoint, auto_class, runtime, torch.float32 if tunes_all else runtime.dtype, trainable
        )
        # What the checkpoint lacks starts at random, so it trains in full and is saved beside any adapter.
        self._new = {name: weight for name, weight in model.named_parameters() if name in new_names}
        self.untrained = set(self._new)
        if trainable:
            for weight in self._new.values():
                weight.data = weight.data.float()

        adapted = None
        self._restored: dict[str, Tensor] = {}
        if checkpoint.adapter:
            adapted, self._restored = load_adapter(model, checkpoint.adapter)
            self.untrained -= self._restored.keys()
            if not trainable and runtime.dtype == torch.float32 and not checkpoint.quantization:
                model, adapted = adapted.merge_and_unload(), None  # fewer bits would round the update away
        elif trainable and config.lora:
            adapted = new_adapter(model, config.lora)
        for weight in self._new.values():
            weight.requires_grad_(True)
        if trainable and config.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UserError(f"'{config.model}' has no gradient checkpointing. Lower runtime.batch_tokens instead.")
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self._unpadded = model.config.model_type in unpadded.MODELS
        if self._unpadded:
            unpadded.unpad(model)
        elif trainable and unpadded.fused_backward_is_slow(runtime.device_type, runtime.dtype):
            model.set_attn_implementation("eager")
        self.model: Any = model
        self._adapted = [adapted]  # in a list, so that its weights are registered once

    def pretrained_weights(self) -> list[Tensor]:
        """The checkpoint's weights and their adapters, as against a head that starts at random."""
        new = {id(self._new[name]) for name in self.untrained}
        return [weight for weight in self.parameters() if id(weight) not in new]

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder)
        (adapted,) = self._adapted
        if adapted is not None and not self.checkpoint.has_own_weights:
            save_adapter(adapted, {**self._restored, **self._new}, self.checkpoint.base, folder)
            return
        # An adapter on an earlier stage's weights would be lost without them, so it is merged in.
        with quietly():
            (self.model if adapted is None else adapted.float().merge_and_unload()).save_pretrained(folder)

    def run(self, sequences: Sequence[Tokens], read: Reader, model: Any = None) -> Tensor:
        """One float32 row for each sequence, as if each had been run alone. `model` may name a part."""

        def forward(group: Array) -> Tensor:
            inputs = self.inputs([sequences[index] for index in group])
            with self.runtime.autocast():
                output = (model or self.model)(**inputs)
            return read(output, inputs["attention_mask"], group).float()

        groups, results = self.in_micro_batches([len(each.ids) for each in sequences], forward)
        return in_original_order(results, groups)

    def inputs(self, batch: Sequence[Tokens]) -> dict[str, Tensor]:
        inputs = {
            "input_ids": pad([each.ids for each in batch], self.tokenizer.pad_id, self.device),
            "attention_mask": pad([[1] * len(each.ids) for each in batch], 0, self.device),
        }
        if batch[0].segments:
            inputs["token_type_ids"] = pad([each.segments or [] for each in batch], 0, self.device)
        return inputs

    def in_micro_batches(
        self, lengths: Sequence[int], forward: Callable[[Array], Tensor]
    ) -> tuple[list[Array], list[Tensor]]:
        if self._unpadded:
            order = np.argsort(-np.asarray(lengths), kind="stable")
            groups = [order[cut] for cut in chunks(np.asarray(lengths)[order], self.batch_tokens)]
        else:
            groups = by_length(lengths, self.batch_tokens, self.batch_tokens // PASS_COST)
        if torch.is_grad_enabled():
            if not (self.cache_gradients or sum(lengths) > MOST_PASSES_HELD * self.batch_tokens):
                return groups, list(map(forward, groups))
            # Gradient caching: keep only each micro-batch's result, and run it again for its backward pass.
            # Dropout repeats only on the devices of the tensors that are passed in, hence the empty one.
            here = torch.empty(0, device=self.device)
            return groups, [
                recomputed(lambda group, _: forward(group), each, here, use_reentrant=False) for each in groups
            ]
        results = []
        with progress("encoding", sum(lengths), "tokens") as bar:
            for group in groups:
                results.append(forward(group))
                bar.update(sum(lengths[index] for index in group))
        return groups, results


def _load(
    checkpoint: Checkpoint, auto_class: str, runtime: Runtime, dtype: torch.dtype, trainable: bool
) -> tuple[Any, set[str]]:
    import transformers

    arguments: dict[str, Any] = {}
    if checkpoint.config.quantize:
        arguments["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=checkpoint.config.quantize,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=runtime.dtype,
        )
    if auto_class.endswith("Classification"):
        arguments["ignore_mismatched_sizes"] = True  # a head with other labels is replaced
    architecture = checkpoint.architecture
    if trainable and checkpoint.quantization in TRAINABLE_KERNELS:
        architecture.quantization_config["backend"] = TRAINABLE_KERNELS[checkpoint.quantization]
    architecture.use_cache = False  # a cache would let packed sequences see each other
    model, report = checkpoint.load(
        getattr(transformers, auto_class),
        config=architecture,
        dtype=dtype,
        device_map={"": runtime.torch_device()},
        output_loading_info=True,
        **arguments,
    )
    for module in model.modules():
        # On some CPUs, bitsandbytes repacks a layer for good at its first evaluation, and it can't train after.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
