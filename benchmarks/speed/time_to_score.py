"""From nothing to a submission, each side as a command in float32. Both test scores are reported."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import rankstack
from benchmarks.speed.race import timed

HERE = Path(__file__).resolve().parent
OUTPUT, SUBMISSION = "output", "submission.csv"  # inside each command's own working folder
ON_THE_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # as these recipes are; a script would take a GPU


def eedi(data):
    """The folder needs a solution.csv."""
    folder = data.eedi_folder
    commands = _recipe("eedi/quick", folder), _script("eedi_baseline", folder)
    return _race("sentence-transformers, 2 epochs", commands, folder / "solution.csv")


def scifact(data):
    folder = data.scifact_folder
    commands = _recipe("retrieval/cpu", folder), _script("scifact_baseline", folder, "run.trec")
    return _race("sentence-transformers: tune, fuse, cross-encode", commands, folder / "qrels/test.tsv", "run.trec")


def notebooks(data):
    """The folder needs a solution.csv."""
    folder = data.notebook_folder
    commands = _recipe("ai4code/quick", folder), _recipe(HERE.parent / "place-4-reduced.yaml", folder)
    return _race("place-4, reduced", commands, folder / "solution.csv")


def _recipe(name, folder):
    settings = [f"data={folder.resolve()}", "runtime.precision=fp32", f"output={OUTPUT}", "cache=cache"]
    return ["-m", "rankstack", "run", name, *settings]


def _script(name, folder, submission=SUBMISSION):
    return [HERE / f"{name}.py", folder.resolve(), Path(OUTPUT, submission)]


def _race(peer, commands, labels, submission=SUBMISSION):
    (seconds, metric), (peer_seconds, peer_metric) = (_seconds_and_score(each, submission, labels) for each in commands)
    times = {"ratio": peer_seconds / seconds, "seconds": seconds, "peer_seconds": peer_seconds}
    return {"peer": peer, **times, "metric": metric, "peer_metric": peer_metric}


def _seconds_and_score(command, submission, labels):
    """With -P, or this folder's modules would hide libraries of the same name from a script."""
    with tempfile.TemporaryDirectory() as work:
        Path(work, OUTPUT).mkdir()
        seconds, _ = timed(lambda: subprocess.check_call([sys.executable, "-P", *command], cwd=work, env=ON_THE_CPU))()
        result = rankstack.evaluate(Path(work, OUTPUT, submission), labels=labels)
    return seconds, result.table[result.metrics[0]].item()
