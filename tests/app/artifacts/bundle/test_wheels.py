import zipfile
from importlib import metadata

import pytest

from rankstack import UserError
from rankstack.artifacts.bundle import wheels


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Adds an empty wheel to a folder, which is the only index that uv and pip see."""
    (index := tmp_path / "index").mkdir()
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{index}']\ncache-dir = 'uv-cache'\n")
    for name, value in {"UV_CONFIG_FILE": tmp_path / "uv.toml", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": index}.items():
        monkeypatch.setenv(name, str(value))

    def write(name, version, *requires, tag="py3-none-any"):
        stem = f"{name.replace('-', '_')}-{version}"
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {each}" for each in requires]
        with zipfile.ZipFile(index / f"{stem}-{tag}.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
            wheel.writestr(f"{stem}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")

    return write


@pytest.fixture
def written(publish, tmp_path):
    """With all that rankstack needs published as it is installed: the lines of the requirements, and the wheels."""
    for name in wheels._requirements({"bitsandbytes"}):
        publish(name, metadata.version(name).partition("+")[0])

    def write(extras, python="3.12", cuda=12):
        wheels.write(folder := tmp_path / f"wheels-{python}-{cuda}", extras, ["a-plugin"], python, cuda)
        names = {path.name.partition("-")[0].replace("_", "-") for path in folder.glob("*.whl")}
        return (folder / "requirements.txt").read_text().split(), names

    return write


def test_the_installed_versions_are_pinned_and_the_images_large_ones_are_not(publish, written):
    publish("transformers", "5.999")
    lines, names = written({"bitsandbytes"})
    pinned = {line.partition("==")[0] for line in lines if "==" in line}
    assert {f"{name}=={metadata.version(name)}" for name in ("transformers", "peft", "bitsandbytes")} <= set(lines)
    assert names == pinned | {"rankstack"}
    assert not names & {"torch", "numpy", "pytest", "uv"}
    assert {"torch<3,>=2.10", "a-plugin"} <= set(lines)


def test_vllm_gets_a_whole_environment_by_kaggles_python_and_cuda(publish, written):
    needs = ("torch==2.10.0", "old; python_version < '3.12'", "new; python_version >= '3.13'")
    publish("vllm", "0.19.1", *needs, tag="cp38-abi3-manylinux_2_31_x86_64")
    publish("vllm", "0.20.0")
    for name, version in {"torch": "2.10.0", "old": "1", "new": "1"}.items():
        publish(name, version)
    lines, names = written({"vllm"}, "3.13")
    assert {"vllm==0.19.1", "torch==2.10.0", "new==1"} <= set(lines)
    assert {"torch", "numpy", "new"} <= names
    assert "old" not in names
    assert {"old", "new"} & written({"vllm"}, "3.11")[1] == {"old"}
    assert "vllm==0.20.0" in written({"vllm"}, cuda=13)[0]


def test_a_package_with_no_wheel_for_kaggles_python_is_named(publish):
    publish("compiled", "1", tag="cp311-cp311-manylinux_2_28_x86_64")
    assert wheels.resolve(["compiled"], "3.11", ()) == {"compiled": "compiled==1"}
    with pytest.raises(UserError, match=r"(?s)--no-wheels.*compiled"):
        wheels.resolve(["compiled"], "3.12", ())


def test_without_downloads_there_is_still_rankstack_with_its_configs(tmp_path):
    wheels.write(tmp_path / "wheels", (), [], None, 12)
    (own,) = (tmp_path / "wheels").glob("*.whl")
    inside = set(zipfile.ZipFile(own).namelist())
    assert {"rankstack/configs/profiles/kaggle-t4.yaml", "rankstack/tasks/eedi/latex.py"} <= inside
