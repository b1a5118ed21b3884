"""Rewrites a causal model's files: with its adapter merged in, or with its weights in 4 bits."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import chdir
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

import torch

from rankstack.backbones.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, can_merge, load_adapter
from rankstack.backbones.checkpoint import Checkpoint, quietly
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.engines.loading import in_nf4
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokens
from rankstack.core.errors import UserError
from rankstack.core.files import copy_files, files_under

Method = Literal["nf4", "awq", "gptq"]

# Named one by one, since a model's folder may also hold other formats, logs or credentials.
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
DESCRIPTIONS = [
    *("config.json", "config_sentence_transformers.json", "sentence_*_config.json", "modules.json"),
    *("generation_config.json", "quantize_config.json", "[0-9]_*/config.json", "[0-9]_*/*.safetensors"),
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "special_tokens_map.json", "added_tokens.json", "*.jinja"),
    *("artifact.metadata", "router_config.json", "*_[0-9]_*/*.json", "*_[0-9]_*/*.safetensors"),  # ColBERT; a Router
]


def copy_base(config: BackboneConfig, target: Path, with_weights: bool = True) -> None:
    """Copy the configured model's files, other than those that `target` has already."""
    from huggingface_hub import errors, snapshot_download

    patterns = DESCRIPTIONS + WEIGHTS if with_weights else DESCRIPTIONS
    source = config.model
    if not config.is_local:
        try:
            source = snapshot_download(config.model, revision=config.revision, allow_patterns=patterns)
        except (errors.HfHubHTTPError, errors.EntryNotFoundError) as error:
            raise UserError(f"'{config.model}' can't be fetched to be copied: {str(error).splitlines()[0]}") from None
    wanted = {
        name: path for name, path in files_under(Path(source)).items() if any(fnmatch(name, each) for each in patterns)
    }
    copy_files({name: path for name, path in wanted.items() if not (target / name).exists()}, target)
    if with_weights and not any(target.glob(WEIGHTS[0])):  # it comes only as a pickle
        _save(_load(Checkpoint(config)), target)


def merge_adapter(checkpoint: Checkpoint) -> None:
    """Replace the adapter in the checkpoint's folder with whole weights, in the base's own precision."""
    folder, base = checkpoint.adapter, Checkpoint(checkpoint.config.model_copy(update={"quantize": None}))
    assert folder
    if base.quantization:
        raise UserError(f"'{checkpoint.config.model}' is quantised, and merging would round the adapter away.")
    adapted, _ = load_adapter(_load(base), folder)
    if not can_merge(adapted):
        raise UserError("this adapter also changes the embeddings or the output layer, so it can't be merged.")
    copy_base(base.config, folder, with_weights=False)
    _save(adapted.merge_and_unload(), folder)
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (folder / name).unlink()


def quantize(folder: Path, method: Method, prompts: Sequence[Tokens], runtime: Runtime) -> None:
    """Replace the whole weights in `folder` with 4-bit ones. NF4 needs no prompts to calibrate on."""
    checkpoint = Checkpoint(BackboneConfig(model=str(folder)))
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        if method == "nf4":
            model = _load(checkpoint, quantization_config=in_nf4(torch.float16), device_map=runtime.torch_device())
            _save(model, Path(scratch))
        else:
            _calibrate(checkpoint, method, prompts, Path(scratch))
        for old in [path for pattern in WEIGHTS for path in folder.glob(pattern)]:
            old.unlink()
        for new in [path for pattern in (*WEIGHTS, "config.json") for path in Path(scratch).glob(pattern)]:
            new.replace(folder / new.name)
    runtime.free_memory()


def _calibrate(checkpoint: Checkpoint, method: Method, prompts: Sequence[Tokens], target: Path) -> None:
    if (os.cpu_count() or 1) < 3:  # it would start one worker, and then ask for two
        os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    import gptqmodel

    described = checkpoint.text_architecture
    widths = (described.hidden_size, described.intermediate_size)
    group = next((size for size in (128, 64) if not any(width % size for width in widths)), 32)
    # vLLM's fast kernels take AWQ only with zero points, and GPTQ only without.
    kind = gptqmodel.AWQConfig if method == "awq" else gptqmodel.GPTQConfig
    source = str(Path(checkpoint.config.model).absolute())
    with chdir(target := target.absolute()):  # it leaves logs in the working folder
        model = gptqmodel.GPTQModel.load(source, kind(bits=4, group_size=group, sym=method == "gptq"))
        examples = [{"input_ids": each.ids, "attention_mask": [1] * len(each.ids)} for each in prompts]
        model.quantize(examples, backend=gptqmodel.BACKEND(f"{method}_torch"))  # only packs, and needs no compiler
        model.save(str(target))


def _load(checkpoint: Checkpoint, **arguments: Any) -> Any:
    """As the class that saved it, so that no weight is lost and none is made up."""
    import transformers

    named = (checkpoint.architecture.architectures or [""])[0]
    kind = getattr(transformers, named, None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    return checkpoint.load(kind if is_model else transformers.AutoModel, dtype="auto", **arguments)


def _save(model: Any, folder: Path) -> None:
    with quietly():
        model.save_pretrained(folder)
