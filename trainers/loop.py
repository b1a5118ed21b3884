"""The one training loop."""

import math
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from torch import nn

from rankstack.backbones.runtime import Runtime
from rankstack.backbones.transformer import within_memory
from rankstack.core.arrays import Array
from rankstack.core.errors import UserError
from rankstack.core.files import replacing
from rankstack.core.progress import progress, say
from rankstack.heads.base import BatchT, Loss, Trainable
from rankstack.trainers.schedule import Schedule
from rankstack.trainers.sharding import Sharded, laid_out_like
from rankstack.trainers.team import Team


@dataclass(frozen=True)
class Course(Generic[BatchT]):
    """What to learn from. A step depends on the seed and its number alone, so training resumes exactly."""

    title: str
    steps: list[Array]
    make_batch: Callable[[Array, np.random.Generator], BatchT]
    seed: int
    metric: str = ""
    evaluate: Callable[[], float] | None = None


class Step(NamedTuple):
    number: int
    losses: list[Loss]
    budgets: list[int]  # the backbones' micro-batch sizes that it was planned for


class Trainer(Generic[BatchT]):
    def __init__(
        self, model: Trainable[BatchT], course: Course[BatchT], schedule: Schedule, runtime: Runtime, work: Path
    ) -> None:
        self.model, self.course, self.schedule, self.runtime = model, course, schedule, runtime
        self.checkpoint = work / "checkpoint.pt"
        self.history: list[dict[str, float]] = []  # a row a step
        self.seconds: list[float] = []  # of each step that this process has taken
        self.best: dict[str, torch.Tensor] = {}
        saved = {}
        if _is_whole(self.checkpoint):  # mapped, since every process reads it
            saved = torch.load(self.checkpoint, map_location="cpu", weights_only=True, mmap=True)
        elif self.checkpoint.exists():
            say(f"{course.title}: its checkpoint is damaged, so it starts again")
        model.load_state_dict(saved.get("weights", {}), strict=False)

        pretrained = {id(weight) for backbone in model.transformers() for weight in backbone.pretrained_weights()}
        rates = {
            name: schedule.rate if id(weight) in pretrained else schedule.head_rate
            for name, weight in model.named_parameters()
        }
        self.team = (Sharded if runtime.shards_weights and model.transformers() else Team)(model, runtime)
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.optimizer = _optimizer(self.weights, rates, schedule.weight_decay)
        in_fp16 = any(backbone.runtime.dtype == torch.float16 for backbone in model.transformers())
        self.scaler = torch.amp.GradScaler(runtime.device_type, enabled=in_fp16)
        if saved:
            self._resume(saved)

    def train(self) -> list[dict[str, float]]:
        """Train to the end, or from the last checkpoint to the end. Returns each step's loss and metric."""
        total, saved_at = len(self.course.steps), time.monotonic()
        evaluations = {math.ceil(total * nth / self.schedule.evals) for nth in range(1, self.schedule.evals + 1)}
        self.model.train()
        with (
            progress(self.course.title, total, "steps", initial=len(self.history)) as bar,
            self.team.tracking(self.course.title, self.schedule.model_dump()) as log,
        ):
            for step in self._planned_steps():
                started = time.monotonic()
                self.history.append({"step": step.number + 1, "loss": self._step(step)})
                self.seconds.append(time.monotonic() - started)
                bar.set_postfix_str(f"loss {self._recent_loss():.3f}", refresh=False)
                bar.update()
                stopping = step.number + 1 in evaluations and self._evaluate_and_decide_to_stop()
                log(self.history[-1] | {"rate": self.optimizer.param_groups[0]["lr"]}, step.number + 1)
                if stopping:
                    break
                if self.team.most(time.monotonic() - saved_at >= self.runtime.checkpoint_seconds):
                    self._save()
                    saved_at = time.monotonic()
        self.team.disband()
        for name, weight in self.best.items() if self.team.is_first else ():
            self.model.get_parameter(name).data.copy_(weight)
        self.model.eval()
        return self.history

    def _budgets(self) -> list[int]:
        return [backbone.batch_tokens for backbone in self.model.transformers()]

    def _plan(self, number: int) -> Step:
        budgets, rng = self._budgets(), np.random.default_rng([self.course.seed, number])
        batch = self.course.make_batch(self.course.steps[number], rng)
        return Step(number, self.team.losses(batch), budgets)

    def _planned_steps(self) -> Iterator[Step]:
        """Each step, tokenised while the step before runs."""
        numbers = range(len(self.history), len(self.course.steps))
        with ThreadPoolExecutor(1) as thread:
            planned = [thread.submit(self._plan, number) for number in numbers[:1]]
            for number in numbers:
                if number + 1 in numbers:
                    planned.append(thread.submit(self._plan, number + 1))
                yield planned.pop(0).result()

    def _step(self, step: Step) -> float:
        def accumulate() -> float:
            current = step if step.budgets == self._budgets() else self._plan(step.number)
            return self.accumulate(step.number, current.losses)

        loss = within_memory(self.model.transformers(), accumulate)
        if not math.isfinite(loss):
            raise UserError(
                f"the loss became {loss} at step {step.number + 1}. The likely cause is too high a "
                "train.rate, or fp16 overflow (set runtime.precision=bf16 or fp32)."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * self.schedule.rate_share(step.number, len(self.course.steps))
        self.scaler.unscale_(self.optimizer)
        self.team.clip(list(self.weights.values()), self.schedule.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def accumulate(self, number: int, losses: list[Loss]) -> float:
        """Leave the step's gradient on the weights, and return its loss."""
        process = self.team.process
        torch.manual_seed(self.course.seed + number * process.total + process.rank)
        self.model.zero_grad(set_to_none=False)
        return self.team.backward(losses, self.scaler.scale)

    def _recent_loss(self) -> float:
        return float(np.mean([row["loss"] for row in self.history[-20:]]))

    def _evaluate_and_decide_to_stop(self) -> bool:
        if self.course.evaluate is None:
            return False
        self.model.eval()
        with torch.no_grad():
            # Averaged, so that rounding can't make one process stop and another go on.
            metric = self.history[-1]["metric"] = self.team.mean(self.team.call(self.course.evaluate))
        self.model.train()
        where = f"step {len(self.history)}/{len(self.course.steps)}"
        say(f"{self.course.title}: {where}, loss {self._recent_loss():.3f}, {self.course.metric} {metric:.4f}")
        if self.schedule.patience is None:
            return False
        metrics = [row["metric"] for row in self.history if "metric" in row]
        since_best = len(metrics) - 1 - int(np.argmax(metrics))
        if since_best == 0:
            self.best = self.team.collected(self.weights)
        return since_best >= self.schedule.patience

    def _save(self) -> None:
        moments = {name: self.optimizer.state[weight] for name, weight in self.weights.items()}
        state = {
            "weights": self.team.collected(self.weights),
            "moments": {name: self.team.collected(tensors) for name, tensors in moments.items()},
            "scaler": self.scaler.state_dict(),
            "history": self.history,
            "best": self.best,
        }
        if self.team.is_first:
            with replacing(self.checkpoint) as temporary, temporary.open("wb") as file:
                torch.save(state, file)

    def _resume(self, saved: dict[str, Any]) -> None:
        for name, moments in saved["moments"].items():
            weight = self.weights[name]
            self.optimizer.state[weight] = {key: laid_out_like(weight, tensor) for key, tensor in moments.items()}
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        self.history, self.best = saved["history"], saved["best"]
        say(f"{self.course.title}: resuming after step {len(self.history)}")


def _is_whole(checkpoint: Path) -> bool:
    """torch writes a zip archive with a CRC for each tensor, but doesn't check them as it loads."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError, ValueError, EOFError, RuntimeError):
        return False


def _optimizer(weights: dict[str, nn.Parameter], rates: dict[str, float], decay: float) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float, type], list[torch.Tensor]] = {}
    for name, weight in weights.items():  # the fused kernel can't take sharded and whole weights together
        groups.setdefault((rates[name], decay if weight.ndim > 1 else 0, type(weight)), []).append(weight)
    return torch.optim.AdamW(
        [{"params": members, "peak": rate, "weight_decay": own} for (rate, own, _), members in groups.items()],
        fused=True,
    )
