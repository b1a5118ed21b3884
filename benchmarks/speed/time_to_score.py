"""From nothing to a submission, each side as a command in float32. Both test scores are reported."""

import subprocess
import sys
import tempfile
from pathlib import Path

import rankstack
from benchmarks.speed.race import timed


def eedi(data):
    """The folder needs a solution.csv."""
    folder = data.eedi_folder
    sides = _recipe("eedi/quick", folder), _script("eedi_baseline", folder)
    return _race("sentence-transformers, 2 epochs", *sides, folder / "solution.csv")


def scifact(data):
    folder = data.scifact_folder
    sides = _recipe("retrieval/cpu", folder, "run.trec"), _script("scifact_baseline", folder, "run.trec")
    return _race("sentence-transformers: tune, fuse, cross-encode", *sides, folder / "qrels/test.tsv")


def notebooks(data):
    """The folder needs a solution.csv."""
    folder, place_4 = data.notebook_folder, Path(__file__).parents[1] / "place-4-reduced.yaml"
    return _race(
        "place-4, reduced", _recipe("ai4code/quick", folder), _recipe(place_4, folder), folder / "solution.csv"
    )


def _recipe(name, folder, submission="submission.csv"):
    """From a working folder: a module with its arguments, and the file that it writes."""
    settings = [f"data={folder}", "runtime.precision=fp32"]
    return lambda work: (["rankstack", "run", name, *settings, f"output={work}", f"cache={work}/cache"], submission)


def _script(name, folder, submission="submission.csv"):
    return lambda work: ([f"{__package__}.{name}", folder, Path(work, submission)], submission)


def _race(peer, ours, theirs, labels):
    (seconds, metric), (peer_seconds, peer_metric) = (_seconds_and_score(side, labels) for side in (ours, theirs))
    times = {"ratio": peer_seconds / seconds, "seconds": seconds, "peer_seconds": peer_seconds}
    return {"peer": peer, **times, "metric": metric, "peer_metric": peer_metric}


def _seconds_and_score(side, labels):
    with tempfile.TemporaryDirectory() as work:
        command, submission = side(work)
        seconds, _ = timed(subprocess.check_call)([sys.executable, "-m", *command])
        result = rankstack.evaluate(Path(work, submission), labels=labels)
    return seconds, result.table[result.metrics[0]].item()
