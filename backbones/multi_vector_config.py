"""Reads a multi-vector checkpoint, whether sentence-transformers, PyLate or Stanford's ColBERT saved it.

The older two are translated to the first, as sentence-transformers' `MultiVectorEncoder` translates them.
"""

import string
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import model_file
from rankstack.backbones.sbert_config import MODULES, PROMPT_NAMES, SbertConfig, require_sbert_6
from rankstack.core.data import SIDES
from rankstack.core.errors import UserError
from rankstack.core.files import read_json

TOKENS = "token_embeddings"
PYLATE_DENSE = "pylate.models.Dense.Dense"
PYLATE_PREFIXES = {"query": "query_prefix", "document": "document_prefix"}  # by the prompt that each opens
PYLATE_KEYS = {*PYLATE_PREFIXES.values(), "query_length", "document_length", "query_expansion", "skiplist_words"}
PYLATE_KEYS |= {"do_query_expansion", "attend_to_expansion_tokens", "attend_to_mask_tokens"}
READING_KEYS = ("max_seq_length", "query_length", "document_length", "do_lower_case")
STANFORD_METADATA = "artifact.metadata"
COLBERT_QUERY_LENGTH = 32


class MultiVectorConfig(NamedTuple):
    settings: SbertConfig
    modules: list[Any]  # those after the transformer
    prefixes: tuple[str, ...] = ()  # of the prompts. Each is one token, though the tokenizer may not know it yet


def read_multi_vector(checkpoint: Checkpoint) -> MultiVectorConfig:
    """Any other model gives its token states at unit length, and keeps its prompts and lengths."""
    require_sbert_6("a multi-vector model")
    is_stanford = "HF_ColBERT" in (checkpoint.architecture.architectures or ())
    has_modules = checkpoint.saved(MODULES) or model_file(*checkpoint.base, MODULES)
    # Saved again by transformers, it keeps only its metadata, and mustn't pass for a plain encoder.
    if not has_modules and (is_stanford or model_file(*checkpoint.base, STANFORD_METADATA)):
        return _from_stanford(checkpoint)
    saved = SbertConfig.saved(checkpoint)
    if saved.model_type == "ColBERT" or saved.model.keys() & PYLATE_KEYS:
        return _from_pylate(saved)
    if saved.model_type == "MultiVectorEncoder" or is_stanford:
        return MultiVectorConfig(saved.checked("MultiVectorEncoder"), _saved_modules(saved))
    embedder = SbertConfig.read(checkpoint, "SentenceTransformer")
    transformer = {key: value for key, value in embedder.transformer.items() if key in READING_KEYS}
    prompts = {PROMPT_NAMES[side][0]: embedder.prompt(side) for side in SIDES}
    return MultiVectorConfig(SbertConfig(embedder.source, [], transformer, {"prompts": prompts}), _ending([]))


def projection(inputs: int, outputs: int) -> Any:
    """A new one is orthogonal, and so keeps the tokens' cosines as well as it can without training."""
    from sentence_transformers.base.modules import Dense

    dense = Dense(inputs, outputs, bias=False, activation_function=None, module_input_name=TOKENS)
    nn.init.orthogonal_(dense.linear.weight)
    return dense


def _from_stanford(checkpoint: Checkpoint) -> MultiVectorConfig:
    from sentence_transformers.base.modules import Dense

    name, revision = checkpoint.base
    file = model_file(name, revision, STANFORD_METADATA)
    saved = read_json(file) if file else {}
    prompts = {
        "query": f"{saved.get('query_token_id') or '[unused0]'} ",
        "document": f"{saved.get('doc_token_id') or '[unused1]'} ",
    }
    expansion = _fixed_expansion(saved.get("query_maxlen"), saved.get("attend_to_mask_tokens"))
    transformer = {"document_length": saved.get("doc_maxlen"), "query_expansion": expansion}
    settings = SbertConfig(checkpoint.base, [], transformer, {"prompts": prompts})
    if (weight := Dense.load_torch_weights(name, revision=revision).get("linear.weight")) is None:
        raise UserError(f"'{name}' is a ColBERT checkpoint that lacks its projection, linear.weight.")
    dense = projection(weight.shape[1], len(weight))
    dense.linear.load_state_dict({"weight": weight})
    skiplist = list(string.punctuation) if saved.get("mask_punctuation", True) else []
    return MultiVectorConfig(settings, [dense, *_ending(skiplist)], tuple(prompts.values()))


def _from_pylate(saved: SbertConfig) -> MultiVectorConfig:
    model, prompts = saved.model, dict(saved.model.get("prompts") or {})
    prefixes = {name: model[key] or "" for name, key in PYLATE_PREFIXES.items() if key in model}
    for name, prefix in prefixes.items():
        prompts[name] = prefix + (prompts.get(name) or "").removeprefix(prefix)
    transformer = {key: model[key] for key in ("query_length", "document_length", "query_expansion") if key in model}
    if "query_expansion" not in model and model.keys() & PYLATE_KEYS and model.get("do_query_expansion") is not False:
        attends = model.get("attend_to_expansion_tokens", model.get("attend_to_mask_tokens"))
        transformer["query_expansion"] = _fixed_expansion(transformer.pop("query_length", None), attends)
    entries = [
        entry | {"type": "sentence_transformers.models.Dense"} if entry["type"] == PYLATE_DENSE else entry
        for entry in saved.entries
    ]
    similarity = "meanmaxsim" if model.get("similarity_fn_name") == "meanmaxsim" else "maxsim"
    model = model | {"prompts": prompts, "similarity_fn_name": similarity}
    settings = replace(saved, entries=entries, transformer=transformer | saved.transformer, model=model)
    modules = _saved_modules(settings.checked("MultiVectorEncoder"))
    if saved.model_type != "MultiVectorEncoder":
        skiplist = model.get("skiplist_words")
        modules += _ending(list(string.punctuation) if skiplist is None else skiplist)
    return MultiVectorConfig(settings, modules, tuple(filter(None, prefixes.values())))


def _fixed_expansion(length: int | None, attends: object) -> dict[str, Any]:
    return {"strategy": "fixed", "attend": bool(attends), "length": length or COLBERT_QUERY_LENGTH}


def _saved_modules(settings: SbertConfig) -> list[Any]:
    from sentence_transformers.base.modules import Dense, Normalize
    from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

    kinds = {kind.__name__: kind for kind in (Dense, MultiVectorMask, Normalize)}
    modules = [
        settings.load_module(kinds[entry["type"].rpartition(".")[2]], entry, TOKENS) for entry in settings.modules
    ]
    if any(getattr(module, "keep_only_token_ids", None) for module in modules):
        raise settings.unsupported("keep_only_token_ids")
    return modules


def _ending(skiplist: list[str]) -> list[Any]:
    from sentence_transformers.base.modules import Normalize
    from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask

    return [MultiVectorMask(skiplist), Normalize(TOKENS)]
