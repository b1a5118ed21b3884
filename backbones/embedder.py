"""`Embedder`: one unit vector a text. It reads and writes sentence-transformers' checkpoint layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.decoder import Engine, load_engine
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from rankstack.backbones.transformer import Transformer
from rankstack.core.arrays import Array
from rankstack.core.data import Side
from rankstack.core.errors import UserError
from rankstack.core.files import write_json
from rankstack.core.templates import Draft, Piece

Pooling = Literal["auto", "mean", "cls", "lasttoken", "attention", "lstm_attention"]

MODULES, TEXT_SETTINGS, MODEL_SETTINGS = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
PROMPT_NAMES: dict[Side, tuple[str, ...]] = {"query": ("query",), "item": ("document", "passage", "corpus")}


class Embedder(nn.Module):
    def __init__(self, checkpoint: Checkpoint, pooling: Pooling, runtime: Runtime, trainable: bool) -> None:
        super().__init__()
        self._text_settings = checkpoint.json(TEXT_SETTINGS) or {}
        self._settings = checkpoint.json(MODEL_SETTINGS) or {}
        self.tokenizer = Tokenizer(checkpoint, self._text_settings.get("max_seq_length"))
        if self._text_settings.get("do_lower_case"):
            self.tokenizer.lower_case()
        self.pooling, *after = _load_modules(checkpoint, pooling)
        self.after_pooling = nn.Sequential(*after)
        self.to(runtime.torch_device())

        self.backbone: Any
        self._reads_last_token = checkpoint.is_causal and getattr(self.pooling, "pooling_mode", "") == "lasttoken"
        if self._reads_last_token:
            self.tokenizer.end_with_eos()
            self.backbone = load_engine(checkpoint, self.tokenizer, "states", runtime, trainable)
        elif checkpoint.config.engine == "vllm":
            raise UserError("backbone.engine=vllm embeds only with a causal model and last-token pooling.")
        else:
            self.backbone = Transformer(checkpoint, self.tokenizer, "AutoModel", runtime, trainable)

    def prompt(self, side: Side) -> str:
        """The text that the checkpoint expects before a query or a document."""
        prompts = self._settings.get("prompts") or {}
        names = (*PROMPT_NAMES[side], self._settings.get("default_prompt_name"))
        return str(next(filter(None, map(prompts.get, names)), ""))

    def tokenise(self, drafts: Sequence[Draft], side: Side) -> list[Tokens]:
        prompt = Piece(self.prompt(side))
        sequences = self.tokenizer.encode([[prompt, *draft] for draft in drafts])
        if not prompt.text or getattr(self.pooling, "include_prompt", True):
            return sequences
        unpooled = len(self.tokenizer.encode([[prompt]])[0].ids) - 1
        return [each._replace(unpooled=unpooled) for each in sequences]

    def forward(self, sequences: Sequence[Tokens]) -> Tensor:
        """Queries and items may come together."""

        def pool(output: Any, mask: Tensor, group: Array) -> Tensor:
            states = output.last_hidden_state.float().to(mask.device)
            lengths, own = np.unique([sequences[row].unpooled for row in group], return_inverse=True)
            ways = [self._pooled(states, mask, int(each)) for each in lengths]
            pooled: Tensor = ways[0] if len(ways) == 1 else torch.stack(ways)[own, np.arange(len(group))]
            return pooled

        engine: Engine = self.backbone
        pooled = engine.final_states(sequences) if self._reads_last_token else self.backbone.run(sequences, pool)
        return torch.nn.functional.normalize(self.after_pooling({"sentence_embedding": pooled})["sentence_embedding"])

    def _pooled(self, states: Tensor, mask: Tensor, unpooled: int) -> Any:
        # A copy, since some versions of sentence-transformers write into the mask.
        features = {"token_embeddings": states, "attention_mask": mask.clone(), "prompt_length": unpooled}
        return self.pooling(features)["sentence_embedding"]

    def save(self, folder: Path) -> None:
        self.backbone.save(folder)
        listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
        for number, module in enumerate([self.pooling, *self.after_pooling, _classes()["Normalize"]()], 1):
            kind = type(module)
            path = folder / f"{number}_{kind.__name__}"
            path.mkdir(exist_ok=True)
            module.save(str(path))
            package = kind.__module__ if kind.__module__.startswith("rankstack") else "sentence_transformers.models"
            listed.append({"idx": number, "name": str(number), "path": path.name, "type": f"{package}.{kind.__name__}"})
        write_json(folder / MODULES, listed)
        lower_case = self._text_settings.get("do_lower_case", False)
        write_json(folder / TEXT_SETTINGS, {"max_seq_length": self.tokenizer.limit, "do_lower_case": lower_case})
        prompts = {"query": self.prompt("query"), "document": self.prompt("item")}
        write_json(folder / MODEL_SETTINGS, {"prompts": prompts, "similarity_fn_name": "cosine"})


def _classes() -> dict[str, Any]:
    """The modules that a checkpoint may name. Importing whatever it names would run a stranger's code."""
    from sentence_transformers.sentence_transformer import modules

    from rankstack.backbones.attention_pooling import AttentionPooling

    known = (modules.Pooling, modules.Dense, modules.LayerNorm, modules.Normalize, AttentionPooling)
    return {kind.__name__: kind for kind in known}


def _load_modules(checkpoint: Checkpoint, pooling: Pooling) -> list[Any]:
    """The pooling and what follows it: the checkpoint's own, unless another pooling is asked for."""
    classes, config = _classes(), checkpoint.config
    source = (str(checkpoint.folder), None) if checkpoint.saved(MODULES) else (config.model, config.revision)
    modules = []
    for entry in (checkpoint.json(MODULES) or [])[1:]:
        name = entry["type"].rpartition(".")[2]
        if name not in classes:
            raise UserError(f"'{source[0]}' uses the sentence-transformers module {name}, which isn't supported.")
        if name != "Normalize":
            modules.append(classes[name].load(source[0], subfolder=entry["path"], revision=source[1]))
    if modules and pooling in ("auto", modules[0].pooling_mode):
        return modules
    if pooling == "auto":
        pooling = "lasttoken" if checkpoint.is_causal else "mean"
    kind = classes["AttentionPooling" if pooling.endswith("attention") else "Pooling"]
    return [kind(checkpoint.architecture.hidden_size, pooling)]
