"""The transformers engine for causal models: the state or the answer's logits after each prompt, and generated text."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankstack.backbones.batching import by_length, in_original_order, pad
from rankstack.backbones.checkpoint import Checkpoint, quietly
from rankstack.backbones.devices import to_device
from rankstack.backbones.engines.base import Output, Reply, Sampling
from rankstack.backbones.engines.pipelining import Partition, Pipeline, partitions
from rankstack.backbones.engines.spare import spare
from rankstack.backbones.engines.transformers import Transformer, within_memory
from rankstack.backbones.fastpaths import onednn
from rankstack.backbones.fastpaths.packing import pack, packable_length, tree_mask
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array

PROJECTION_TOLERANCE = 0.01  # in half precision. Both sides start from the same states, so little rounding differs


class Decoder(Transformer):
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, output: Output, runtime: Runtime, trainable: bool
    ) -> None:
        super().__init__(checkpoint, tokenizer, output, runtime, trainable)
        self._packable_length = packable_length(checkpoint) if runtime.fast_paths and output != "token_states" else 0
        if self._packable_length and not self.agrees("packing", self._packed_states, self._padded_states):
            self._packable_length = 0
        # Some models scale or cap their logits, or have an adapter on the output layer.
        self.projects = (
            runtime.fast_paths
            and output == "token_logits"
            and type(self.model.get_output_embeddings()) in (torch.nn.Linear, onednn.Linear)
            and self.agrees(
                "a partial output layer",
                lambda probes: self.project(self._padded_states(probes)),
                partial(self._own_logits, token_ids=slice(None)),
                PROJECTION_TOLERANCE,
            )
        )

    def close(self) -> None:
        if spare.accepts(self.model) and self._has_unchanged_base():
            (adapted,) = self._adapted
            spare.keep(self.model if adapted is None else adapted.unload())
            self.model, self._adapted = torch.nn.Module(), [None]
        super().close()

    def _has_unchanged_base(self) -> bool:
        """An adapter may have been merged in, or have brought whole layers."""
        is_merged = self.checkpoint.adapter and self._adapted[0] is None
        return not (is_merged or self._restored)

    def in_micro_batches(
        self, lengths: Sequence[int], forward: Callable[[Array], Tensor]
    ) -> tuple[list[Array], list[Tensor]]:
        if torch.is_grad_enabled() or not self.runtime.fast_paths or len(self._partitions) < 2:
            return super().in_micro_batches(lengths, forward)
        with Pipeline(self._partitions) as pipeline:
            start: Any = partial(pipeline.submit, forward)
            started: tuple[list[Array], list[Any]] = super().in_micro_batches(lengths, start)
        groups, passes = started
        return groups, [each.result() for each in passes]

    @cached_property
    def _partitions(self) -> list[Partition]:
        return partitions(self.model)

    def packs(self, sequences: Sequence[Tokens]) -> bool:
        return max(len(each.ids) for each in sequences) <= self._packable_length

    def final_states(self, sequences: Sequence[Tokens]) -> Tensor:
        states = self._packed_states(sequences) if self.packs(sequences) else self._padded_states(sequences)
        return states.to(self.device)

    def token_logits(self, sequences: Sequence[Tokens], token_ids: list[int]) -> Tensor:
        if self.projects:
            return self.project(self.final_states(sequences), token_ids)
        return self._own_logits(sequences, token_ids)

    def class_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        if not self.packs(sequences):
            return super().class_logits(sequences)

        def up_to_the_token_read(ids: list[int]) -> Tokens:
            """transformers takes an end token for padding, where the two have one id."""
            last = max((place for place, token in enumerate(ids) if token != self.tokenizer.pad_id), default=0)
            return Tokens(ids[: last + 1])

        states = self._packed_states([up_to_the_token_read(each.ids) for each in sequences])
        weight = self.model.score.weight
        logits: Tensor = self.model.score(states.to(weight.device, weight.dtype))
        return logits.float().to(self.device)

    def _own_logits(self, sequences: Sequence[Tokens], token_ids: list[int] | slice) -> Tensor:
        """After each sequence, through the model's own output layer and whatever follows it."""
        keeps_some = "logits_to_keep" in inspect.signature(self.model.forward).parameters

        def model(**inputs: Tensor) -> Tensor:
            last = inputs["attention_mask"].sum(1) - 1
            if keeps_some:  # the whole vocabulary at every position would take gigabytes
                inputs["logits_to_keep"], last = last.unique(return_inverse=True)
            logits: Tensor = self.model(**inputs).logits
            return logits[torch.arange(len(last)), last.to(logits.device)][:, token_ids].to(self.device)

        return self.run(sequences, lambda logits, *_: logits, model)

    def _padded_states(self, sequences: Sequence[Tokens]) -> Tensor:
        return self.run(sequences, _last_state, self.model.base_model)

    def _packed_states(self, sequences: Sequence[Tokens]) -> Tensor:
        rows = pack([each.ids for each in sequences], self.batch_tokens, self.checkpoint.text_architecture.hidden_size)

        def forward(group: Array) -> Tensor:
            batch = [rows[index] for index in group]
            inputs = {"input_ids": pad([row.ids for row in batch], self.tokenizer.pad_id, self.device)}
            # Rows of one sequence each need no mask, and the causal kernel skips half of the attention.
            if self.device.type != "cpu" or any(len(row.members) > 1 for row in batch):
                inputs["position_ids"] = pad([row.positions for row in batch], 0, self.device)
                ends = pad([row.subtree_ends for row in batch], 0, self.device)
                inputs["attention_mask"] = tree_mask(ends, self.runtime.dtype)
            with self.runtime.autocast():
                states: Tensor = self.model.base_model(
                    **inputs, use_cache=False
                ).last_hidden_state  # [rows, tokens, width]
            picked = np.concatenate([row.last_tokens + line * states.shape[1] for line, row in enumerate(batch)])
            return states.flatten(0, 1).index_select(0, to_device(picked, states.device)).float()

        groups, results = self.in_micro_batches([len(row.ids) for row in rows], forward)
        return in_original_order(results, [rows[index].members for group in groups for index in group])

    def project(self, states: Tensor, token_ids: list[int] | None = None) -> Tensor:
        """Logits of the whole vocabulary, or in float32 of just the given tokens' rows."""
        head = self.model.get_output_embeddings()
        states = states.to(head.weight.device)
        if token_ids is None:
            with self.runtime.autocast():
                logits: Tensor = head(states.to(head.weight.dtype)).float()
        else:
            rows = to_device(token_ids, states.device)
            bias = None if head.bias is None else head.bias[rows].float()
            logits = torch.nn.functional.linear(states, head.weight[rows].float(), bias)
        cap = getattr(self.checkpoint.text_architecture, "final_logit_softcapping", None)
        return (torch.tanh(logits / cap) * cap if cap else logits).to(self.device)

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Reply]:
        return within_memory([self], lambda: self._generate(prompts, sampling))

    @torch.no_grad()
    def _generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Reply]:
        stops = np.hstack([self.model.generation_config.eos_token_id or [], self.tokenizer.pretrained.eos_token_id])
        random = {"temperature": sampling.temperature, "top_k": 0, "top_p": 1.0} if sampling.temperature else {}
        torch.manual_seed(sampling.seed)
        replies = {}
        # Generation holds only keys and values for each token, so many more tokens fit.
        budget = 8 * self.batch_tokens
        for group in by_length([len(each.ids) + sampling.max_tokens for each in prompts], budget, budget):
            backwards = [prompts[index].ids[::-1] for index in group]
            with self.runtime.autocast(), quietly():
                generated = self.model.generate(
                    input_ids=pad(backwards, self.tokenizer.pad_id, self.device).flip(1),
                    attention_mask=pad([[1] * len(ids) for ids in backwards], 0, self.device).flip(1),
                    max_new_tokens=sampling.max_tokens,
                    do_sample=bool(random),
                    repetition_penalty=1.0,
                    eos_token_id=stops.astype(int).tolist(),
                    pad_token_id=self.tokenizer.pad_id,
                    use_cache=True,
                    **random,
                )
            for index, ids in zip(group, generated[:, max(map(len, backwards)) :].tolist(), strict=True):
                end = next((place for place, token in enumerate(ids) if token in stops), None)
                replies[index] = Reply(self.tokenizer.decode(ids[:end]), complete=end is not None)
        return [replies[index] for index in range(len(prompts))]


def _last_state(output: Any, mask: Tensor, _: Array) -> Tensor:
    states: Tensor = output.last_hidden_state
    return states[torch.arange(len(states), device=states.device), mask.sum(1).to(states.device) - 1]
