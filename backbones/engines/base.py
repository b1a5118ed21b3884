"""The one interface of whatever runs a model: transformers, vLLM, ONNX Runtime or a server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.core.arrays import Array
from rankstack.core.templates import Draft

Output = Literal["token_states", "last_state", "token_logits", "class_logits", "masked_logits"]
"""What a model is loaded to give."""

Reader = Callable[[Any, Tensor, Array], Tensor]
"""From the model's output, the attention mask and the sequences' indices: one row for each sequence."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float | None = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Request:
    prompt: Draft
    seed: int


@dataclass(frozen=True)
class Reply:
    text: str
    complete: bool  # False where it was cut off


@dataclass(frozen=True)
class Failure:
    """Why a prompt got no text."""

    cause: str
    refused: bool = False
    detail: str = ""  # in the server's words


Keep = Callable[[str, Reply], None]


class Engine(nn.Module):
    """An engine overrides the methods for the outputs that it serves. Results are float32, a row a sequence."""

    prompts_between_saves: ClassVar[int] = 32
    tokenizer: Tokenizer

    @classmethod
    def check(cls, checkpoint: Checkpoint, output: Output) -> None:
        """Refuse, without loading it, a checkpoint whose `output` this engine can't give."""

    def run(self, sequences: Sequence[Tokens], read: Reader) -> Tensor:
        """What `read` makes of the model's whole output, as if each sequence had been run alone."""
        raise NotImplementedError

    def final_states(self, sequences: Sequence[Tokens]) -> Tensor:
        """At each sequence's last token: [sequences, width]."""
        raise NotImplementedError

    def token_logits(self, sequences: Sequence[Tokens], token_ids: list[int]) -> Tensor:
        """Of each given token coming next, up to a constant for each sequence: [sequences, tokens]."""
        raise NotImplementedError

    def class_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """Of a sequence classifier: [sequences, labels]."""
        return self.run(sequences, lambda output, *_: output.logits)

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Reply]:
        raise NotImplementedError

    def answer(self, requests: Mapping[str, Request], sampling: Sampling, keep: Keep) -> dict[str, Failure]:
        """`keep` the reply to each of the named `requests` as it comes, and return why any others failed."""
        names = list(requests)
        for start in range(0, len(names), self.prompts_between_saves):
            batch = names[start : start + self.prompts_between_saves]
            prompts = self.tokenizer.chat([requests[name].prompt for name in batch], reserve=sampling.max_tokens)
            replies = self.generate(prompts, replace(sampling, seed=requests[batch[0]].seed))
            for name, reply in zip(batch, replies, strict=True):
                keep(name, reply)
        return {}

    def close(self) -> None:
        """Free its memory for the next stage."""
        free_weights(self)


def free_weights(module: nn.Module) -> None:
    """Dropping a module is not enough: libraries keep tracebacks that hold it."""
    for tensor in (*module.parameters(), *module.buffers()):  # AWQ and GPTQ keep their weights in buffers
        tensor.grad, tensor.data = None, tensor.data.new_empty(0)
