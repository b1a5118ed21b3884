"""An engine with no weights, which counts what the real one would compute. Any head runs on it unchanged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from pydantic import InstanceOf
from torch import Tensor, nn

from rankstack.backbones.batching import by_length
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.engines.base import Engine, Output, Reply, Sampling
from rankstack.backbones.engines.decoder import Decoder
from rankstack.backbones.engines.transformers import CPU_PASS_COST, GPU_PASS_COST, MOST_PASSES_HELD
from rankstack.backbones.fastpaths.layouts import CPU_BUCKET_COST
from rankstack.backbones.fastpaths.packing import pack, packable_length
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.throughput import Passes, Work
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array, chunks

EMBEDDINGS = 64  # that all token ids share


@dataclass
class Tally:
    work: Work


class DryRuntime(Runtime):
    """Under it, stages run on this CPU, and every backbone adds to the `tally` what it would do on the `target`."""

    target: Runtime
    tally: InstanceOf[Tally]

    @classmethod
    def of(cls, target: Runtime) -> Self:
        return cls(device="cpu", processes=1, batch_tokens=target.batch_tokens, target=target, tally=Tally(Work()))


def filler(tokens: int) -> str:
    """Stands in for generated text of this length."""
    return " ".join("a" * tokens)


class DryEngine(Decoder):
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, output: Output, runtime: DryRuntime, trainable: bool
    ) -> None:
        Engine.__init__(self)
        self.checkpoint, self.tokenizer, self.runtime, self.output = checkpoint, tokenizer, runtime, output
        self.target, self.tally = runtime.target, runtime.tally
        self.device, self.batch_tokens = runtime.torch_device(), runtime.batch_tokens
        self.cache_gradients, self.projects, self.untrained = False, True, set()
        self._unpadded = False  # it has no layers to unpad
        self._packable_length = packable_length(checkpoint) if self.target.fast_paths else 0
        self.model = _Hollow(checkpoint.text_architecture, classifies=output == "class_logits")

    def agrees(self, *_: Any, **__: Any) -> bool:
        return True

    def pretrained_weights(self) -> list[Tensor]:
        return list(self.parameters())

    def save(self, folder: Path) -> None:
        """Enough for the stage to load again, as a trained one."""
        self.tokenizer.save(folder)
        if self.output == "class_logits":
            self.checkpoint.architecture.architectures = ["HollowForSequenceClassification"]
        self.checkpoint.architecture.save_pretrained(folder)

    def close(self) -> None:
        """It has no weights to free."""

    def in_micro_batches(
        self, lengths: Sequence[int], forward: Callable[[Array], Tensor]
    ) -> tuple[list[Array], list[Tensor]]:
        sizes, budget = np.asarray(lengths, float), self.batch_tokens
        pass_cost = GPU_PASS_COST if self.target.device_type == "cuda" else CPU_PASS_COST
        groups = by_length(lengths, budget, int(budget * pass_cost))
        count, buckets = len(groups), groups  # on a GPU, that is the most that an unpadded model pads
        if self.checkpoint.family.unpads and self.target.fast_paths and self.target.device_type == "cpu":
            count, buckets = len(chunks(sizes, budget)), by_length(lengths, budget, CPU_BUCKET_COST)
        padded = np.concatenate([np.full(len(bucket), sizes[bucket].max()) for bucket in buckets])
        passes = Passes(count, float(padded.sum()), float(np.square(padded).sum()))
        if torch.is_grad_enabled():
            caching = self.cache_gradients or sizes.sum() > MOST_PASSES_HELD * budget
            self.tally.work += Work(forward=passes * (2 if caching else 1), backward=passes)
        else:
            self.tally.work += Work(forward=passes)
        with torch.no_grad():  # a backward pass over every token would take most of a dry run's time
            results = list(map(forward, groups))
        zero = 0 * self.model.get_input_embeddings().weight[0, 0]  # which gives them a gradient all the same
        return groups, [result + zero for result in results]

    def final_states(self, sequences: Sequence[Tokens]) -> Tensor:
        lengths = [len(each.ids) for each in sequences]
        if self.packs(sequences):
            rows = pack([each.ids for each in sequences], self.batch_tokens, self.model.width)
            lengths = [len(row.ids) for row in rows]
        self.in_micro_batches(lengths, lambda _: torch.empty(0))
        states: Tensor = self.model.base_model.embeddings(torch.arange(len(sequences)))
        return states

    def class_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        logits: Tensor = self.model.classifier(self.final_states(sequences))
        return logits

    def project(self, states: Tensor, token_ids: list[int] | None = None) -> Tensor:
        logits: Tensor = self.model.predict(states)
        return logits if token_ids is None else logits[:, : len(token_ids)]

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Reply]:
        """Every reply takes all the tokens that it may, since a batch lasts as long as its longest."""
        new = sampling.max_tokens
        for start in range(0, len(prompts), Engine.prompts_between_saves):
            batch = prompts[start : start + Engine.prompts_between_saves]
            length = max(len(each.ids) for each in batch) + new
            passes = Passes(new, len(batch) * length, len(batch) * length**2)
            self.tally.work += Work(forward=passes, replies=len(batch))
        return [Reply(filler(new), complete=True)] * len(prompts)


class _Embeddings(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids % self.num_embeddings)


class _Body(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embeddings = _Embeddings(EMBEDDINGS, width)

    def forward(self, input_ids: Tensor | None = None, inputs_embeds: Tensor | None = None, **_: Any) -> Any:
        return SimpleNamespace(last_hidden_state=inputs_embeds if input_ids is None else self.embeddings(input_ids))


class _Hollow(nn.Module):
    """A transformers model with no layers: its outputs have the right shapes, and a gradient."""

    def __init__(self, config: Any, classifies: bool) -> None:
        super().__init__()
        self.config, self.width = config, config.hidden_size
        self.base_model = _Body(self.width)
        self.classifier = nn.Linear(self.width, config.num_labels) if classifies else None

    def get_input_embeddings(self) -> nn.Embedding:
        return self.base_model.embeddings

    def predict(self, states: Tensor) -> Tensor:
        return states[..., :1].expand(*states.shape[:-1], self.config.vocab_size)

    def forward(self, **inputs: Any) -> Any:
        states = self.base_model(**inputs).last_hidden_state
        logits = self.classifier(states[:, 0]) if self.classifier else self.predict(states)
        return SimpleNamespace(last_hidden_state=states, logits=logits)
