"""Says whether each stage fits the GPUs, and which settings would make it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import Lora
from rankstack.backbones.memory import Placement, Shape, place, recomputes, training_bytes
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.vllm_limits import LORA_RANKS
from rankstack.core.units import human_size
from rankstack.stages.base import AppliedStage, BaseStage

SMALL_BATCH_TOKENS = 1024
SMALL_VLLM_TOKENS = 2048


@dataclass(frozen=True)
class Setting:
    checkpoint: Checkpoint
    runtime: Runtime
    averaged: int = 1  # how many folds' adapters make up the one that scores
    changes: tuple[str, ...] = ()  # from the recipe, as overrides

    def backbone(self, stage: str, change: str, **values: Any) -> "Setting":
        checkpoint = Checkpoint(self.checkpoint.config.model_copy(update=values))
        return replace(self, checkpoint=checkpoint, changes=(*self.changes, f"stages.{stage}.backbone.{change}"))

    def running(self, **values: Any) -> "Setting":
        changes = (f"runtime.{key}={str(value).lower()}" for key, value in values.items())
        return replace(self, runtime=self.runtime.model_copy(update=values), changes=(*self.changes, *changes))

    def training_bytes(self) -> float:
        return training_bytes(Shape(self.checkpoint), self.runtime, recomputes(self.checkpoint, self.runtime))

    def placement(self) -> Placement:
        return place(self.checkpoint, self.runtime, self.averaged)

    def scoring_bytes(self) -> float:
        return self.placement().gpu_bytes


def size_up(stage: BaseStage[Any], runtime: Runtime, averaged: int) -> tuple[dict[str, str], list[str]]:
    """The stage's columns in the plan, and a warning for each of its jobs that won't fit."""
    assert stage.backbone
    given = Setting(Checkpoint(stage.backbone), runtime, averaged)
    columns, warnings = {}, []
    if stage.train_config:
        recomputing = ", checkpointing" if recomputes(given.checkpoint, runtime) else ""
        columns["GPU to train"] = human_size(given.training_bytes()) + recomputing
        warnings += _warn(f"training {stage.name}", given, Setting.training_bytes, _to_train(given, stage.name))
    if isinstance(stage, AppliedStage):
        placement = given.placement()
        replicas = runtime.process_count // placement.gpus
        notes = {
            "4 bits": placement.quantize,
            f"split over {placement.gpus}": placement.gpus > 1,
            f"{replicas} replicas": replicas > 1,
        }
        columns["GPU to score"] = ", ".join([human_size(placement.gpu_bytes), *filter(notes.get, notes)])
        warnings += _warn(f"scoring with {stage.name}", given, Setting.scoring_bytes, _to_score(given, stage.name))
    return columns, warnings


def _warn(job: str, given: Setting, need: Callable[[Setting], float], remedies: Iterator[Setting]) -> list[str]:
    if need(given) <= (capacity := given.runtime.gpu_bytes):
        return []
    fix = next((each for each in remedies if need(each) <= capacity), None)
    advice = f"It would with {' '.join(fix.changes)}" if fix else "It needs a smaller model, or larger GPUs"
    return [f"{job} won't fit: it takes {human_size(need(given))} of a GPU's {human_size(capacity)}. {advice}."]


def _to_train(setting: Setting, stage: str) -> Iterator[Setting]:
    """Ever stronger remedies. Those that leave the result as it is come first."""
    config, runtime = setting.checkpoint.config, setting.runtime
    if config.gradient_checkpointing is False:
        yield (setting := setting.backbone(stage, "gradient_checkpointing=true", gradient_checkpointing=True))
    if runtime.trainer_count > 1 and not (runtime.fsdp or setting.checkpoint.quantization):
        yield setting.running(fsdp=True)
    yield from _smaller_batches(setting)
    if not config.lora:
        yield (setting := setting.backbone(stage, "lora.rank=16", lora=Lora()))
        yield from _smaller_batches(setting)
    if not (runtime.fsdp or setting.checkpoint.quantization):
        yield (setting := setting.backbone(stage, "quantize=nf4", quantize="nf4"))
        yield from _smaller_batches(setting)


def _to_score(setting: Setting, stage: str) -> Iterator[Setting]:
    if setting.checkpoint.config.engine == "vllm":
        yield from _smaller_reservations(setting, stage)
    yield from _smaller_batches(setting)
    if not setting.runtime.quantize_to_fit:
        yield (setting := setting.running(quantize_to_fit=True))
    yield from (setting.running(processes=count) for count in (2, 4, 8) if count > setting.runtime.process_count)


def _smaller_reservations(setting: Setting, stage: str) -> Iterator[Setting]:
    for key in ("max_num_batched_tokens", "max_model_len"):
        if (given := setting.checkpoint.config.vllm).get(key, math.inf) > SMALL_VLLM_TOKENS:
            smaller = given | {key: SMALL_VLLM_TOKENS}
            yield (setting := setting.backbone(stage, f"vllm.{key}={SMALL_VLLM_TOKENS}", vllm=smaller))
    lora = setting.checkpoint.config.lora
    for rank in (padded // setting.averaged for padded in reversed(LORA_RANKS)):
        if lora and 0 < rank < lora.rank:
            yield setting.backbone(stage, f"lora.rank={rank}", lora=lora.model_copy(update={"rank": rank}))


def _smaller_batches(setting: Setting) -> Iterator[Setting]:
    tokens = setting.runtime.batch_tokens
    while (tokens := tokens // 2) >= SMALL_BATCH_TOKENS:
        yield setting.running(batch_tokens=tokens)
