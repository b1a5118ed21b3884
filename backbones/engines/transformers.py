"""The transformers engine, which alone can train: a model loaded, run in micro-batches and saved."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from rankstack.backbones.adapters import can_merge, load_adapter, new_adapter, read_adapter_config, save_adapter
from rankstack.backbones.batching import by_length, in_original_order, pad
from rankstack.backbones.checkpoint import Checkpoint, quietly
from rankstack.backbones.devices import is_gpu, trim_heap
from rankstack.backbones.engines.base import Engine, Output, Reader
from rankstack.backbones.engines.loading import load_model
from rankstack.backbones.families import layers_of
from rankstack.backbones.fastpaths import onednn, unpadded
from rankstack.backbones.fastpaths.layouts import fused_backward_is_slow
from rankstack.backbones.memory import recomputes
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array, chunks
from rankstack.core.errors import UserError, out_of_memory
from rankstack.core.progress import progress, say
from rankstack.core.templates import UNLIMITED, Piece

CPU_PASS_COST, GPU_PASS_COST = 1 / 32, 1 / 4  # of one more forward pass: as much as padding this share of a full one
MOST_PASSES_HELD = 4  # a loss over more tokens than this many budgets always caches gradients
MOST_PASSES_UNTRIMMED = 32  # in a step on a CPU. Beyond that, the heap's holes cost more than the page faults
FEWEST_BATCH_TOKENS = 64
# Of unlike lengths and with prefixes in common, so that padding and packing both come into play.
PROBES = ("Which of these two?", "Which of these two answers the question, and why?", "Which one?")
FLOAT32_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.1  # of a fast path's distance from the plain one, over the latter's norm


Forward = Callable[[Sequence[Tokens]], Tensor]


class Transformer(Engine):
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, output: Output, runtime: Runtime, trainable: bool
    ) -> None:
        super().__init__()
        if checkpoint.quantization == "awq" and runtime.device_type == "cuda":
            runtime = runtime.model_copy(update={"precision": "fp16"})  # all that its kernels take
        self.checkpoint, self.tokenizer, self.runtime = checkpoint, tokenizer, runtime
        self.device = runtime.torch_device()
        self.batch_tokens = runtime.batch_tokens
        self.cache_gradients = False
        self.all_reduce_max: Callable[[int], int] = int  # over the processes, where they have to run in step
        self._unpadded = False

        tunes_all = trainable and not (checkpoint.config.lora or checkpoint.adapter)
        if trainable and checkpoint.quantization and (tunes_all or checkpoint.has_own_weights):
            raise UserError("quantised weights train only with backbone.lora, on top of backbone.model itself.")
        dtype = torch.float32 if tunes_all else runtime.dtype
        self.model, new_names = load_model(checkpoint, output, runtime, dtype, trainable)
        # What the checkpoint lacks starts at random, so it trains in full and is saved beside any adapter.
        self._new = {name: weight for name, weight in self.model.named_parameters() if name in new_names}
        for weight in self._new.values() if trainable else ():
            weight.data = weight.data.float()
        self._restored: dict[str, Tensor] = {}
        self._adapted = [self._with_adapter(trainable)]  # in a list, so that its weights are registered once
        self.untrained = self._new.keys() - self._restored.keys()
        self._check_untrained(may_have_a_new_head=trainable and output in ("class_logits", "masked_logits"))
        if trainable:
            self._prepare_to_train()
        self._speed_up(output, trainable)

    @classmethod
    def check(cls, checkpoint: Checkpoint, output: Output) -> None:
        if checkpoint.adapter:
            read_adapter_config(checkpoint.adapter)

    def _with_adapter(self, trainable: bool) -> Any:
        """The peft model around `self.model`, or None if there is no adapter or it has been merged in."""
        if not self.checkpoint.adapter:
            lora = self.checkpoint.config.lora
            return new_adapter(self.model, lora) if trainable and lora else None
        adapted, self._restored = load_adapter(self.model, self.checkpoint.adapter)
        is_exact = self.runtime.dtype == torch.float32 and not getattr(self.model, "is_quantized", False)
        if trainable or not (is_exact and self.runtime.fast_paths and can_merge(adapted)):
            return adapted  # in fewer bits, merging would round the update away
        self.model = adapted.merge_and_unload()
        return None

    def _check_untrained(self, may_have_a_new_head: bool) -> None:
        body = {id(weight) for weight in self.model.base_model.parameters()}
        for name in sorted(self.untrained):
            if id(self._new[name]) in body and "pooler" not in name:
                raise UserError(f"'{self.checkpoint.base[0]}' lacks weights of its architecture, such as {name}.")
            if id(self._new[name]) not in body and not may_have_a_new_head:
                raise UserError(f"'{self.checkpoint.base[0]}' lacks weights that this stage needs: {name}.")

    def _prepare_to_train(self) -> None:
        config = self.checkpoint.config
        if config.trained_layers:
            self._freeze_all_but(config.trained_layers)
        for weight in self._new.values():
            weight.requires_grad_(True)
        if self.model.supports_gradient_checkpointing and recomputes(self.checkpoint, self.runtime):
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        elif config.gradient_checkpointing:
            raise UserError(f"'{config.model}' has no gradient checkpointing. Lower runtime.batch_tokens instead.")

    def _freeze_all_but(self, last_layers: int) -> None:
        """All that lies outside the layers too, or a shared position bias would draw the gradient down."""
        trained = {weight for layer in layers_of(self.model)[-last_layers:] for weight in layer.parameters()}
        for weight in set(self.model.base_model.parameters()) - trained:
            weight.requires_grad_(False)

    def _speed_up(self, output: Output, trainable: bool) -> None:
        if not self.runtime.fast_paths:
            return
        on_gpu, dtype = is_gpu(self.device), self.runtime.dtype
        if on_gpu:  # cuDNN's attention, which recent GPUs prefer, plans anew for each shape, and shapes seldom repeat
            torch.backends.cuda.enable_cudnn_sdp(False)
        if way := self.checkpoint.family.unpads:
            has_flash_attention = on_gpu and dtype != torch.float32 and not self.runtime.is_before_ampere
            unpad = partial(unpadded.unpad, self.model, way, output == "class_logits", has_flash_attention)
            self._unpadded = self._patch("unpadding", unpad)
        if trainable and not self._unpadded and fused_backward_is_slow(self.device, dtype):
            self.model.set_attn_implementation("eager")
        if not on_gpu and dtype == torch.float32 and onednn.is_faster():
            self._patch("oneDNN", partial(onednn.use_in, self.model))

    def _patch(self, name: str, apply: Callable[[], Callable[[], None]]) -> bool:
        """Change the model for speed, and undo it if that changes its output."""
        undo: list[Callable[[], None]] = []

        def plain(probes: Sequence[Tokens]) -> Tensor:
            inputs = self.inputs(probes)
            with self.runtime.autocast():
                output: Tensor = self.model(**inputs)[0]
            return output[inputs["attention_mask"].bool().to(output.device)] if output.ndim == 3 else output

        def patched(probes: Sequence[Tokens]) -> Tensor:
            undo.append(apply())
            return plain(probes)

        if self.agrees(name, patched, plain):
            return True
        for step in undo:
            step()
        return False

    @torch.no_grad()
    def agrees(self, name: str, fast: Forward, plain: Forward, half_tolerance: float = HALF_TOLERANCE) -> bool:
        """Whether a fast path gives what the plain one does on a few short inputs. If not, it says so."""
        probes = self.tokenizer.encode([[Piece(text, UNLIMITED)] for text in PROBES])
        device = self.device
        if self.runtime.shards_weights:  # until FSDP has split them, the weights are in the host's memory
            self.device = torch.device("cpu")
        expected = plain(probes).float()
        try:
            distance = float((fast(probes).float() - expected).norm())
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):
            distance = np.inf
        self.device = device
        tolerance = FLOAT32_TOLERANCE if self.runtime.dtype == torch.float32 else half_tolerance
        if not (same := distance <= tolerance * float(expected.norm())):
            say(f"{self.checkpoint.config.model}: {name} would change this model's output, so it is left out")
        return same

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
        if self._unpadded:
            inputs[unpadded.LENGTHS] = torch.tensor([len(each.ids) for each in batch])
        return inputs

    def in_micro_batches(
        self, lengths: Sequence[int], forward: Callable[[Array], Tensor]
    ) -> tuple[list[Array], list[Tensor]]:
        if self._unpadded:
            order = np.argsort(-np.asarray(lengths), kind="stable")
            groups = [order[cut] for cut in chunks(np.asarray(lengths)[order], self.batch_tokens)]
        else:
            pass_cost = GPU_PASS_COST if is_gpu(self.device) else CPU_PASS_COST
            groups = by_length(lengths, self.batch_tokens, int(self.batch_tokens * pass_cost))
        if torch.is_grad_enabled():
            return groups, self._with_gradients(groups, forward, sum(lengths))
        results = []
        with progress("encoding", sum(lengths), "tokens") as bar:
            for group in groups:
                results.append(forward(group))
                bar.update(sum(lengths[index] for index in group))
        return groups, results

    def _with_gradients(self, groups: list[Array], forward: Callable[[Array], Tensor], tokens: int) -> list[Tensor]:
        caching = self.all_reduce_max(self.cache_gradients or tokens > MOST_PASSES_HELD * self.batch_tokens)
        # Dropout repeats only on the devices of the tensors that are passed in, hence the empty one.
        here = torch.empty(0, device=self.device)

        def trimmed(group: Array) -> Tensor:
            if len(groups) > MOST_PASSES_UNTRIMMED and not is_gpu(self.device):
                trim_heap()
            return forward(group)

        def cached(group: Array) -> Any:
            """Gradient caching: keep only the result, and run the micro-batch again for its backward pass."""
            return recomputed(lambda _: trimmed(group), here, use_reentrant=False, early_stop=False)

        run = cached if caching else forward
        dummy_passes = self.all_reduce_max(len(groups)) - len(groups)  # only to send the others its weight shards
        results = list(map(run, groups))
        for _ in range(dummy_passes):
            results[0] = results[0] + 0 * run(groups[-1][-1:]).sum()
        return results


def within_memory[T](backbones: Sequence[Transformer], work: Callable[[], T]) -> T:
    """Do the work again in smaller micro-batches for as long as it runs out of memory."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            pass  # only outside this block does its traceback let go of the tensors
        if not backbones or backbones[0].batch_tokens < 2 * FEWEST_BATCH_TOKENS or backbones[0].runtime.shards_weights:
            raise out_of_memory()
        for backbone in backbones:
            backbone.batch_tokens //= 2
        backbones[0].runtime.free_memory()
        say(f"out of memory: going on with micro-batches of {backbones[0].batch_tokens:,} tokens")
