"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rankstack.backbones.engines.transformers import within_memory
from rankstack.backbones.runtime import Runtime
from rankstack.core.arrays import Array
from rankstack.core.errors import UserError
from rankstack.core.progress import progress, say
from rankstack.heads.base import Loss, Trainable
from rankstack.trainers import state
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.ddp import DataParallel
from rankstack.trainers.fsdp import FullySharded


@dataclass(frozen=True)
class TrainingPlan[BatchT]:
    """What to learn from. A step depends on the seed and its number alone, so training resumes exactly."""

    title: str
    steps: list[Array]  # the rows of each
    make_batch: Callable[[Array, np.random.Generator], BatchT]
    seed: int
    metric: str = ""
    evaluate: Callable[[], float] | None = None


class Step(NamedTuple):
    number: int
    losses: list[Loss]
    budgets: list[int]  # the backbones' micro-batch sizes that it was prepared for


class Trainer[BatchT]:
    def __init__(
        self, model: Trainable[BatchT], plan: TrainingPlan[BatchT], config: TrainConfig, runtime: Runtime, work: Path
    ) -> None:
        """The folder `work` holds the checkpoint, from which training resumes if it is there."""
        self.model, self.plan, self.config, self.runtime = model, plan, config, runtime
        self.checkpoint = work / "checkpoint.pt"
        self.history: list[dict[str, float]] = []  # a row a step
        self.seconds: list[float] = []  # of each step that this process has taken
        self.best: dict[str, torch.Tensor] = {}  # the weights that early stopping keeps
        saved = state.load_checkpoint(self.checkpoint)
        if self.checkpoint.exists() and not saved:
            say(f"{plan.title}: its checkpoint is damaged, so it starts again")
        model.load_state_dict(saved.get("weights", {}), strict=False)

        pretrained = {id(weight) for backbone in model.transformers() for weight in backbone.pretrained_weights()}
        rates = {name: config.peak_rate(name, id(weight) in pretrained) for name, weight in model.named_parameters()}
        self.is_sharded = runtime.shards_weights and bool(model.transformers())
        self.strategy = (FullySharded if self.is_sharded else DataParallel)(model, runtime)
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizer = _optimizer(self.weights, rates, config.weight_decay)
        self.schedule = config.learning_rate_schedule(self.optimizer, len(plan.steps))
        in_fp16 = any(backbone.runtime.dtype == torch.float16 for backbone in model.transformers())
        self.scaler = torch.amp.GradScaler(runtime.device_type, enabled=in_fp16)
        if saved:
            self._resume(saved)

    def train(self) -> list[dict[str, float]]:
        """Train to the end, or from the last checkpoint to the end. Returns each step's loss and metric."""
        total, saved_at = len(self.plan.steps), time.monotonic()
        evaluations = {math.ceil(total * nth / self.config.evals) for nth in range(1, self.config.evals + 1)}
        self.model.train()
        with (
            progress(self.plan.title, total, "steps", initial=len(self.history)) as bar,
            self.strategy.tracking(self.plan.title, self.config.model_dump()) as log,
        ):
            for step in self._prepared_steps():
                started = time.monotonic()
                self.history.append({"step": step.number + 1, "loss": self._step(step)})
                self.seconds.append(time.monotonic() - started)
                bar.set_postfix_str(f"loss {self._recent_loss():.3f}", refresh=False)
                bar.update()
                stopping = step.number + 1 in evaluations and self._evaluate_and_decide_to_stop()
                log(self.history[-1] | {"rate": self.optimizer.param_groups[0]["lr"]}, step.number + 1)
                if stopping:
                    break
                if self.strategy.all_reduce_max(time.monotonic() - saved_at >= self.runtime.checkpoint_seconds):
                    self._save()
                    saved_at = time.monotonic()
        self.model.eval()
        return self.history

    def final_model(self, build: Callable[[], Trainable[BatchT]]) -> Trainable[BatchT] | None:
        """On the first process, a whole model with the weights to keep. A sharded one is made again by `build`."""
        last = state.trained_weights(self.model) if self.is_sharded else {}
        if not self.strategy.is_first:
            return None
        model = build() if self.is_sharded else self.model
        model.load_state_dict(self.best or last, strict=False)
        return model

    def accumulate(self, number: int, losses: list[Loss]) -> float:
        """Leave the gradient of the step with this `number` on the weights, and return its loss."""
        process = self.strategy.process
        torch.manual_seed(self.plan.seed + number * process.total + process.rank)
        self.model.zero_grad(set_to_none=False)
        return self.strategy.backward(losses, self.scaler.scale)

    def _budgets(self) -> list[int]:
        return [backbone.batch_tokens for backbone in self.model.transformers()]

    def _prepare(self, number: int) -> Step:
        budgets, rng = self._budgets(), np.random.default_rng([self.plan.seed, number])
        batch = self.plan.make_batch(self.plan.steps[number], rng)
        return Step(number, self.strategy.losses(batch), budgets)

    def _prepared_steps(self) -> Iterator[Step]:
        """Each step, tokenised while the step before runs."""
        numbers = range(len(self.history), len(self.plan.steps))
        with ThreadPoolExecutor(1) as thread:
            prepared = [thread.submit(self._prepare, number) for number in numbers[:1]]
            for number in numbers:
                if number + 1 in numbers:
                    prepared.append(thread.submit(self._prepare, number + 1))
                yield prepared.pop(0).result()

    def _step(self, step: Step) -> float:
        def accumulate() -> float:
            current = step if step.budgets == self._budgets() else self._prepare(step.number)
            return self.accumulate(step.number, current.losses)

        loss = within_memory(self.model.transformers(), accumulate)
        if not math.isfinite(loss):
            raise UserError(
                f"the loss became {loss} at step {step.number + 1}. The likely cause is too high a "
                "train.rate, or fp16 overflow (set runtime.precision=bf16 or fp32)."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * self.schedule(step.number)
        self.scaler.unscale_(self.optimizer)
        self.strategy.clip(list(self.weights.values()), self.config.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def _recent_loss(self) -> float:
        return float(np.mean([row["loss"] for row in self.history[-20:]]))

    def _evaluate_and_decide_to_stop(self) -> bool:
        if self.plan.evaluate is None:
            return False
        self.model.eval()
        with torch.no_grad():
            # Averaged, so that rounding can't make one process stop and another go on.
            metric = self.strategy.all_reduce_mean(self.strategy.call(self.plan.evaluate))
        self.history[-1]["metric"] = metric
        self.model.train()
        where = f"step {len(self.history)}/{len(self.plan.steps)}"
        say(f"{self.plan.title}: {where}, loss {self._recent_loss():.3f}, {self.plan.metric} {metric:.4f}")
        if self.config.patience is None:
            return False
        metrics = [row["metric"] for row in self.history if "metric" in row]
        since_best = len(metrics) - 1 - int(np.argmax(metrics))
        if since_best == 0:
            self.best = state.trained_weights(self.model)
        return since_best >= self.config.patience

    def _save(self) -> None:
        saved = {
            "weights": state.trained_weights(self.model),
            "optimizer": state.optimizer_state(self.model, self.optimizer),
            "scaler": self.scaler.state_dict(),
            "history": self.history,
            "best": self.best,
        }
        if self.strategy.is_first:
            state.save_checkpoint(saved, self.checkpoint)

    def _resume(self, saved: dict[str, Any]) -> None:
        state.restore_optimizer(self.model, self.optimizer, saved["optimizer"])
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.history, self.best = saved["history"], saved["best"]
        say(f"{self.plan.title}: resuming after step {len(self.history)}")


def _optimizer(weights: dict[str, nn.Parameter], rates: dict[str, float], decay: float) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float, type], list[torch.Tensor]] = {}
    for name, weight in weights.items():  # the fused kernel can't take sharded and whole weights together
        groups.setdefault((rates[name], decay if weight.ndim > 1 else 0, type(weight)), []).append(weight)
    return torch.optim.AdamW(
        [{"params": members, "lr": rate, "weight_decay": own} for (rate, own, _), members in groups.items()],
        fused=True,
    )
