import subprocess
import sys

import pytest

from tests.support.commands import cli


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
