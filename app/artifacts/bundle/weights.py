"""Decides where a bundle's backbones come from: the stage's own folder, a copy of the base, or a Kaggle attachment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankstack.artifacts.bundle.kaggle import check_handle
from rankstack.artifacts.saved_run import SavedRun
from rankstack.backbones import quantization
from rankstack.backbones.config import QUANTISERS, BackboneConfig
from rankstack.backbones.quantization import Method
from rankstack.backbones.tokenizer import Tokens
from rankstack.core.errors import UserError, unknown
from rankstack.core.progress import say
from rankstack.recipes.graph import Graph

BASE = "base"


class Weights:
    """Merging and quantising concern causal models only. Encoders are small, and stay as they are."""

    def __init__(
        self, graph: Graph, saved: SavedRun, merge: bool, quantize: Method | None, attach: Mapping[str, str]
    ) -> None:
        self.graph, self.saved, self.quantize = graph, saved, quantize
        found = {name: graph.stages[name].checkpoint(saved.final_models(name)[0].folder()) for name in graph.predictors}
        self.checkpoints = {name: each for name, each in found.items() if each}
        causal = {name: each for name, each in self.checkpoints.items() if each.is_causal}
        self.merged = {name for name, each in causal.items() if merge and each.adapter}
        own = self.merged | {name for name, each in self.checkpoints.items() if each.has_own_weights}
        self.bases = {name: each.config.model for name, each in self.checkpoints.items() if name not in own}
        for model, handle in attach.items():
            if model not in self.bases.values():
                raise unknown("base model", model, set(self.bases.values()))
            check_handle(handle)
        self.attached = {name: attach[model] for name, model in self.bases.items() if model in attach}
        self.quantized = {
            name
            for name, each in causal.items()
            if quantize and name not in self.attached and each.quantization in (None, each.config.quantize)
        }
        if (merge or quantize) and not self.rewrites:
            raise UserError(
                "nothing to merge or quantise: both are for causal models that the bundle holds in 16 bits."
            )
        self.extras = {self._extra(name) for name in causal}
        self.extras |= {each.config.engine for each in self.checkpoints.values() if each.config.engine_traits.modules}

    @property
    def rewrites(self) -> bool:
        return bool(self.merged or self.quantized)

    def write(self, bundle: Path, prompts: Mapping[str, list[Tokens]]) -> dict[str, Any]:
        """The stages' own folders are there already. Returns what the manifest has to say about the backbones."""
        recipe, bundled = self.graph.recipe.values(), {}
        copies: dict[tuple[str, str | None], Path] = {}
        readers: dict[Path, list[str]] = {}  # of each folder of whole weights
        for name, checkpoint in self.checkpoints.items():
            config = checkpoint.config
            if name in self.attached:
                continue
            if name not in self.bases:
                folders = [self._own_weights(name, bundle / fitted.key) for fitted in self.saved.final_models(name)]
            else:
                if (base := (config.model, config.revision)) not in copies:
                    copies[base] = _copied(config, bundle / BASE / f"{len(copies)}-{Path(config.model).name}")
                folders = [copies[base]]
            bundled[name] = folders[0].relative_to(bundle).as_posix()
            for folder in folders:
                readers.setdefault(folder, []).append(name)
            if name in self.quantized:
                recipe["stages"][name]["backbone"]["quantize"] = None
        for folder, names in readers.items():
            if self.quantize and names[0] in self.quantized:
                say(f"{', '.join(names)}: quantising to {self.quantize.upper()}")
                calibration = [tokens for name in names for tokens in prompts.get(name, ())]
                quantization.quantize(folder, self.quantize, calibration, self.graph.recipe.runtime)
        places = dict.fromkeys(("data", "output", "cache", "extra", "profile"))
        return {"recipe": recipe | places, "bundled": bundled, "backbones": {}}

    def _extra(self, name: str) -> str:
        """What reads a causal model on Kaggle. The T4 profile may itself fall back on NF4."""
        checkpoint = self.checkpoints[name]
        method = self.quantize if name in self.quantized else checkpoint.quantization
        if not checkpoint.config.engine_traits.reads_quantized:
            return QUANTISERS[method if method in QUANTISERS else "nf4"].extra
        if method == "nf4":
            raise UserError("vLLM doesn't read NF4. Quantise to awq or gptq.")
        return checkpoint.config.engine

    def _own_weights(self, name: str, folder: Path) -> Path:
        checkpoint = self.graph.stages[name].checkpoint(folder)
        assert checkpoint
        assert checkpoint.folder
        if name in self.merged:
            say(f"{name}: merging its adapter")
            quantization.merge_adapter(checkpoint)
        return checkpoint.folder


def _copied(config: BackboneConfig, target: Path) -> Path:
    say(f"copying {config.model}")
    quantization.copy_base(config, target)
    return target
