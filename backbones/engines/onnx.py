"""An encoder's matrix products in 8 bits on a CPU, through ONNX Runtime."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.engines.base import Output
from rankstack.backbones.engines.transformers import Transformer
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core.arrays import Array
from rankstack.core.errors import UserError

MOST_BATCH_TOKENS = 2048  # a larger pass falls out of the processor's cache


class OnnxEngine(Transformer):
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, output: Output, runtime: Runtime, trainable: bool
    ) -> None:
        update = {"precision": "fp32", "batch_tokens": min(runtime.batch_tokens, MOST_BATCH_TOKENS)}
        super().__init__(checkpoint, tokenizer, output, runtime.model_copy(update=update), trainable)

    @classmethod
    def check(cls, checkpoint: Checkpoint, output: Output) -> None:
        super().check(checkpoint, output)
        if checkpoint.is_causal:
            raise UserError("backbone.engine=int8 serves encoders only.")

    def in_micro_batches(
        self, lengths: Sequence[int], forward: Callable[[Array], Tensor]
    ) -> tuple[list[Array], list[Tensor]]:
        """Torch's idle threads spin for a while after each pass's pooling, on the cores that the next pass needs."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return super().in_micro_batches(lengths, forward)
        finally:
            torch.set_num_threads(threads)

    def _speed_up(self, output: Output, trainable: bool) -> None:
        """From now on the model gives only one output. It is converted at its first call, for inputs of that kind."""
        self.model.set_attn_implementation("eager")  # ONNX Runtime fuses its steps best
        name = "logits" if output == "class_logits" else "last_hidden_state"
        traced, session, threads = _OneOutput(self.model, name), None, torch.get_num_threads()

        def forward(**inputs: Tensor) -> SimpleNamespace:
            nonlocal session
            session = session or _session(traced.eval(), inputs, threads)
            (result,) = session.run(None, {key: values.numpy() for key, values in inputs.items()})
            return SimpleNamespace(**{name: torch.from_numpy(result)})

        self.model.forward = forward


class _OneOutput(nn.Module):
    def __init__(self, model: nn.Module, output: str) -> None:
        super().__init__()
        self.model, self.run, self.output = model, model.forward, output

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        return self.run(**inputs)[self.output]


def _session(model: nn.Module, inputs: dict[str, Tensor], threads: int) -> Any:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    # The exporter would take a size of one to be fixed.
    example = {name: values[:1, :1].expand(2, 3, *values.shape[2:]).clone() for name, values in inputs.items()}
    any_shape = dict.fromkeys(inputs, dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls, torch needs the cores
    with tempfile.TemporaryDirectory() as folder, _silence():
        program: Any = torch.onnx.export(
            model, kwargs={"inputs": example}, input_names=list(inputs), dynamic_shapes=[any_shape], verbose=False
        )
        graph = program.model_proto
        del graph.graph.value_info[:]  # the quantiser infers shapes again, and stumbles over the exporter's
        # Without a bit to spare, sums overflow on processors that lack VNNI.
        quantize_dynamic(graph, f"{folder}/int8.onnx", ["MatMul"], per_channel=True, reduce_range=True)
        return onnxruntime.InferenceSession(f"{folder}/int8.onnx", options)


@contextmanager
def _silence() -> Iterator[None]:
    """Both tools give advice that no user of rankstack could act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
