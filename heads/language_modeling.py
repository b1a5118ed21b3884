"""Heads that learn from text alone: filling in masked tokens, and writing a given answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.devices import to_device
from rankstack.backbones.engines import load_engine
from rankstack.backbones.engines.decoder import Decoder
from rankstack.backbones.engines.transformers import Transformer
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array, chunks, stack_padded
from rankstack.core.errors import UserError
from rankstack.core.templates import Draft
from rankstack.heads.base import Loss, Process, Trainable

IGNORED = -100


@dataclass(frozen=True)
class Texts:
    drafts: Sequence[Draft]
    rng: np.random.Generator
    answers: Sequence[Draft] = ()


class TokenPredictor(Trainable[Texts]):
    """The vocabulary is projected only at the positions that have a target."""

    backbone: Transformer

    def examples(self, batch: Texts) -> list[tuple[Array, Array]]:
        """For each text, the input ids and the id to predict at each position."""
        raise NotImplementedError

    def logits(self, inputs: dict[str, Tensor], wanted: Tensor) -> Tensor:
        """At the `wanted` places of the flattened batch: [places, vocabulary]."""
        logits: Tensor = self.backbone.model(**inputs).logits
        return _at(logits, wanted)

    def losses(self, batch: Texts, process: Process) -> list[Loss]:
        examples = self.examples(batch)
        count = max(sum(int((targets != IGNORED).sum()) for _, targets in examples), 1)
        backbone, own = self.backbone, sorted(process.share(examples), key=lambda example: len(example[0]))

        def loss(chosen: list[tuple[Array, Array]]) -> Tensor:
            def forward(group: Array) -> Tensor:
                targets = [chosen[row][1] for row in group]
                has_target = stack_padded([each != IGNORED for each in targets])  # [batch, tokens]
                inputs = backbone.inputs([Tokens(chosen[row][0].tolist()) for row in group])
                with backbone.runtime.autocast():
                    logits = self.logits(inputs, to_device(np.flatnonzero(has_target), backbone.device))
                expected = to_device(stack_padded(targets)[has_target], backbone.device)
                return torch.nn.functional.cross_entropy(logits.float(), expected, reduction="sum")

            _, sums = backbone.in_micro_batches([len(ids) for ids, _ in chosen], forward)
            return process.mean(torch.stack(sums).sum(), count)

        lengths = np.array([len(ids) for ids, _ in own])
        return [partial(loss, own[cut]) for cut in chunks(lengths, backbone.batch_tokens)]

    def save(self, folder: Path) -> None:
        self.backbone.save(folder)


class MaskedLanguageModel(TokenPredictor):
    def __init__(self, checkpoint: Checkpoint, mask_share: float, runtime: Runtime) -> None:
        super().__init__()
        self.tokenizer, self.mask_share = Tokenizer(checkpoint), mask_share
        if checkpoint.is_causal or self.tokenizer.pretrained.mask_token_id is None:
            raise UserError(f"mlm needs a masked language model, which '{checkpoint.config.model}' is not.")
        self.backbone = load_engine(checkpoint, self.tokenizer, "masked_logits", runtime, trainable=True)
        special = self.tokenizer.pretrained
        self.special_ids, self.mask_id, self.vocabulary = special.all_special_ids, special.mask_token_id, len(special)

        def on_probes(logits: Callable[[dict[str, Tensor], Tensor], Tensor], probes: Sequence[Tokens]) -> Tensor:
            inputs = self.backbone.inputs(probes)
            with self.backbone.runtime.autocast():
                return logits(inputs, inputs["attention_mask"].flatten().nonzero()[:, 0])

        fast, plain = partial(on_probes, self._partial_logits), partial(on_probes, super().logits)
        self._projects = runtime.fast_paths and self.backbone.agrees("a partial output layer", fast, plain)

    def examples(self, batch: Texts) -> list[tuple[Array, Array]]:
        examples = []
        for tokens in self.tokenizer.encode(batch.drafts):
            ids = np.array(tokens.ids)
            chosen, fate = batch.rng.random((2, len(ids)))
            masked = (chosen < self.mask_share) & ~np.isin(ids, self.special_ids)
            # As in BERT: of the chosen tokens, 80% are masked, 10% replaced at random and 10% left.
            noise = np.select(
                [fate < 0.8, fate < 0.9], [self.mask_id, batch.rng.integers(self.vocabulary, size=len(ids))], ids
            )
            examples.append((np.where(masked, noise, ids), np.where(masked, ids, IGNORED)))
        return examples

    def logits(self, inputs: dict[str, Tensor], wanted: Tensor) -> Tensor:
        return self._partial_logits(inputs, wanted) if self._projects else super().logits(inputs, wanted)

    def _partial_logits(self, inputs: dict[str, Tensor], wanted: Tensor) -> Tensor:
        # Each architecture names its head differently, but all feed it the encoder's states one by one.
        def keep_wanted(_: object, __: object, output: Any) -> None:
            output.last_hidden_state = _at(output.last_hidden_state, wanted)[None]

        with self.backbone.model.base_model.register_forward_hook(keep_wanted):
            logits: Tensor = self.backbone.model(**inputs).logits[0]
        return logits


class Reasoner(TokenPredictor):
    backbone: Decoder

    def __init__(self, checkpoint: Checkpoint, answer_tokens: int, runtime: Runtime) -> None:
        super().__init__()
        self.tokenizer, self.answer_tokens = Tokenizer(checkpoint), answer_tokens
        self.backbone = load_engine(checkpoint, self.tokenizer, "token_logits", runtime, trainable=True)

    def examples(self, batch: Texts) -> list[tuple[Array, Array]]:
        examples = []
        prompts = self.tokenizer.chat(batch.drafts, reserve=self.answer_tokens)
        for prompt, answer in zip(prompts, self.tokenizer.bare(batch.answers), strict=True):
            answer = [*answer, self.tokenizer.pretrained.eos_token_id][: self.answer_tokens]
            examples.append((np.array(prompt.ids + answer[:-1]), np.array([IGNORED] * (len(prompt.ids) - 1) + answer)))
        return examples

    def logits(self, inputs: dict[str, Tensor], wanted: Tensor) -> Tensor:
        if not self.backbone.projects:
            return super().logits(inputs, wanted)
        return self.backbone.project(_at(self.backbone.model.base_model(**inputs).last_hidden_state, wanted))


def _at(states: Tensor, places: Tensor) -> Tensor:
    """By index, since a mask would wait for the GPU to count its rows."""
    return states.flatten(0, 1).index_select(0, places)
