"""An encoder's matrix products in 8 bits on a CPU, through ONNX Runtime."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

MOST_BATCH_TOKENS = 2048  # a larger pass falls out of the processor's cache


def use_in(model: Any, output: str) -> None:
    """From now on the model gives only the named output. It is converted at its first call, for inputs of that kind."""
    model.set_attn_implementation("eager")  # ONNX Runtime fuses its steps best
    traced, session, threads = _OneOutput(model, output), None, torch.get_num_threads()

    def forward(**inputs: Tensor) -> SimpleNamespace:
        nonlocal session
        session = session or _session(traced.eval(), inputs, threads)
        (result,) = session.run(None, {name: values.numpy() for name, values in inputs.items()})
        return SimpleNamespace(**{output: torch.from_numpy(result)})

    model.forward = forward


@contextmanager
def with_the_cores() -> Iterator[None]:
    """Torch's idle threads spin for a while after each pass's pooling, on the cores that the next pass needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
