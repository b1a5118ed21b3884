"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

import numpy as np
import torch

from rankstack.backbones.runtime import Runtime
from rankstack.core.arrays import Array
from rankstack.core.errors import UserError
from rankstack.core.files import replacing
from rankstack.core.progress import progress, say
from rankstack.heads.base import BatchT, Loss, Process, Trainable
from rankstack.trainers.schedule import Schedule


@dataclass(frozen=True)
class Course(Generic[BatchT]):
    """What to learn from. A step depends on the seed and its number alone, so training resumes exactly."""

    title: str
    steps: list[Array]
    make_batch: Callable[[Array, np.random.Generator], BatchT]
    seed: int
    metric: str = ""
    evaluate: Callable[[], float] | None = None


class Trainer(Generic[BatchT]):
    def __init__(
        self, model: Trainable[BatchT], course: Course[BatchT], schedule: Schedule, runtime: Runtime, work: Path
    ) -> None:
        from accelerate import Accelerator, DistributedDataParallelKwargs

        self.model, self.course, self.schedule, self.runtime = model, course, schedule, runtime
        # Backbones autocast by themselves: accelerate would do it around the similarities and losses too.
        self.accelerator = Accelerator(
            cpu=runtime.device_type == "cpu" and (runtime.processes > 1 or not torch.cuda.is_available()),
            mixed_precision="no",
            device_placement=False,
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
        )
        self.process = Process(self.accelerator.process_index, self.accelerator.num_processes)
        self.parallel = self.accelerator.prepare_model(model)
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if self.process.total == 1:  # DDP would expect the gradient to stay sparse
            for backbone in model.transformers():
                _accumulate_sparsely(backbone.model.get_input_embeddings())
        self.optimizer = _optimizer(model, schedule)
        in_fp16 = any(backbone.runtime.dtype == torch.float16 for backbone in model.transformers())
        self.scaler = torch.amp.GradScaler(runtime.device_type, enabled=in_fp16)
        self.checkpoint = work / "checkpoint.pt"
        self.history: list[dict[str, float]] = []  # a row a step
        self.best: dict[str, torch.Tensor] = {}

    def train(self) -> list[dict[str, float]]:
        """Train to the end, or from the last checkpoint to the end. Returns each step's loss and metric."""
        self._resume()
        total, saved_at = len(self.course.steps), time.monotonic()
        evaluations = {math.ceil(total * nth / self.schedule.evals) for nth in range(1, self.schedule.evals + 1)}
        self.model.train()
        with progress(self.course.title, total, "steps", initial=len(self.history)) as bar:
            for step, losses in self._planned_steps():
                self.history.append({"step": step + 1, "loss": self._step(step, losses)})
                bar.set_postfix_str(f"loss {self._recent_loss():.3f}", refresh=False)
                bar.update()
                if step + 1 in evaluations and self._evaluate_and_decide_to_stop():
                    break
                if time.monotonic() - saved_at >= self.runtime.checkpoint_seconds:
                    self._save()
                    saved_at = time.monotonic()
        self.model.load_state_dict(self.best, strict=False)
        self.model.eval()
        return self.history

    def _plan(self, step: int) -> list[Loss]:
        rng = np.random.default_rng([self.course.seed, step])
        return self.model.losses(self.course.make_batch(self.course.steps[step], rng), self.process)

    def _planned_steps(self) -> Iterator[tuple[int, list[Loss]]]:
        """Each step's losses, tokenised while the step before runs."""
        steps = range(len(self.history), len(self.course.steps))
        with ThreadPoolExecutor(1) as thread:
            planned = [thread.submit(self._plan, step) for step in steps[:1]]
            for step in steps:
                if step + 1 in steps:
                    planned.append(thread.submit(self._plan, step + 1))
                yield step, planned.pop(0).result()

    def _step(self, step: int, losses: list[Loss]) -> float:
        loss = self.accumulate(step, losses)
        if not math.isfinite(loss):
            raise UserError(
                f"the loss became {loss} at step {step + 1}. The likely cause is too high a "
                "train.rate, or fp16 overflow (set runtime.precision=bf16 or fp32)."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * self.schedule.rate_share(step, len(self.course.steps))
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(list(self.weights.values()), self.schedule.clip, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def accumulate(self, step: int, losses: list[Loss]) -> float:
        """Leave the step's gradient on the weights, and return its loss."""
        torch.manual_seed(self.course.seed + step * self.process.total + self.process.rank)
        self.optimizer.zero_grad(set_to_none=False)
        # A process with nothing to do still has to join the others in averaging.
        losses = losses or [lambda: torch.stack([weight.sum() * 0 for weight in self.weights.values()]).sum()]
        values = []
        for loss in losses:
            with nullcontext() if loss is losses[-1] else self.accelerator.no_sync(self.parallel):
                value = self.parallel(loss)
                self.accelerator.backward(self.scaler.scale(value))
            values.append(value.detach())
        return float(self.accelerator.reduce(torch.stack(values).sum(), "mean"))

    def _recent_loss(self) -> float:
        return float(np.mean([row["loss"] for row in self.history[-20:]]))

    def _evaluate_and_decide_to_stop(self) -> bool:
        if self.course.evaluate is None:
            return False
        self.model.eval()
        with torch.no_grad():
            measured = torch.tensor(self.course.evaluate(), dtype=torch.float64, device=self.runtime.torch_device())
        # Averaged, so that rounding can't make one process stop and another go on.
        metric = self.history[-1]["metric"] = float(self.accelerator.reduce(measured, "mean"))
        self.model.train()
        where = f"step {len(self.history)}/{len(self.course.steps)}"
        say(f"{self.course.title}: {where}, loss {self._recent_loss():.3f}, {self.course.metric} {metric:.4f}")
        if self.schedule.patience is None:
            return False
        metrics = [row["metric"] for row in self.history if "metric" in row]
        since_best = len(metrics) - 1 - int(np.argmax(metrics))
        if since_best == 0:
            self.best = {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}
        return since_best >= self.schedule.patience

    def _save(self) -> None:
        if self.accelerator.is_local_main_process:
            state = {
                "weights": {name: weight.detach() for name, weight in self.weights.items()},
                "optimizer": self.optimizer.state_dict(),
                "scaler": self.scaler.state_dict(),
                "history": self.history,
                "best": self.best,
            }
            with replacing(self.checkpoint) as temporary, temporary.open("wb") as file:
                torch.save(state, file)

    def _resume(self) -> None:
        if self.checkpoint.exists():
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
            self.model.load_state_dict(state["weights"], strict=False)
            self.optimizer.load_state_dict(state["optimizer"])
            if state["scaler"]:
                self.scaler.load_state_dict(state["scaler"])
            self.history, self.best = state["history"], state["best"]
            say(f"{self.course.title}: resuming after step {len(self.history)}")


def _accumulate_sparsely(embedding: torch.nn.Embedding) -> None:
    """Add the rows that a pass used to a standing gradient, in place of making a vocabulary-sized one each pass."""
    if embedding.weight.requires_grad:
        embedding.sparse, embedding.weight.grad = True, torch.zeros_like(embedding.weight)


def _optimizer(model: Trainable[Any], schedule: Schedule) -> torch.optim.Optimizer:
    pretrained = {id(weight) for backbone in model.transformers() for weight in backbone.pretrained_weights()}
    groups: dict[tuple[float, float], list[torch.Tensor]] = {}
    for weight in model.parameters():
        if weight.requires_grad:
            rate = schedule.rate if id(weight) in pretrained else schedule.head_rate
            groups.setdefault((rate, schedule.weight_decay if weight.ndim > 1 else 0), []).append(weight)
    return torch.optim.AdamW(
        [{"params": weights, "peak": rate, "weight_decay": decay} for (rate, decay), weights in groups.items()],
        fused=True,
    )
