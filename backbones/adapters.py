"""LoRA adapters, in peft's file format."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from rankstack.backbones.config import Lora
from rankstack.core.errors import UserError
from rankstack.core.files import files_under, read_json, write_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."


def new_adapter(model: Any, lora: Lora) -> Any:
    import peft

    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or projections(model),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"backbone.lora doesn't suit this model: {error}") from None


def projections(model: Any) -> list[str]:
    """Not peft's "all-linear", which passes over AWQ's and GPTQ's layers."""
    from transformers.pytorch_utils import Conv1D

    body = set(model.base_model.modules())
    return [
        name
        for name, module in model.named_modules()
        if module in body and (isinstance(module, torch.nn.Linear | Conv1D) or hasattr(module, "qweight"))
    ]


def load_adapter(model: Any, folder: Path) -> tuple[Any, dict[str, torch.Tensor]]:
    """Attach a saved adapter, whether it was trained on the bare model or under a task head.

    Returns the peft model, and the whole weights, such as a classifier's, that came with it.
    """
    import peft

    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder}: the adapter needs its weights as {ADAPTER_WEIGHTS}.")
    modules = dict(model.named_modules())
    prefix = f"{model.base_model_prefix}."

    def renamed(key: str) -> str | None:
        name = key.removeprefix(PEFT_PREFIX)
        spellings = (name, name.removeprefix(prefix), prefix + name)
        return next((new for new in spellings if _module_of(new) in modules), None)

    # What has no place here belongs to another task's head.
    weights = {new: tensor for key, tensor in load_file(folder / ADAPTER_WEIGHTS).items() if (new := renamed(key))}
    whole = {name: tensor for name, tensor in weights.items() if ".lora_" not in name}
    low_rank = {PEFT_PREFIX + name: tensor for name, tensor in weights.items() if name not in whole}
    if not low_rank:
        raise UserError(f"{folder}: no layer of this adapter matches the model. Was it trained on another one?")

    saved = read_json(folder / ADAPTER_CONFIG)
    kept = ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
    targets = sorted({_module_of(name) for name in weights if name not in whole})
    config = peft.LoraConfig(target_modules=targets, **{key: saved[key] for key in kept if key in saved})
    try:
        model.load_state_dict(whole, strict=False)
        adapted = peft.get_peft_model(model, config)
        peft.set_peft_model_state_dict(adapted, low_rank)
    except RuntimeError:
        raise UserError(f"{folder}: this adapter's shapes don't fit the model. Was it trained on another?") from None
    return adapted, whole


def _module_of(weight: str) -> str:
    return weight.split(".lora_")[0] if ".lora_" in weight else weight.rpartition(".")[0]


def save_adapter(adapted: Any, whole: dict[str, torch.Tensor], base: tuple[str, str | None], folder: Path) -> None:
    """Write the adapter, along with the weights that the base checkpoint lacks."""
    import peft

    weights = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    weights |= {PEFT_PREFIX + name: tensor for name, tensor in whole.items()}
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}, folder / ADAPTER_WEIGHTS)
    config = adapted.peft_config["default"].to_dict()
    # Servers such as vLLM know layers by their last name only.
    targets = sorted({_module_of(name).rpartition(".")[2] for name in weights if ".lora_" in name})
    config |= {"base_model_name_or_path": base[0], "revision": base[1], "target_modules": targets}
    write_json(folder / ADAPTER_CONFIG, json.loads(json.dumps(config, default=sorted)))


def write_for_causal_model(folder: Path, target: Path) -> None:
    """Copy an adapter under the layer names of a model with a language head, which are those that vLLM knows."""
    weights = {
        f"{PEFT_PREFIX}model.{key.removeprefix(PEFT_PREFIX).removeprefix('model.')}": tensor
        for key, tensor in load_file(folder / ADAPTER_WEIGHTS).items()
    }
    if strangers := [key for key in weights if ".lora_" not in key or ".layers." not in key]:
        raise UserError(f"vLLM can't serve this adapter, which also changes {strangers[0]}.")
    save_file(weights, target / ADAPTER_WEIGHTS)
    shutil.copy(folder / ADAPTER_CONFIG, target)


def average_checkpoints(folders: Sequence[Path], target: Path) -> None:
    """Save the model whose update to the base weights is exactly the mean of these models' updates.

    The mean of products is not the product of means, so the adapters' factors are joined along their rank.
    """
    count = len(folders)
    shutil.copytree(folders[0], target, dirs_exist_ok=True)
    for name in files_under(target):
        if name.endswith(".safetensors"):
            models = [load_file(folder / name) for folder in folders]
            merged = {key: _merged(key, [model[key] for model in models]) for key in models[0]}
            save_file(merged, target / name, metadata={"format": "pt"})
    if (target / ADAPTER_CONFIG).is_file():
        config = read_json(target / ADAPTER_CONFIG)
        if config.get("use_dora") or config.get("rank_pattern") or config.get("alpha_pattern"):
            raise UserError("only plain LoRA adapters can be averaged. Use final=mean_scores.")
        growth = count**0.5 if config.get("use_rslora") else count  # keeps the update's scale
        write_json(
            target / ADAPTER_CONFIG, config | {"r": config["r"] * count, "lora_alpha": config["lora_alpha"] * growth}
        )


def _merged(key: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    if ".lora_A" in key or ".lora_embedding_A" in key:
        return torch.cat(tensors, dim=0)
    if ".lora_B" in key or ".lora_embedding_B" in key:
        return torch.cat(tensors, dim=1) / len(tensors)
    return torch.stack(tensors).mean(0) if tensors[0].is_floating_point() else tensors[0]
