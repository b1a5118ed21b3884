"""The wheels that a Kaggle notebook installs offline: rankstack itself, and whatever Kaggle's image may lack."""

import subprocess
import sys
import zipfile
from collections.abc import Collection, Iterator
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
PYTHON = "3.12"
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(5, 36))]
# Large, or tied to the image's CUDA. Kaggle's own versions are within rankstack's ranges.
IN_THE_IMAGE = {"torch", "torchvision", "numpy", "pandas", "scipy", "scikit-learn", "pyarrow", "catboost", "lightgbm"}
IN_THE_IMAGE |= {"matplotlib", "omegaconf"}
VLLM = {12: "vllm<0.20", 13: "vllm>=0.20"}


def write(folder: Path, extras: Collection[str], plugins: Collection[str], cuda: Cuda, download: bool) -> None:
    folder.mkdir()
    own = _own_wheel(folder)
    suffix = f"[{','.join(sorted(extras))}]" if extras else ""
    (folder / REQUIREMENTS).write_text(
        "".join(f"{name}\n" for name in (f"rankstack{suffix}", *plugins)), encoding="utf-8"
    )
    if not download:
        return
    if "gptq" in extras:
        raise UserError(
            "gptqmodel has no wheels, so on Kaggle it takes vLLM to read AWQ or GPTQ weights. "
            "Set those stages' backbone.engine=vllm, quantise to nf4, or use --no-wheels."
        )
    if "vllm" in extras:  # it pins its own torch, so it gets a whole environment
        _download(folder, [f"{own}{suffix}", VLLM[cuda]])
    else:
        _download(folder, ["--no-deps", *sorted(set(_needed("rankstack", extras, set())))])


def _needed(name: str, extras: Collection[str], seen: set[str]) -> Iterator[str]:
    """All that a package needs, at the versions that are installed here."""
    for requirement in map(Requirement, metadata.requires(name) or ()):
        settings = ({"python_version": PYTHON, "sys_platform": "linux", "extra": each} for each in ("", *extras))
        applies = not requirement.marker or any(map(requirement.marker.evaluate, settings))
        if applies and (key := canonicalize_name(requirement.name)) not in IN_THE_IMAGE | seen:
            seen.add(key)
            if any(metadata.distributions(name=key)):
                yield f"{key}=={metadata.version(key)}"
                yield from _needed(key, requirement.extras, seen)
            else:
                yield f"{key}{requirement.specifier}"


def _download(folder: Path, arguments: list[str]) -> None:
    say(f"downloading wheels for Python {PYTHON}")
    target = ["--only-binary=:all:", f"--python-version={PYTHON}", *(f"--platform={each}" for each in PLATFORMS)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder), *target, *arguments]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise UserError(f"pip couldn't download the wheels ({cause}). To go without them, use --no-wheels.")


def _own_wheel(folder: Path) -> Path:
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
    return path


def _package_files() -> Iterator[tuple[str, Path]]:
    # In an editable install, each layer may lie in a folder of its own.
    for package in ("rankstack", *(f"rankstack.{layer}" for layer in LAYERS)):
        for name, path in files_under(Path(str(resources.files(package)))).items():
            if "__pycache__" not in name:  # compiled files hold their source's path
                yield f"{package.replace('.', '/')}/{name}", path
