"""A recipe names a task, a head, a stage or a loss in a Python file beside it."""

import json
import re
import shutil
from pathlib import Path

import pytest

import rankstack
from rankstack import UserError
from tests.support.commands import cli

RECIPE = """
task: tickets.py:Tickets
profile: cpu
split: { folds: 2, holdout: true }
submit: flipped
stages:
  recall: { kind: lexical }
  rerank: { kind: weighted.py:Weighted, input: recall, features: [recall], loss: { kind: hinge.py:Hinge, margin: 99 } }
  flipped: { kind: flipped.py:Flipped }
"""
STAGE = """
from pathlib import Path

from helper import SIGN
from rankstack.core.scores import Scores
from rankstack.stages.base import Model, Stage, StageConfig

Path("ran").touch()


class Flipped(Stage):
    Config = StageConfig
    inputs = ["rerank"]

    def load(self, folder, runtime):
        return Flipping()


class Flipping(Model):
    def __call__(self, shard):
        pairs = shard.inputs["rerank"].pairs
        return Scores.ranked(pairs["query"], pairs["item"], SIGN * pairs["score"], pairs["probability"])
"""


@pytest.fixture
def project(pytestconfig, tmp_path):
    """The example plugin's files, not installed, with the manual's loss."""
    folder = shutil.copytree(pytestconfig.rootpath / "examples" / "plugin", tmp_path / "project")
    manual = (pytestconfig.rootpath / "docs" / "plugins.md").read_text()
    (loss,) = re.findall(r'```python\n("""A loss.*?)```', manual, re.DOTALL)
    assert len(loss.splitlines()) < 30
    for name, text in {"hinge.py": loss, "flipped.py": STAGE, "helper.py": "SIGN = +1", "mine.yaml": RECIPE}.items():
        (folder / name).write_text(text)
    return folder


def run(project, *overrides):
    return rankstack.run(project / "mine.yaml", *overrides, data=project / "data", output="run")


def test_its_code_trains_and_an_edit_to_any_of_it_is_followed(project):
    first = run(project)
    submission, history = first.submission.read_text(), first.folder / "models/rerank/0/history.json"
    assert json.loads(history.read_text())[0]["loss"] > 50  # the hinge at that margin; a softmax would be under 1
    assert all(stage["cached"] for stage in run(project).metrics["stages"].values())
    (project / "helper.py").write_text("SIGN = -1")
    second = run(project)
    assert second.submission.read_text() != submission
    assert [stage["cached"] for stage in second.metrics["stages"].values()] == [True, True, False]
    (project / "hinge.py").write_text((project / "hinge.py").read_text().replace(".relu()", ".relu() * 2"))
    assert run(project).metrics["stages"]["rerank"]["trained"]


def test_a_saved_run_holds_its_code_and_runs_it_only_when_asked_to(project):
    submission = run(project).submission.read_text()
    shutil.move(project / "data", "data")
    shutil.rmtree(project)
    Path("ran").unlink(missing_ok=True)
    refused = cli("predict", "run", "data=data")
    assert (refused.returncode, "trust_remote_code=true" in refused.stderr, Path("ran").exists()) == (2, True, False)
    for opening in (rankstack.load, lambda folder: rankstack.export(folder, "bundle")):
        with pytest.raises(UserError, match="needs its own code"):
            opening("run")
    assert not rankstack.compare("run").table.empty
    rankstack.export("run", "bundle", "trust_remote_code=true", data="data", download_wheels=False)
    assert str(Path.cwd()) not in Path("bundle/run.json").read_text()
    assert "trust_remote_code=true" in Path("bundle/notebook/submission.ipynb").read_text()
    assert cli("predict", "bundle", "data=data", "trust_remote_code=true").returncode == 0
    assert Path("submission.csv").read_text() == submission
    with rankstack.load("run", trust_remote_code=True) as ranker:
        assert len(ranker.rank({"message": "my invoice is wrong"}, top=2)) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("project/hinj.py:Hinge", "hinj.py: no such file"),
        ("project/hinge.py:Hing", "Did you mean 'Hinge'"),
        ("project/hinge.py:Labels", "has to subclass RankingLoss"),
    ],
)
def test_a_wrong_name_is_explained(project, name, message):
    with pytest.raises(UserError, match=message):
        run(project, f"stages.rerank.loss={name}")


@pytest.mark.slow
def test_other_processes_find_the_code_too(project, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    alone = run(project).submission.read_text()
    assert run(project, "runtime.processes=2", "cache=other").submission.read_text() == alone
