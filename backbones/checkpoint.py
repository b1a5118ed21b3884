"""Which files a backbone starts from: base weights, and perhaps an adapter on top."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rankstack.backbones.adapters import ADAPTER_CONFIG
from rankstack.backbones.config import BackboneConfig, model_file
from rankstack.core.errors import UserError
from rankstack.core.files import read_json


@dataclass(frozen=True)
class Checkpoint:
    """The configured model, overlaid by what a stage or a user saved in `folder`."""

    config: BackboneConfig
    folder: Path | None = None

    def saved(self, name: str) -> Path | None:
        return self.folder / name if self.folder and (self.folder / name).is_file() else None

    @property
    def adapter(self) -> Path | None:
        return self.folder if self.saved(ADAPTER_CONFIG) else None

    @property
    def has_own_weights(self) -> bool:
        return self.saved("config.json") is not None and self.adapter is None

    @property
    def base(self) -> tuple[str, str | None]:
        """The name and revision of the full weights."""
        return (str(self.folder), None) if self.has_own_weights else (self.config.model, self.config.revision)

    def json(self, name: str) -> Any:
        """A JSON file from the saved folder, else from the configured model, else None."""
        path = self.saved(name) or model_file(self.config.model, self.config.revision, name)
        return read_json(path) if path else None

    def load(self, auto_class: Any, **arguments: Any) -> Any:
        name, revision = self.base
        try:
            with quietly():
                return auto_class.from_pretrained(
                    name, revision=revision, trust_remote_code=self.config.trust_remote_code, **arguments
                )
        except (OSError, ValueError, ImportError) as error:
            raise UserError(f"the model '{name}' can't be loaded: {str(error).splitlines()[0]}") from error

    @cached_property
    def architecture(self) -> Any:
        """The transformers config, with the configured dropout."""
        from transformers import AutoConfig

        architecture = self.load(AutoConfig)
        architecture._attn_implementation = None  # a config could name a kernel to fetch and run
        if self.config.dropout is not None:
            for name, value in architecture.to_dict().items():
                if name.endswith(("dropout", "dropout_prob", "pdrop")) and isinstance(value, float):
                    setattr(architecture, name, self.config.dropout)
        return architecture

    @property
    def is_causal(self) -> bool:
        from transformers.models.auto import modeling_auto

        # BERT and its kin have a causal class too, but they alone also have a masked one.
        kind = self.architecture.model_type
        return (
            kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
            and kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        )

    @property
    def quantization(self) -> str | None:
        """Such as `nf4`, `awq` or `gptq`."""
        saved = getattr(self.architecture, "quantization_config", None) or {}
        method: str | None = dict(saved).get("quant_method")
        return self.config.quantize or method

    @property
    def position_limit(self) -> int | None:
        """The longest input that the model can take, or None where its positions are only relative."""
        architecture = self.architecture
        if getattr(architecture, "position_biased_input", True) is False:
            return None
        counts_from_padding = architecture.model_type in ("mpnet", "roberta", "xlm-roberta", "camembert")
        limit: int | None = getattr(architecture, "max_position_embeddings", None)
        return limit - 2 if limit and counts_from_padding else limit


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' bars and its reports on new heads, which are expected and checked here."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
