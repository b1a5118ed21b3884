"""Runs that earlier releases saved, kept as they were written. All their weights are random, and their data made up."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import rankstack
from rankstack import UserError
from rankstack.artifacts.saved_run import FORMAT

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(path.name for path in HERE.glob("*.tar.xz")))
def run(request, tmp_path):
    """The run, beside its `data` and its base models, which it names by relative paths."""
    shutil.unpack_archive(HERE / request.param, tmp_path, filter="data")
    return tmp_path / "run"


def test_it_predicts_compares_and_exports_as_it_did(run):
    saved = next(path for path in run.iterdir() if path.name in ("submission.csv", "run.trec"))
    assert rankstack.predict(run, data="data").path.read_text() == saved.read_text()
    units = pd.read_parquet(run / "validation" / "fusion.parquet")
    table = rankstack.compare(run, output="report.html").table
    assert table["value"].item() == pytest.approx((units["value"] * units["weight"]).sum() / units["weight"].sum())
    bundle = rankstack.export(run, "bundle", data="data", download_wheels=False).folder
    assert rankstack.predict(bundle, data="data", output="again").path.read_text() == saved.read_text()


def test_a_newer_format_is_refused(run):
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"format": FORMAT + 1}))
    for opening in (rankstack.predict, rankstack.load, rankstack.compare):
        with pytest.raises(UserError, match="Upgrade rankstack"):
            opening(run)


def test_every_format_has_a_run_of_each_task():
    expected = {
        f"{number}-{task}.tar.xz" for number in range(1, FORMAT + 1) for task in ("ai4code", "eedi", "retrieval")
    }
    assert {path.name for path in HERE.glob("*.tar.xz")} == expected
