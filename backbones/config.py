"""Which pretrained model a stage uses, and how it is tuned."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rankstack.core.errors import UserError, require_extra
from rankstack.core.files import content_digest, read_json
from rankstack.core.settings import Affects, Settings, Share


class Package(NamedTuple):
    module: str
    extra: str  # of rankstack's, that brings it


BITSANDBYTES, GPTQMODEL = Package("bitsandbytes", "bitsandbytes"), Package("gptqmodel", "gptq")
QUANTISERS = {"nf4": BITSANDBYTES, "bitsandbytes": BITSANDBYTES, "awq": GPTQMODEL, "gptq": GPTQMODEL}


class EngineTraits(NamedTuple):
    modules: tuple[str, ...] = ()  # that it needs. The extra that brings them has its name
    quantizes: bool = False  # whole weights to NF4, as it loads them
    reads_quantized: bool = False  # AWQ and GPTQ weights, with no other package


ENGINE_TRAITS = {
    "transformers": EngineTraits(quantizes=True),
    "vllm": EngineTraits(("vllm",), reads_quantized=True),
    "int8": EngineTraits(("onnxruntime", "onnxscript")),
}


class Lora(Settings):
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None
    """Twice the rank if not set."""
    dropout: Share = 0.0
    targets: list[str] | None = None
    """Names of the layers to adapt. All linear projections if not set."""


class BackboneConfig(Settings):
    model: Annotated[str, Affects.NOTHING]
    """A Hugging Face name or a local folder. NF4, AWQ and GPTQ checkpoints load as they are."""
    revision: Annotated[str | None, Affects.NOTHING] = None
    """A branch, tag or commit on the hub. A saved run records the commit."""
    max_tokens: PositiveInt | None = None
    """The longest input; the model's own limit if not set. Fields shrink to fit, and wording never does."""
    dropout: Share | None = 0.0
    """`null` keeps the checkpoint's. 0 is faster, and as good over a few epochs."""
    lora: Lora | None = None
    """Train an adapter in place of all weights."""
    layers: NonNegativeInt | None = None
    """Keep only this many of the model's first layers. At 0, a BERT or MPNet is a bag of its token embeddings."""
    trained_layers: PositiveInt | None = None
    """Train at most this many of the model's last layers. The embeddings and the layers before stay as they are."""
    quantize: Literal["nf4"] | None = None
    """Load the weights in 4 bits through bitsandbytes. With `lora`, this is QLoRA."""
    gradient_checkpointing: Annotated[bool | None, Affects.NOTHING] = None
    """Recompute activations in the backward pass: a third more time, far less memory. If not set, only where a GPU
    needs it."""
    engine: Annotated[Literal["transformers", "vllm", "int8"], Affects.NOTHING] = "transformers"
    """What scores and generates; transformers always trains. `vllm` is for causal models. `int8` is for encoders on
    a CPU, and changes nothing on a GPU."""
    vllm: Annotated[dict[str, Any], Affects.NOTHING] = {}  # noqa: RUF012 - pydantic copies defaults
    """Arguments for `vllm.LLM`, such as `tensor_parallel_size`."""
    trust_remote_code: Annotated[bool, Affects.NOTHING] = False
    """Run Python code that comes with the model. A saved run never turns this on by itself."""

    @model_validator(mode="after")
    def _suits_its_engine(self) -> Self:
        if self.quantize and not self.engine_traits.quantizes:
            advice = " Give it an AWQ or GPTQ checkpoint." if self.engine_traits.reads_quantized else ""
            raise ValueError(
                f"engine={self.engine} doesn't quantise as it loads, so it can't go with quantize.{advice}"
            )
        if self.layers is not None and self.engine == "vllm":
            raise ValueError("engine=vllm loads whole models, so it can't go with layers.")
        if self.layers == 0 and self.trained_layers:
            raise ValueError("layers=0 leaves only the embeddings to train. Set trained_layers=null.")
        if unknown := self.vllm.keys() - VLLM_ARGUMENTS:
            raise ValueError(f"vllm takes {', '.join(sorted(VLLM_ARGUMENTS))}; not {', '.join(sorted(unknown))}.")
        return self

    @property
    def engine_traits(self) -> EngineTraits:
        return ENGINE_TRAITS[self.engine]

    @property
    def is_local(self) -> bool:
        return Path(self.model).is_dir()

    @property
    def is_pinned(self) -> bool:
        """Whether its config is at hand."""
        return (self.is_local or bool(self.revision)) and bool(model_file(self.model, self.revision, "config.json"))

    @property
    def has_own_code(self) -> bool:
        config_file = model_file(self.model, self.revision, "config.json")
        return bool(config_file and read_json(config_file).get("auto_map"))

    def fingerprint(self) -> str:
        """Names the weights: a folder's content or a hub commit."""
        return content_digest(Path(self.model)) if self.is_local else f"{self.model}@{self.revision}"

    def check_extras(self, trains: bool = False) -> None:
        if self.quantize:
            require_extra(*BITSANDBYTES, "backbone.quantize")
        for module in self.engine_traits.modules:
            require_extra(module, self.engine, f"backbone.engine={self.engine}")
        in_transformers = trains or not self.engine_traits.reads_quantized
        if in_transformers and (config_file := model_file(self.model, self.revision, "config.json")):
            method = (read_json(config_file).get("quantization_config") or {}).get("quant_method")
            if method in QUANTISERS:
                require_extra(*QUANTISERS[method], "loading quantised weights")

    def pinned(self) -> Self:
        """These settings with an absolute path or an exact commit. Fetches only the model's config."""
        if adapter := model_file(self.model, self.revision, "adapter_config.json"):
            base = read_json(adapter).get("base_model_name_or_path")
            raise UserError(
                f"'{self.model}' is an adapter. Name its base ({base}) as backbone.model, and its folder as init_from."
            )
        if self.is_local and (Path(self.model) / "config.json").is_file():
            return self.model_copy(update={"model": str(Path(self.model).resolve())})
        if config_file := model_file(self.model, self.revision, "config.json"):
            return self.model_copy(update={"revision": config_file.parent.name})
        raise UserError(
            f"the model '{self.model}' is neither a folder with a config.json nor a model that could be fetched "
            "from Hugging Face. Check its name, your connection, and your login if the model is gated."
        )


# Others, such as worker_cls, name code to import, which a stranger's run must not be able to do.
VLLM_ARGUMENTS = {
    "attention_backend",
    "cpu_offload_gb",
    "disable_custom_all_reduce",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_dtype",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "pipeline_parallel_size",
    "quantization",
    "tensor_parallel_size",
}


def model_file(model: str, revision: str | None, name: str) -> Path | None:
    """One file of a local or hub model, or None if it can't be had."""
    from huggingface_hub import errors, hf_hub_download

    if Path(model).is_dir():
        return path if (path := Path(model) / name).is_file() else None
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError):
        return None
