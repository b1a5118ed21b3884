import subprocess
import time

import pandas as pd
import pytest

from rankstack import UserError
from rankstack.core.scores import Scores
from rankstack.distributed.child import Child, OutOfTimeError
from rankstack.distributed.cluster import Machine
from tests.support.commands import COMMAND, assert_same_models, free_address
from tests.support.tiny import save_tiny


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["eedi", "ai4code"])
def test_two_processes_run_a_whole_recipe_as_one_does(run, cascade, tmp_path, task):
    # The usual tiny model's scores tie to within rounding, and the trees would then see other ranks.
    cascade["rerank"]["backbone"] = {"model": save_tiny("bert", tmp_path / "model", initializer_range=0.3)}
    one, two = (run(cascade, f"runtime.processes={n}", f"cache=c{n}", f"output=o{n}", task=task) for n in (1, 2))
    assert_same_models(one, two)
    alone, together = (pd.read_csv(each.submission) for each in (one, two))
    assert together.iloc[:, 0].equals(alone.iloc[:, 0])
    assert together.iloc[:, 1].str.split().map(len).equals(alone.iloc[:, 1].str.split().map(len))


@pytest.mark.slow
def test_fsdp_trains_resumes_and_saves_the_models_that_one_process_does(run, recipe, tiny, tmp_path):
    train = {"epochs": 2, "rate": 3e-3, "batch_size": 31, "evals": 3, "patience": 2, "inner_share": 0.2}
    stages = {
        "recall": {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": train, "learn_temperature": True},
        "rerank": {
            "kind": "pairwise",
            "input": "recall",
            "backbone": {"model": tiny["qwen2"], "lora": {}, "gradient_checkpointing": True},
            "train_depth": 3,
            "train": {"rate": 3e-3, "batch_size": 16, "evals": 0},
        },
    }
    # So small a budget gives the processes unequal numbers of passes, and turns gradient caching on.
    overrides = ["runtime={processes: 2, fsdp: true, batch_tokens: 96, checkpoint_seconds: 0}", "output=sharded"]
    with subprocess.Popen([*COMMAND, "run", recipe(stages), *overrides]) as doomed:
        while not any(tmp_path.glob("cache/unfinished/*/checkpoint.pt")) and doomed.poll() is None:
            time.sleep(0.01)
        doomed.kill()
    assert any(tmp_path.glob("cache/unfinished/*/checkpoint.pt"))
    assert_same_models(run(stages, "cache=other"), run(stages, *overrides))


@pytest.mark.slow
def test_a_second_machine_trains_and_scores_for_the_whole_run(run, cascade, monkeypatch):
    address, answers, real = free_address(), [], Machine.result
    monkeypatch.setattr(Machine, "result", lambda self: answers.append(real(self)) or answers[-1])
    with subprocess.Popen([*COMMAND, "join", address], stdout=subprocess.PIPE, text=True) as second:
        try:
            together = run(cascade, "runtime.machines=2", f"runtime.coordinator={address}")
            assert second.communicate(timeout=120)[0] == "Helped to train 2 models.\n"
        finally:
            second.kill()
    assert_same_models(run(cascade, "cache=other", "output=alone"), together)

    made = [each for answer in answers for each in answer or ()]
    ((names, _),) = (each for each in made if isinstance(each, tuple))
    assert len(names) == len(pd.read_parquet(together.folder / "catalogue.parquet")) // 2
    tested = [len(each.outputs) for each in made if isinstance(each, Scores)].count(18 // 2)
    assert tested == 2  # half of the test set, in each of the two stages


def test_a_child_returns_raises_dies_and_can_be_given_up_on():
    child = Child()
    child.start(divmod, 7, 2)
    assert child.result() == (3, 1)
    child.start(open, "absent")
    with pytest.raises(FileNotFoundError):
        child.result()
    child.start(time.sleep, 3600)
    with pytest.raises(OutOfTimeError):
        child.result(by=time.monotonic())
    child.close()

    child = Child()
    child.start(exec, "import os; os.kill(os.getpid(), 9)")
    with pytest.raises(UserError, match="died with status -9"):
        child.result()
    child.close()
