"""Which files a backbone starts from: base weights, and perhaps an adapter on top."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rankstack.backbones.adapters import ADAPTER_CONFIG, head_labels
from rankstack.backbones.config import BackboneConfig, model_file
from rankstack.backbones.families import FAMILIES, Family, family_of
from rankstack.core.errors import UserError
from rankstack.core.files import read_json


@dataclass(frozen=True)
class Checkpoint:
    """The configured model, overlaid by what a stage or a user saved in `folder`."""

    config: BackboneConfig
    folder: Path | None = None
    reads_padding: bool = False  # whether the states of tokens outside the attention mask are needed too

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

    def load(self, auto_class: Any, source: tuple[str, str | None] | None = None, **arguments: Any) -> Any:
        name, revision = source or self.base
        with loading(name):
            return auto_class.from_pretrained(
                name, revision=revision, trust_remote_code=self.config.trust_remote_code, **arguments
            )

    @cached_property
    def architecture(self) -> Any:
        """The transformers config, with the configured dropout and layers."""
        from transformers import AutoConfig

        architecture = self.load(AutoConfig)
        architecture._attn_implementation = None  # a config could name a kernel to fetch and run
        if self.config.dropout is not None:
            text = _text_part(architecture)
            for name, value in text.to_dict().items():
                if name.endswith(("dropout", "dropout_prob", "dropout_rate", "pdrop")) and isinstance(value, float):
                    setattr(text, name, self.config.dropout)
        if self.config.layers is not None:
            _keep_layers(_text_part(architecture), self.config.layers)
        return architecture

    @property
    def text_architecture(self) -> Any:
        """The config of the part that reads text, which a multimodal model nests inside its own."""
        return _text_part(self.architecture)

    @property
    def family(self) -> Family:
        family = family_of(self.text_architecture)
        return family._replace(unpads=None) if self.reads_padding else family

    @property
    def language_model_class(self) -> str | None:
        """The transformers class that predicts its next token, if it is a decoder."""
        from transformers.models.auto import modeling_auto

        kind = self.architecture.model_type
        # BERT and its kin have a causal class too, but they alone also have a masked one.
        if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or self._is_encoder_decoder:
            return None
        if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return "AutoModelForCausalLM"
        is_multimodal = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        return "AutoModelForImageTextToText" if is_multimodal else None

    @property
    def is_causal(self) -> bool:
        """Whether it is built as a decoder, even if its config has it attend both ways."""
        return self.language_model_class is not None

    @property
    def is_bidirectional(self) -> bool:
        """Whether a decoder's config has it attend both ways."""
        text = self.text_architecture
        both_ways = getattr(text, "use_bidirectional_attention", False) in (True, "all")
        return both_ways or not (getattr(text, "is_causal", True) and getattr(self.architecture, "is_causal", True))

    @property
    def trained_labels(self) -> int | None:
        """How many outputs its classification head has, or None where it has no such head."""
        if self.adapter and (labels := head_labels(self.adapter)):
            return labels
        classifies = any(name.endswith("ForSequenceClassification") for name in self.architecture.architectures or ())
        return int(self.architecture.num_labels) if classifies else None

    def check_body(self) -> None:
        """Refuse a model that gives no token states for a text alone."""
        kind = self.architecture.model_type
        if self._is_encoder_decoder and kind not in FAMILIES:
            raise UserError(f"'{self.config.model}' is an encoder-decoder of the type {kind}, which isn't supported.")

    @property
    def _is_encoder_decoder(self) -> bool:
        return bool(getattr(self.architecture, "is_encoder_decoder", False))

    @property
    def quantization(self) -> str | None:
        """Such as `nf4`, `awq` or `gptq`."""
        saved = getattr(self.architecture, "quantization_config", None) or {}
        method: str | None = dict(saved).get("quant_method")
        return self.config.quantize or method

    @property
    def position_limit(self) -> int | None:
        """The longest input that the model can take, or None where its positions are only relative."""
        text = self.text_architecture
        if getattr(text, "position_biased_input", True) is False:
            return None
        positions = getattr(text, "max_position_embeddings", None) or 0
        return positions - self.family.reserved_positions if positions > 0 else None


def _text_part(architecture: Any) -> Any:
    return getattr(architecture, "text_config", None) or architecture


def _keep_layers(text: Any, count: int) -> None:
    if count > text.num_hidden_layers:
        raise UserError(f"backbone.layers is {count}, but the model has only {text.num_hidden_layers}.")
    if not count and family_of(text).unpads not in ("bert", "mpnet"):  # others' code counts on a layer
        raise UserError(f"backbone.layers=0 is for BERT, RoBERTa and MPNet, and not for {text.model_type}.")
    text.num_hidden_layers = count
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:count]


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Around a library's loading of the model of this `name`, whose failures are the user's to fix."""
    try:
        with quietly():
            yield
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"the model '{name}' can't be loaded: {str(error).strip().splitlines()[0]}") from error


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
