"""Real kills, interrupts and full disks, and the cache's upkeep."""

import errno
import os
import random
import re
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import rankstack
from rankstack import UserError
from rankstack.cli import main
from rankstack.pipeline.cache import Cache
from tests.support.commands import COMMAND

WORDS = {"words": {"kind": "lexical"}}
# What shows each phase to be under way, and about how many seconds it then lasts.
PHASES = {
    "training": ("cache/unfinished/*/checkpoint.pt", 0.4),
    "scoring": ("cache/unfinished/*/result/outputs", 0.002),
    "predicting": ("rankstack-*/unfinished/*", 0.02),
    "writing": ("run/.rankstack.staging", 0.1),
}


def interrupted(command, folder, phase, how, rng):
    pattern, seconds = PHASES[phase]

    def signs():
        try:
            return {(path, path.stat().st_mtime_ns) for path in folder.glob(pattern)}
        except FileNotFoundError:
            return set()

    stale = signs()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as doomed:
        while not signs() - stale and doomed.poll() is None:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, seconds))
        doomed.send_signal(how)
        log = doomed.communicate()[1]
    assert doomed.returncode in (-how, 130), log
    assert "Traceback" not in log
    return log


@pytest.mark.slow
@pytest.mark.parametrize(("task", "seed"), [("eedi", 0), ("ai4code", 1)])
def test_a_run_that_is_killed_again_and_again_ends_with_the_undisturbed_submission(
    run, recipe, cascade, tmp_path, task, seed
):
    overrides = ["stages.recall.train.epochs=60", "runtime.checkpoint_seconds=0", "submit=fusion"]
    expected = run(cascade, *overrides, "cache=other", "output=undisturbed", task=task).submission.read_bytes()
    command, rng = [*COMMAND, "run", str(recipe(cascade, task)), *overrides, "output=run"], random.Random(seed)
    moments = [
        ("training", signal.SIGKILL),
        ("training", signal.SIGINT),
        ("scoring", signal.SIGKILL),
        ("writing", signal.SIGKILL),
    ]
    log = "".join(interrupted(command, tmp_path, phase, how, rng) for phase, how in moments)
    first, second, *_ = map(int, re.findall(r"resuming after step (\d+)", log))
    assert 0 < first < second
    assert subprocess.run(command, check=False).returncode == 0
    assert (tmp_path / "run" / "submission.csv").read_bytes() == expected


@pytest.mark.slow
def test_a_killed_prediction_leaves_the_earlier_file_whole(run, cascade, planted, tmp_path, monkeypatch):
    result, target = run(cascade, "submit=fusion"), tmp_path / "predicted.csv"
    target.write_text("earlier")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [*COMMAND, "predict", str(result.folder), f"data={planted['eedi']}", "-o", str(target)]
    interrupted(command, tmp_path, "predicting", signal.SIGKILL, random.Random(0))
    assert target.read_text() == "earlier"
    assert subprocess.run(command, check=False).returncode == 0
    assert target.read_bytes() == result.submission.read_bytes()


@pytest.mark.slow
def test_two_runs_share_a_cache_and_a_folder_and_do_each_thing_once(run, recipe, cascade, tmp_path):
    expected = run(cascade, "submit=fusion", "cache=other", "output=alone").submission.read_bytes()
    command = [*COMMAND, "run", str(recipe(cascade)), "submit=fusion", "output=run"]
    twins = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    log = "".join(twin.communicate()[1] for twin in twins)
    assert [twin.returncode for twin in twins] == [0, 0]
    assert log.count("recall, fold 0: training on") == log.count("rerank, fold 0: training on") == 1
    assert (tmp_path / "run" / "submission.csv").read_bytes() == expected


@pytest.mark.parametrize("seed", range(4))
def test_a_full_disk_is_named_and_the_same_command_then_finishes(run, recipe, monkeypatch, capsys, tmp_path, seed):
    stages, real, writes = WORDS | {"fusion": {"kind": "gbdt", "inputs": ["words"]}}, pd.DataFrame.to_parquet, []

    def write(table, path, **options):
        writes.append(path)
        if len(writes) == last:
            path.write_bytes(b"PAR1")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(table, path, **options)

    monkeypatch.setattr(pd.DataFrame, "to_parquet", write)
    last = None
    expected = run(stages, "cache=other", "output=roomy").submission.read_bytes()
    last = len(writes) + random.Random(seed).randint(1, len(writes))
    monkeypatch.setattr(sys, "argv", ["rankstack", "run", str(recipe(stages))])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "the disk is full" in capsys.readouterr().err
    assert run(stages).submission.read_bytes() == expected


def test_pruning_goes_by_last_use_and_breaks_no_saved_run(run, planted, tmp_path):
    old, cache = run({"old": {"kind": "lexical", "method": "bm25"}}, output="old"), tmp_path / "cache"
    run(WORDS)
    (cache / "entries" / "notes").mkdir()
    (cache / "replies.sqlite").write_text("paid for")
    for entry in (cache / "entries").iterdir():
        os.utime(entry, (0, time.time() - 40 * 86400))
    run(WORDS)
    assert len(rankstack.cache_usage().sizes["models and scores"]) == 8
    with pytest.raises(UserError, match="needs a unit"):
        rankstack.cache_usage(prune="30")
    assert len(rankstack.cache_usage(prune="30d").freed) == 4
    assert run(WORDS).metrics["stages"]["words"]["cached"]
    with Cache(cache).in_use(), pytest.raises(UserError, match="a run is using this cache"):
        rankstack.cache_usage(prune=0)
    assert "Removed 4 entries" in str(rankstack.cache_usage(prune=0))
    assert [path.name for path in (cache / "entries").iterdir()] == ["notes"]
    assert (cache / "replies.sqlite").exists()
    assert rankstack.predict(old.folder, data=planted["eedi"]).path.read_text() == old.submission.read_text()
