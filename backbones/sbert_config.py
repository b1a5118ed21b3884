"""What a checkpoint's sentence-transformers files say. Each key is honoured, or refused by name."""

from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, Self

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import model_file
from rankstack.core.data import Side
from rankstack.core.errors import UserError
from rankstack.core.files import read_json, write_json

ModelType = Literal["SentenceTransformer", "CrossEncoder", "MultiVectorEncoder"]

MODULES, MODEL_FILE = "modules.json", "config_sentence_transformers.json"
TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
SUPPORTED_MODULES = {
    "SentenceTransformer": {"Pooling", "AttentionPooling", "Dense", "Dropout", "LayerNorm", "Normalize"},
    "CrossEncoder": {"LogitScore"},
    "MultiVectorEncoder": {"Dense", "MultiVectorMask", "Normalize"},
}
TASK_OUTPUTS = {"feature-extraction": "last_hidden_state"} | dict.fromkeys(
    ("sequence-classification", "text-generation", "any-to-any"), "logits"
)
HONOURED_KEYS = {"max_seq_length", "query_length", "document_length", "do_lower_case"}
HONOURED_KEYS |= {"transformer_task", "modality_config", "module_output_name"}
# These decide where a model runs and how its batches are laid out, and change no score.
HARMLESS_KEYS = {"unpad_inputs", "trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "padding_side"}
HARMLESS_KEYS |= {"padding", "pad_to_multiple_of", "image", "audio", "video"}
PROMPT_NAMES: dict[Side, tuple[str, ...]] = {"query": ("query",), "item": ("document", "passage", "corpus")}


@dataclass(frozen=True)
class SbertConfig:
    """Empty for a checkpoint that has no such files, or was saved as the other type of model."""

    source: tuple[str, str | None] = ("", None)  # the name and revision that hold the files
    entries: list[dict[str, Any]] = field(default_factory=list)  # of modules.json
    transformer: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, checkpoint: Checkpoint, wanted: ModelType) -> Self:
        found = cls.saved(checkpoint)
        if not found.entries or found.model_type in {"SentenceTransformer", "CrossEncoder"} - {wanted}:
            return cls()
        if found.model_type != wanted:
            raise found.unsupported(f"the model type {found.model_type}")
        return found.checked(wanted)

    @classmethod
    def saved(cls, checkpoint: Checkpoint) -> Self:
        """Whatever the files say, unchecked."""
        config = checkpoint.config
        source = (str(checkpoint.folder), None) if checkpoint.saved(MODULES) else (config.model, config.revision)

        def first_of(*names: str) -> Any:
            path = next(filter(None, (model_file(*source, name) for name in names)), None)
            return read_json(path) if path else {}

        entries = first_of(MODULES)
        return cls(source, entries, first_of(*TRANSFORMER_FILES), first_of(MODEL_FILE)) if entries else cls()

    def checked(self, model_type: ModelType) -> Self:
        self._check_modules(self.entries[:1], {"Transformer"})
        self._check_modules(self.modules, SUPPORTED_MODULES[model_type])
        self._check_keys(HONOURED_KEYS | ({"query_expansion"} if model_type == "MultiVectorEncoder" else set()))
        return self

    @property
    def model_type(self) -> str:
        return str(self.model.get("model_type", "SentenceTransformer"))

    @property
    def modules(self) -> list[dict[str, Any]]:
        """The entries after the transformer's."""
        return self.entries[1:]

    @property
    def chat_options(self) -> dict[str, Any]:
        options = (self.transformer.get("processing_kwargs") or {}).get("chat_template") or {}
        return {name: value for name, value in options.items() if name != "restore_suffix"}  # no wording is ever cut

    @property
    def message_format(self) -> str | None:
        """`flat`, `structured` or `auto` where its texts go through the chat template."""
        message = self.transformer.get("modality_config", {}).get("message")
        return message and str(message.get("format", "auto"))

    def prompt(self, side: Side | None = None) -> str:
        """The text before a query or an item, or else the default one. An empty prompt overrides the default."""
        prompts = self.model.get("prompts") or {}
        names = (*(PROMPT_NAMES[side] if side else ()), self.model.get("default_prompt_name"))
        return next((prompts[name] or "" for name in names if name in prompts), "")

    def max_tokens(self, side: Side) -> int | None:
        return self.transformer.get("query_length" if side == "query" else "document_length")

    def unsupported(self, feature: str) -> UserError:
        return UserError(f"'{self.source[0]}' uses {feature}, which isn't supported.")

    def load_module(self, kind: Any, entry: dict[str, Any], feature: str) -> Any:
        """The module of this entry, which may work only on the named `feature`."""
        name, revision = self.source
        where = {"subfolder": entry["path"], "revision": revision}
        activation = kind.load_config(name, **where).get("activation_function", "torch.")
        if not activation.startswith("torch."):  # sentence-transformers would put tanh in its place
            raise self.unsupported(f"the activation_function {activation}")
        defaults = {"init_defaults": {"module_input_name": feature}} if kind.__name__ == "Dense" else {}
        module = kind.load(name, **where, **defaults)
        for key in ("module_input_name", "module_output_name"):
            if getattr(module, key, feature) != feature:
                raise self.unsupported(f"{kind.__name__} with the {key} {getattr(module, key)}")
        return module

    def write(self, folder: Path, modules: list[Any]) -> None:
        """Save these settings and the modules that follow the transformer, for sentence-transformers to load."""
        listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
        for number, module in enumerate(modules, 1):
            kind = type(module)
            path = folder / f"{number}_{kind.__name__}"
            path.mkdir(exist_ok=True)
            module.save(str(path))
            # Every release of sentence-transformers knows its embedding modules under their oldest names.
            has_old_name = kind.__module__.startswith("sentence_transformers") and "_encoder" not in kind.__module__
            package = "sentence_transformers.models" if has_old_name else kind.__module__
            listed.append({"idx": number, "name": str(number), "path": path.name, "type": f"{package}.{kind.__name__}"})
        write_json(folder / MODULES, listed)
        write_json(folder / TRANSFORMER_FILES[0], self.transformer)
        write_json(folder / MODEL_FILE, self.model)

    def _check_modules(self, entries: list[dict[str, Any]], supported: set[str]) -> None:
        """Importing whatever a checkpoint names would run a stranger's code."""
        for entry in entries:
            package, _, name = entry["type"].rpartition(".")
            if name not in supported or package.split(".")[0] not in ("sentence_transformers", "rankstack"):
                raise self.unsupported(f"the sentence-transformers module {entry['type']}")
            if name == "Transformer" and entry["path"]:
                raise self.unsupported(f"a transformer in the sub-folder {entry['path']}")

    def _check_keys(self, honoured: set[str]) -> None:
        rest = {key: value for key, value in self.transformer.items() if key not in honoured}
        rest["processing_kwargs"] = (rest.get("processing_kwargs") or {}) | {"chat_template": None}
        if key := _first_set_key(rest):
            raise self.unsupported(f"the sentence-transformers setting {key}")
        if key := min(self.chat_options.keys() & {"max_length", "truncation", "padding"}, default=None):
            raise self.unsupported(f"the sentence-transformers setting processing_kwargs.chat_template.{key}")
        task = self.transformer.get("transformer_task", "feature-extraction")
        embeds = self.model.get("model_type") != "CrossEncoder"
        if task not in TASK_OUTPUTS or embeds != (task == "feature-extraction"):
            raise self.unsupported(f"the transformer_task {task}")
        for modality, entry in self.transformer.get("modality_config", {}).items():
            reads = (entry["method"], entry["method_output_name"])
            if modality in ("text", "message") and reads != ("forward", TASK_OUTPUTS[task]):
                raise self.unsupported(f"a modality_config that reads {reads[1]} from {reads[0]}")


def require_sbert_6(purpose: str) -> None:
    if int(version("sentence-transformers").partition(".")[0]) < 6:
        raise UserError(f"{purpose} needs sentence-transformers 6 or later.")


def _first_set_key(settings: dict[str, Any]) -> str | None:
    """The dotted name of the first setting that has a value and could change a score."""
    for key, value in settings.items():
        if key in HARMLESS_KEYS or value is None:
            continue
        if not isinstance(value, dict):
            return key
        if inner := _first_set_key(value):
            return f"{key}.{inner}"
    return None
