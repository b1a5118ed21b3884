"""What runs a model, behind one interface. Only this package knows one engine from another."""

from typing import Any

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.engines.base import Engine, Output
from rankstack.backbones.engines.decoder import Decoder
from rankstack.backbones.engines.dry import DryEngine, DryRuntime
from rankstack.backbones.engines.onnx import OnnxEngine
from rankstack.backbones.engines.spare import spare
from rankstack.backbones.engines.transformers import Transformer
from rankstack.backbones.engines.vllm import VllmEngine
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core.errors import UserError

ENGINES: dict[str, type[Engine]] = {"transformers": Transformer, "vllm": VllmEngine, "int8": OnnxEngine}


def check_engine(checkpoint: Checkpoint, output: Output) -> None:
    """Refuse, without loading it, a `checkpoint` whose `output` its configured engine can't give."""
    if output in ("last_state", "token_logits") and not checkpoint.is_causal:
        raise UserError(f"this stage needs a causal language model, which '{checkpoint.config.model}' is not.")
    ENGINES[checkpoint.config.engine].check(checkpoint, output)


def load_engine(checkpoint: Checkpoint, tokenizer: Tokenizer, output: Output, runtime: Runtime, trainable: bool) -> Any:
    """The configured engine, loaded to give `output`. A `trainable` one is always a `Transformer`."""
    check_engine(checkpoint, output)
    if isinstance(runtime, DryRuntime):
        return DryEngine(checkpoint, tokenizer, output, runtime, trainable)
    engine: Any = ENGINES[checkpoint.config.engine]
    if trainable or engine is Transformer or (engine is OnnxEngine and runtime.device_type != "cpu"):
        engine = Decoder if checkpoint.is_causal else Transformer
    else:
        spare.release()  # the others load their own weights
    return engine(checkpoint, tokenizer, output, runtime, trainable)
