import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from rankstack.recipes import registry
from rankstack.tasks.retrieval import Retrieval
from rankstack.testing import check_head, check_task


@pytest.mark.parametrize("name", ["ai4code", "eedi", "retrieval"])
def test_each_bundled_task_conforms(name):
    assert name in registry.names("tasks")
    check_task(name)


def test_a_bundled_head_conforms(planted, tiny):
    check_head("joint", "eedi", planted["eedi"], input="recall", backbone={"model": tiny["bert"]})
    check_head("grid", "ai4code", planted["ai4code"], input="recall")


@pytest.mark.parametrize(
    ("method", "faulty", "complaint"),
    [
        ("read_test", Retrieval.read_train, "read_test gives labels"),
        ("measure", lambda *args, real=Retrieval.measure: -real(*args), "isn't higher for the right answers"),
        ("decode", lambda *_: pd.DataFrame({"id": ["a"]}), "whatever the scores are"),
    ],
)
def test_a_faulty_task_is_told_why(monkeypatch, method, faulty, complaint):
    monkeypatch.setattr(Retrieval, method, faulty)
    with pytest.raises(AssertionError, match=complaint):
        check_task("retrieval")


def test_the_manual_shows_the_example_task_whole_and_it_is_short(pytestconfig):
    task = (pytestconfig.rootpath / "examples" / "plugin" / "tickets.py").read_text()
    assert task in (pytestconfig.rootpath / "docs" / "plugins.md").read_text()
    assert len(task.splitlines()) < 60


@pytest.mark.slow
def test_the_example_installs_and_passes_its_own_tests(pytestconfig, tmp_path):
    source = shutil.copytree(pytestconfig.rootpath / "examples" / "plugin", tmp_path / "plugin")
    install = ["pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--target", "site", source]
    subprocess.run([sys.executable, "-m", *install], check=True)
    for module in ("tickets.py", "weighted.py"):
        (source / module).unlink()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", source / "test_plugin.py"], env=environment, capture_output=True, text=True
    )
    assert "2 passed" in tests.stdout, tests.stdout
