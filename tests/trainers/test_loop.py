import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rankstack import UserError
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.loop import Trainer, TrainingPlan
from tests.support.building import CPU, assert_same_step, limit_memory, make_head, shard_of
from tests.support.one_step import one_step


def recall(tiny, **train):
    backbone = {"model": tiny["bert"], "dropout": 0.1}
    return {"recall": {"kind": "two_tower", "backbone": backbone, "train": {"epochs": 3, "rate": 3e-3} | train}}


def saved(run, name):
    path = run.folder / "models" / "recall" / "0" / name
    return json.loads(path.read_text()) if name.endswith("json") else load_file(path)


def test_resuming_gives_the_undisturbed_model_and_repeats_no_step(tiny, run, monkeypatch):
    undisturbed = run(recall(tiny), "output=a", "cache=a_cache")
    steps, real_step = [], Trainer._step

    def step(self, planned):
        steps.append(planned.number)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return real_step(self, planned)

    monkeypatch.setattr(Trainer, "_step", step)
    with pytest.raises(KeyboardInterrupt):
        run(recall(tiny), "runtime.checkpoint_seconds=0")
    resumed = run(recall(tiny))
    assert steps[:7] == [0, 1, 2, 3, 4, 4, 5]
    assert saved(resumed, "history.json") == saved(undisturbed, "history.json")
    torch.testing.assert_close(
        saved(resumed, "model.safetensors"), saved(undisturbed, "model.safetensors"), atol=0, rtol=0
    )


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_damaged_checkpoint_is_not_resumed(tiny, run, monkeypatch, tmp_path, capsys, damage):
    undisturbed, real_save = run(recall(tiny), "output=a", "cache=a_cache"), Trainer._save

    def save_and_stop(self):
        real_save(self)
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run(recall(tiny), "runtime.checkpoint_seconds=0")
    checkpoint = next(tmp_path.glob("cache/unfinished/*/checkpoint.pt"))
    content = checkpoint.read_bytes()
    third = len(content) // 3
    checkpoint.write_bytes(content[:third] + (b"" if damage == "cut" else bytes(third) + content[2 * third :]))
    assert saved(run(recall(tiny)), "history.json") == saved(undisturbed, "history.json")
    assert "its checkpoint is damaged" in capsys.readouterr().err


def test_logging_the_metric_changes_no_weight(tiny, run, capsys):
    watched, unwatched = run(recall(tiny, evals=3), "output=a"), run(recall(tiny, evals=0), "output=b")
    assert capsys.readouterr().err.count(", MAP@25 ") == 3
    torch.testing.assert_close(
        saved(watched, "model.safetensors"), saved(unwatched, "model.safetensors"), atol=0, rtol=0
    )


def test_early_stopping_watches_an_inner_split_and_keeps_the_best(tiny, run, monkeypatch):
    metrics, watched, snapshots = iter([0.1, 0.5, 0.4, 0.3]), set(), []
    real_init = Trainer.__init__

    def remember(self, *arguments):
        real_init(self, *arguments)
        snapshots.append(self)

    def fake(measured):
        watched.update(measured.index)
        snapshots.append(snapshots[0].model.embedder.backbone.model.embeddings.position_embeddings.weight.clone())
        return next(metrics)

    monkeypatch.setattr(Trainer, "__init__", remember)
    monkeypatch.setattr("rankstack.stages.neural.pooled", fake)
    result = run(recall(tiny, evals=9, patience=2, inner_share=0.25))
    assert [row["metric"] for row in saved(result, "history.json") if "metric" in row] == [0.1, 0.5, 0.4, 0.3]
    assert torch.equal(saved(result, "model.safetensors")["embeddings.position_embeddings.weight"], snapshots[2])
    trained = set(snapshots[0].plan.make_batch.__self__.queries)
    assert not watched & trained
    assert len(watched) + len(trained) + result.metrics["queries"] == 144


def test_a_nan_loss_stops_the_stage_with_its_likely_cause(tiny, run):
    with pytest.raises(UserError, match=r"the loss became nan .* train\.rate"):
        run(recall(tiny, rate=1e30, evals=0))


def test_running_out_of_memory_shrinks_the_micro_batch_and_changes_no_result(run, cascade, monkeypatch, capsys):
    roomy = run(cascade, "output=a", "cache=a_cache").metrics["stages"]
    limit_memory(monkeypatch.setattr, tokens=300)
    cramped = run(cascade).metrics["stages"]
    assert "going on with micro-batches of 256 tokens" in capsys.readouterr().err
    for stage in ("recall", "rerank"):
        assert cramped[stage]["loss"] == pytest.approx(roomy[stage]["loss"], abs=1e-4)
    limit_memory(monkeypatch.setattr, tokens=2)
    with pytest.raises(UserError, match=r"stages\.recall: the GPU ran out of memory"):
        run(cascade, "cache=other")


def test_tensorboard_gets_each_steps_loss(tiny, run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    history = saved(run(recall(tiny), "runtime.trackers=[tensorboard]"), "history.json")
    events = EventAccumulator(str(tmp_path / "runs/logs/recall-fold-0/rankstack")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([row["loss"] for row in history])
    assert len(events.Scalars("metric")) == 2


def test_each_epoch_takes_every_row_once_and_keeps_siblings_together():
    units = np.repeat(np.arange(20), np.arange(20) % 4 + 1)
    steps = TrainConfig(epochs=2, batch_size=8).steps(units, np.ones(len(units)), seed=0)
    assert np.bincount(np.concatenate(steps)).tolist() == [2] * len(units)
    assert all(len(rows) == np.isin(units, units[rows]).sum() <= 8 for rows in steps)


def test_oversampling_draws_heavy_rows_more_often():
    weights = np.repeat([1, 9], 500)
    drawn = np.concatenate(TrainConfig(oversample=1, batch_size=1).steps(np.arange(1000), weights, seed=0))
    assert (drawn >= 500).mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.slow
def test_two_processes_give_the_gradient_of_one_on_the_joined_batch(tiny, planted, tmp_path, pytestconfig):
    encoder, decoder = {"model": tiny["bert"]}, {"model": tiny["qwen2"], "lora": {}}
    heads = {
        "two_tower": {"backbone": encoder, "learn_temperature": True, "cache_gradients": True},
        "pairwise": {"backbone": decoder},
        "listwise": {"backbone": decoder},
        "context": {"backbone": encoder, "query": "{answer}", "items": 12},  # one window has to fit in memory
        "grid": {},
        "joint": {"backbone": encoder, "train_depth": 4, "vector_dropout": 0, "transformer_dropout": 0},
    }
    job = [str(planted["eedi"]), heads, str(tmp_path)]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {
        "PYTHONPATH": str(pytestconfig.rootpath),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    subprocess.run(
        [*launcher, "-m", "tests.support.one_step", json.dumps(job)], env=environment, check=True, timeout=300
    )
    _, alone = one_step(*job)
    for rank in (0, 1):
        together = torch.load(tmp_path / f"{rank} of 2.pt")
        for case, (loss, expected) in alone.items():
            found = {name: together[case][1].get(name, torch.zeros_like(each)) for name, each in expected.items()}
            assert_same_step((together[case][0], found), (loss, expected))


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.5, 0.125]),
        ("cosine", [0.5, 1, 1, 0.5, 0.03806]),
        ("inverse_sqrt", [0.5, 1, 1, 0.57735, 0.4714]),
        ("constant", [0.5, 1, 1, 1, 1]),
    ],
)
def test_the_rate_rises_from_the_first_step_and_falls_as_its_scheduler_says(scheduler, expected):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1)
    schedule = TrainConfig(warmup=0.2, scheduler=scheduler).learning_rate_schedule(optimizer, 10)
    assert list(map(schedule, [0, 1, 2, 6, 9])) == pytest.approx(expected, abs=1e-5)


def test_loras_b_matrices_can_have_a_rate_of_their_own(tiny, planted, tmp_path):
    head = make_head(
        "two_tower", "eedi", shard_of("eedi", planted["eedi"]), backbone={"model": tiny["qwen2"], "lora": {}}
    )
    trainer = Trainer(head, TrainingPlan("test", [], None, 0), TrainConfig(rate=1, lora_b_ratio=4), CPU, tmp_path)
    rates = {id(weight): group["initial_lr"] for group in trainer.optimizer.param_groups for weight in group["params"]}
    by_matrix = {(name.split(".")[-3], rates[id(weight)]) for name, weight in trainer.weights.items()}
    assert by_matrix == {("lora_A", 1), ("lora_B", 4)}
