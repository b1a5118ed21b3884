import signal
import subprocess
import sys
import time

import pytest

COMMAND = [sys.executable, "-m", "rankstack"]


def cli(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False)


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rankstack", "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "predict" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "numpy", "transformers"}


def test_a_mistake_exits_2_with_one_line():
    result = cli("run", "eedi/demo", "sed=1")
    assert (result.returncode, result.stderr) == (2, "error: unknown setting 'sed'. Did you mean 'seed'?\n")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["eedi", "ai4code"])
def test_predict_in_a_new_process_writes_the_runs_submission(run, cascade, planted, tmp_path, task):
    result = run(cascade, "submit=fusion", task=task, split={"folds": 2})
    assert cli("predict", result.folder, f"data={planted[task]}", "-o", "again.csv").returncode == 0
    assert (tmp_path / "again.csv").read_bytes() == result.submission.read_bytes()


@pytest.mark.slow
def test_a_killed_run_and_two_at_once_end_with_the_undisturbed_submission(run, recipe, cascade, tmp_path):
    overrides = ["stages.recall.train.epochs=30", "runtime.checkpoint_seconds=0", "submit=fusion"]
    expected = run(cascade, *overrides, "cache=other", "output=undisturbed").submission.read_bytes()
    command = [*COMMAND, "run", str(recipe(cascade)), *overrides, "output=run"]
    with subprocess.Popen(command) as doomed:
        while not any(tmp_path.glob("cache/unfinished/*/checkpoint.pt")) and doomed.poll() is None:
            time.sleep(0.01)
        doomed.kill()
    assert doomed.returncode == -signal.SIGKILL
    twins = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    log = "".join(twin.communicate()[1] for twin in twins)
    assert [twin.returncode for twin in twins] == [0, 0]
    assert log.count("resuming after step") == log.count("rerank, fold 0: training on") == 1
    assert (tmp_path / "run" / "submission.csv").read_bytes() == expected
