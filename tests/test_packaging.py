import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pandas as pd
import pytest

from rankstack.core.files import files_under
from rankstack.recipes import registry

PACKAGES = ("app", "backbones", "configs", "core", "heads", "stages", "tasks", "trainers")


@pytest.fixture(scope="module")
def source(pytestconfig, tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(pytestconfig.rootpath / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(pytestconfig.rootpath / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source],
        check=True,
        capture_output=True,
    )
    return zipfile.ZipFile(next(folder.glob("*.whl")))


def test_the_wheel_holds_every_source_config_and_sample_file_under_one_name(source, wheel):
    expected = {
        f"rankstack/{package}/{name}".replace("/app/", "/")
        for package in PACKAGES
        for name in files_under(source / package)
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "rows", "floor"), [("eedi", 60, 0.2), ("ai4code", 6, 0.5), ("retrieval", 12 * 36 - 1, 0.5)]
)
def test_a_demo_runs_from_the_wheel_with_real_models(wheel, tmp_path, task, rows, floor):
    wheel.extractall("site")
    script = f"import rankstack; print(rankstack.__file__, rankstack.run('{task}/demo').metric)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, check=True, stdout=subprocess.PIPE, text=True
    )
    location, metric = result.stdout.split()
    assert location.startswith(str(tmp_path))
    assert float(metric) > floor
    assert len(pd.read_csv(tmp_path / "runs" / f"{task}-demo" / registry.task_class(task).submission_name)) == rows


def test_no_shared_layer_names_a_task(source):
    shared = [
        path for package in set(PACKAGES) - {"tasks", "configs", "app"} for path in (source / package).rglob("*.py")
    ]
    assert [path.name for path in shared if re.search("eedi|ai4code", path.read_text(), re.IGNORECASE)] == []


def test_the_settings_page_is_up_to_date(pytestconfig, capsys):
    runpy.run_path(str(pytestconfig.rootpath / "docs" / "settings.py"), run_name="__main__")
    assert capsys.readouterr().out == (pytestconfig.rootpath / "docs" / "settings.md").read_text(), "run `make docs`"
