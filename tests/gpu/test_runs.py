"""Whole runs on a GPU, with tiny models."""

import os
import subprocess

import pandas as pd
import pytest
import torch

import rankstack
from rankstack.recipes.schema import Recipe
from rankstack.trainers.loop import Trainer
from tests.support.commands import COMMAND, assert_same_models, free_address
from tests.support.published import PUBLISHED, run_shrunk

ONE_T4 = ("profile=kaggle-t4", "runtime.processes=1")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.fixture
def stages(tiny):
    train = {"epochs": 2, "rate": 3e-3, "batch_size": 16, "evals": 2}
    tuned = {"model": tiny["qwen2"], "lora": {}, "gradient_checkpointing": True}
    return {
        "recall": {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": train},
        "rerank": {"kind": "pairwise", "input": "recall", "backbone": tuned, "train_depth": 3, "train": train},
    }


@pytest.mark.parametrize("name", [*PUBLISHED, "eedi/cpu", "ai4code/cpu"])
def test_a_recipe_trains_in_bf16_and_predicts_in_fp16_and_on_a_cpu(name, tiny):
    fusions = [stage for stage, config in Recipe.load(name).stages.items() if config.kind == "gbdt"]
    one_library = [f"stages.{stage}.catboost=null" for stage in fusions]  # trees never touch the GPU
    result = run_shrunk(name, tiny, "profile=gpu", "runtime.processes=1", *one_library)
    submitted = pd.read_csv(result.submission)
    for overrides in (ONE_T4, (*ONE_T4, "time_budget=1h"), ["profile=cpu"]):
        again = rankstack.predict(result.folder, *overrides, data="data").submission.reset_index(drop=True)
        assert again.iloc[:, 0].equals(submitted.iloc[:, 0])
        assert again.iloc[:, 1].str.split().map(len).equals(submitted.iloc[:, 1].str.split().map(len))


def test_a_gpu_learns_what_a_cpu_does(run, stages):
    on_gpu = run(stages, "profile=gpu", "runtime={precision: fp32, processes: 1}", "cache=other", "output=gpu")
    assert_same_models(run(stages), on_gpu)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_training_resumes(run, stages, monkeypatch, capsys, precision):
    overrides = ["profile=gpu", f"runtime={{precision: {precision}, processes: 1, checkpoint_seconds: 0}}"]
    undisturbed = run(stages, *overrides, "cache=other", "output=undisturbed")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "_evaluate_and_decide_to_stop", lambda _: 1 / 0)
        run(stages, *overrides)
    assert_same_models(undisturbed, run(stages, *overrides))
    assert "resuming after step" in capsys.readouterr().err


@pytest.mark.parametrize("fsdp", [False, True])
def test_two_machines_train_over_nccl_as_one_does(run, stages, monkeypatch, fsdp):
    """NCCL refuses two processes on one GPU, unless it takes them for two hosts."""
    for name, value in {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_HOSTID": "first"}.items():
        monkeypatch.setenv(name, value)
    address, exact = free_address(), ("profile=gpu", "runtime={precision: fp32, processes: 1}")
    with subprocess.Popen([*COMMAND, "join", address], env=os.environ | {"NCCL_HOSTID": "second"}) as second:
        try:
            together = run(stages, *exact, f"runtime={{machines: 2, coordinator: '{address}', fsdp: {fsdp}}}")
        finally:
            second.kill()
    assert_same_models(run(stages, *exact, "cache=other", "output=alone"), together)
