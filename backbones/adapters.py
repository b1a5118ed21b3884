"""LoRA adapters, in peft's file format."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from rankstack.backbones.config import Lora
from rankstack.core.errors import UserError
from rankstack.core.files import files_under, read_json, write_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
TASK_HEAD = re.compile(r"(^|\.)(score|classifier|classification_head)\.")
# Layers that a model loaded for text and for another task may lack.
OPTIONAL_LAYERS = re.compile(
    r"(^|\.)(score|\w*classifier|\w*_head|head|cls|pooler|decoder|vis\w+|audio\w+|\w*projector)\."
)

PASSED_KEYS = ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "lora_bias")
# These say where the adapter came from, or which weights it saved, and the weights' own names say that too.
DESCRIPTIVE_KEYS = {"peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"}
DESCRIPTIVE_KEYS |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
DESCRIPTIVE_KEYS |= {"bias", "fan_in_fan_out", "inference_mode", "runtime_config", "megatron_core", "eva_config"}
DESCRIPTIVE_KEYS |= {"qalora_group_size", "ensure_weight_tying"}
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
SUBTRACTED_INITS = ("pissa", "olora")  # peft takes their first update out of the base weights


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

    text_model = getattr(model.base_model, "language_model", model.base_model)
    body = set(text_model.modules())
    return [
        name
        for name, module in model.named_modules()
        if module in body and (isinstance(module, torch.nn.Linear | Conv1D) or hasattr(module, "qweight"))
    ]


def read_adapter_config(folder: Path, for_vllm: bool = False) -> dict[str, Any]:
    """The adapter's config, once each of its keys is known to be honoured."""
    saved: dict[str, Any] = read_json(folder / ADAPTER_CONFIG)
    honoured = {*DESCRIPTIVE_KEYS, *PASSED_KEYS, "init_lora_weights", "rank_pattern", "alpha_pattern"}
    if for_vllm:
        honoured -= {"use_dora", "lora_bias", "rank_pattern", "alpha_pattern"}
    features = [key for key, value in saved.items() if value and key not in honoured]
    if (init := _init_of(saved)) not in (*PLAIN_INITS, *(() if for_vllm else SUBTRACTED_INITS)):
        features = [f"init_lora_weights={init}"]
    if saved.get("peft_type", "LORA") != "LORA":
        features = [f"peft_type={saved['peft_type']}"]
    if features:
        raise UserError(
            f"{folder}: this adapter uses {features[0]}, which isn't supported{' with vLLM' if for_vllm else ''}. "
            "Merge it into its base with peft, and name the merged model."
        )
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder}: the adapter needs its weights as {ADAPTER_WEIGHTS}.")
    return saved


def head_labels(folder: Path) -> int | None:
    """How many outputs the classification head that was saved with an adapter has, if there is one."""
    read_adapter_config(folder)
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as weights:
        names = [name for name in weights.keys() if TASK_HEAD.search(name) and ".lora_" not in name]  # noqa: SIM118
        return min((int(weights.get_slice(name).get_shape()[0]) for name in names), default=None)


def load_adapter(model: Any, folder: Path) -> tuple[Any, dict[str, torch.Tensor]]:
    """Attach a saved adapter, whether it was trained on the bare model or under a task head.

    Returns the peft model, and the whole weights, such as a classifier's, that came with it.
    """
    import peft
    from peft.utils.other import get_pattern_key

    saved, tensors = read_adapter_config(folder), load_file(folder / ADAPTER_WEIGHTS)
    names = _names_in(model, list(tensors), folder)
    whole = {name: tensors[key] for key, name in names.items() if ".lora_" not in name}
    low_rank = {name: tensors[key] for key, name in names.items() if ".lora_" in name}
    layers = {
        _module_of(name): _module_of(key.removeprefix(PEFT_PREFIX)) for key, name in names.items() if name in low_rank
    }

    def by_layer(patterns: dict[str, float]) -> dict[str, float]:
        """Patterns match the names that the adapter was trained under, which may not be these."""
        matched = {layer: get_pattern_key(patterns, trained_name) for layer, trained_name in layers.items()}
        return {f"^{layer}": patterns[pattern] for layer, pattern in matched.items() if pattern in patterns}

    settings = {key: saved[key] for key in PASSED_KEYS if key in saved}
    settings |= {key: by_layer(saved.get(key) or {}) for key in ("rank_pattern", "alpha_pattern")}
    try:
        _load_whole_weights(model, whole)
        if _init_of(saved) in SUBTRACTED_INITS:
            _subtract_initial_update(model, low_rank, settings, _init_of(saved))
            settings = _with_rank_times(settings, 2)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=sorted(layers), **settings))
        peft.set_peft_model_state_dict(adapted, {PEFT_PREFIX + name: tensor for name, tensor in low_rank.items()})
    except RuntimeError:
        raise UserError(f"{folder}: this adapter's shapes don't fit the model. Was it trained on another?") from None
    return adapted, whole


def _init_of(config: dict[str, Any]) -> Any:
    init = config.get("init_lora_weights", True)
    return init.lower() if isinstance(init, str) else init


def _names_in(model: Any, keys: list[str], folder: Path) -> dict[str, str]:
    """Each saved weight's name in this model. Only the layers of another task's head may have no place."""
    modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
    nested = "language_model." if hasattr(model.base_model, "language_model") else ""
    names = {}
    for key in keys:
        name = key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
        bare = re.sub(rf"^({re.escape(prefix)}|model\.|transformer\.)?(language_model\.)?", "", name)
        spellings = (name, nested + bare, prefix + nested + bare)
        if found := next((each for each in spellings if _module_of(each) in modules), None):
            names[key] = found
    if not any(".lora_" in name for name in names):
        raise UserError(f"{folder}: no layer of this adapter matches the model. Was it trained on another one?")
    if lost := [key for key in keys if key not in names and not OPTIONAL_LAYERS.search(key)]:
        raise UserError(f"{folder}: the model has no place for this adapter's {lost[0]}. Was it trained on another?")
    return names


def _load_whole_weights(model: Any, weights: dict[str, torch.Tensor]) -> None:
    """peft trains its own copy of a saved layer, so an output layer no longer shares the embeddings' weights."""
    output = model.get_output_embeddings()
    if output is not None and output.weight is model.get_input_embeddings().weight:
        named = dict(model.named_parameters(remove_duplicate=False))
        if any(named.get(name) is output.weight for name in weights):
            output.weight = torch.nn.Parameter(output.weight.detach().clone())
            model.config.tie_word_embeddings = False
    model.load_state_dict(weights, strict=False)


def _subtract_initial_update(
    model: Any, low_rank: dict[str, torch.Tensor], settings: dict[str, Any], init: str
) -> None:
    """Make PiSSA's or OLoRA's factors those of a plain adapter of twice the rank, on the unchanged base weights."""
    for name in [name for name in low_rank if name.endswith(".lora_A.weight")]:
        layer, up_name = model.get_submodule(_module_of(name)), name.replace("lora_A", "lora_B")
        if getattr(model, "is_quantized", False):
            raise UserError(f"an adapter with init_lora_weights={init} needs base weights that aren't quantised.")
        weight = layer.weight.detach().float()
        weight = weight if isinstance(layer, torch.nn.Linear) else weight.T  # [out, in]
        rank = len(low_rank[name])
        if init == "pissa":
            alpha = settings["alpha_pattern"].get(f"^{_module_of(name)}", settings["lora_alpha"])
            scale = alpha / (rank**0.5 if settings.get("use_rslora") else rank)
            up, values, down = torch.linalg.svd(weight, full_matrices=False)
            roots = (values / scale).sqrt()
            up, down = up * roots, roots[:, None] * down
        else:
            up, down = torch.linalg.qr(weight)
        low_rank[name] = torch.cat([low_rank[name].float(), down[:rank].cpu()])
        low_rank[up_name] = torch.cat([low_rank[up_name].float(), -up[:, :rank].cpu()], 1)


def _with_rank_times(config: dict[str, Any], factor: int) -> dict[str, Any]:
    """The config of an adapter with this many times the rank, whose update keeps its scale."""
    growth = factor**0.5 if config.get("use_rslora") else factor
    return config | {
        "r": config["r"] * factor,
        "lora_alpha": config["lora_alpha"] * growth,
        "rank_pattern": {name: rank * factor for name, rank in (config.get("rank_pattern") or {}).items()},
        "alpha_pattern": {name: alpha * growth for name, alpha in (config.get("alpha_pattern") or {}).items()},
    }


def _module_of(weight: str) -> str:
    return weight.split(".lora_")[0] if ".lora_" in weight else weight.rpartition(".")[0]


def can_merge(adapted: Any) -> bool:
    """Merging an update of tied embeddings would change the output layer too."""
    ends = (adapted.get_input_embeddings(), adapted.get_output_embeddings())
    return not any(hasattr(layer, "base_layer") for layer in ends)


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
    if unknown_names := [key for key in weights if ".lora_" not in key or ".layers." not in key]:
        raise UserError(f"vLLM can't serve this adapter, which also changes {unknown_names[0]}.")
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
        if config.get("use_dora"):
            raise UserError("DoRA adapters can't be averaged. Use final=mean_scores.")
        write_json(target / ADAPTER_CONFIG, _with_rank_times(config, count))


def _merged(key: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    if ".lora_A" in key or ".lora_embedding_A" in key:
        return torch.cat(tensors, dim=0)
    if ".lora_B.weight" in key or ".lora_embedding_B" in key:
        return torch.cat(tensors, dim=1) / len(tensors)
    return torch.stack(tensors).mean(0) if tensors[0].is_floating_point() else tensors[0]
