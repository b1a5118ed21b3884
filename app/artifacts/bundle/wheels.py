"""The wheels that a Kaggle notebook installs offline: rankstack, and its libraries at the versions that ran here."""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from importlib import metadata, resources
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rankstack.core.errors import UserError
from rankstack.core.files import files_under
from rankstack.core.progress import say

Cuda = Literal[12, 13]

FOLDER, REQUIREMENTS = "wheels", "requirements.txt"
LAYERS = ("backbones", "configs", "core", "heads", "stages", "tasks", "trainers")
GLIBC = 35  # of the image's Ubuntu 22.04
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(5, GLIBC + 1))]
# Large, or tied to the image's CUDA. The notebook checks that Kaggle's own versions are within rankstack's ranges.
IN_THE_IMAGE = {"torch", "numpy", "pandas", "scipy", "scikit-learn", "pyarrow", "catboost", "lightgbm"}
IN_THE_IMAGE |= {"matplotlib", "omegaconf"}
NOT_TO_PREDICT = {"optuna", "uv"}
VLLM = {12: "vllm<0.20", 13: "vllm>=0.20"}


def write(folder: Path, extras: Collection[str], plugins: Collection[str], python: str | None, cuda: Cuda) -> None:
    """Wheels for this version of `python`, or with None just rankstack's, and a list of all that must be installed."""
    folder.mkdir()
    _own_wheel(folder)
    needed = _requirements(extras)
    if python:
        if "gptq" in extras:
            raise UserError(
                "gptqmodel has no wheels, so on Kaggle it takes vLLM to read AWQ or GPTQ weights. "
                "Set those stages' backbone.engine=vllm, quantise to nf4, or use --no-wheels."
            )
        say(f"downloading wheels for Python {python}")
        if "vllm" in extras:  # it pins its own torch, so it gets a whole environment
            needed = pins = resolve([VLLM[cuda], *needed.values()], python, excluded=())
        else:
            pins = resolve(needed.values(), python, excluded=IN_THE_IMAGE)
            needed |= pins
        _download(folder, pins.values(), python)
    _write_lines(folder / REQUIREMENTS, [*needed.values(), *plugins])


def resolve(requirements: Iterable[str], python: str, excluded: Collection[str]) -> dict[str, str]:
    """By name, a pin for all that they need on Kaggle. Each is the version installed here, wherever that can be.

    It takes uv, since pip judges markers such as `python_version > "3.11"` by the Python that it runs on.
    """
    with tempfile.TemporaryDirectory(prefix="rankstack-") as scratch:
        wanted, excludes, lock = (Path(scratch, name) for name in ("requirements.in", "excludes.txt", REQUIREMENTS))
        _write_lines(wanted, requirements)
        _write_lines(excludes, excluded)
        # uv prefers the versions that its output file holds already.
        _write_lines(lock, (f"{each.name}=={each.version}" for each in metadata.distributions() if each.name))
        target = [f"--python-version={python}", f"--python-platform=x86_64-manylinux_2_{GLIBC}", "--only-binary=:all:"]
        files = [str(wanted), f"--excludes={excludes}", f"--output-file={lock}", "--no-header", "--no-annotate"]
        _run("uv", "pip", "compile", f"--python={sys.executable}", *target, *files)
        return {pin.partition("==")[0]: pin for pin in lock.read_text("utf-8").splitlines()}


def _requirements(extras: Collection[str]) -> dict[str, str]:
    """By name, what rankstack itself asks for."""
    needed = {}
    for each in map(Requirement, metadata.requires("rankstack") or ()):
        applies = not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras)
        if applies and each.name not in NOT_TO_PREDICT:
            each.marker = None
            needed[str(canonicalize_name(each.name))] = str(each)
    return needed


def _download(folder: Path, pins: Iterable[str], python: str) -> None:
    target = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={each}" for each in PLATFORMS)]
    _run("pip", "download", "--no-deps", f"--dest={folder}", *target, *pins)


def _run(tool: str, *arguments: str) -> None:
    done = subprocess.run(
        [sys.executable, "-m", tool, *arguments, "--quiet"], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise UserError(f"{tool} couldn't get the wheels. To go without them, use --no-wheels.\n{done.stderr.strip()}")


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _own_wheel(folder: Path) -> None:
    """From the installed files, so that the bundle runs the very code that made it."""
    installed = metadata.distribution("rankstack")
    info = f"rankstack-{installed.version}.dist-info"
    content = {
        f"{info}/METADATA": installed.read_text("METADATA") or installed.read_text("PKG-INFO") or "",
        f"{info}/entry_points.txt": installed.read_text("entry_points.txt") or "",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: rankstack\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files = dict(_package_files())
    content[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in (*files, *content, f"{info}/RECORD"))
    path = folder / f"rankstack-{installed.version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as wheel:
        for name, file in files.items():
            wheel.write(file, name)
        for name, text in content.items():
            wheel.writestr(name, text)


def _package_files() -> Iterator[tuple[str, Path]]:
    # In an editable install, each layer may lie in a folder of its own.
    for package in ("rankstack", *(f"rankstack.{layer}" for layer in LAYERS)):
        for name, path in files_under(Path(str(resources.files(package)))).items():
            if "__pycache__" not in name:  # compiled files hold their source's path
                yield f"{package.replace('.', '/')}/{name}", path
