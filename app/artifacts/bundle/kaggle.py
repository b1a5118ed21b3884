"""The submission notebook, and the metadata that the `kaggle` command pushes."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rankstack.core.errors import UserError
from rankstack.core.files import read_text, write_json
from rankstack.core.task import Task

NOTEBOOK_FOLDER, NOTEBOOK = "notebook", "submission.ipynb"
DATASET_METADATA, KERNEL_METADATA = "dataset-metadata.json", "kernel-metadata.json"
SCRIPT = Path(__file__).with_name("notebook.py")
NO_USER = "YOUR_USERNAME"
MODEL_HANDLE = re.compile(r"([\w.-]+/){4}\d+")
DATASET_HANDLE = re.compile(r"([\w-]+/[\w-]+)(/[\w.-]+)*")


@dataclass(frozen=True)
class Names:
    user: str
    slug: str

    @classmethod
    def of(cls, bundle: Path, user: str | None) -> Self:
        """Kaggle takes slugs of 6 to 50 characters, and expects a notebook's title to give its slug."""
        words = re.findall(r"[a-z0-9]+", bundle.absolute().name.lower())
        slug = "-".join(dict.fromkeys(["rankstack", *words]))[:39].rstrip("-")
        return cls(user or os.environ.get("KAGGLE_USERNAME") or NO_USER, slug)


def check_handle(handle: str) -> None:
    if not (MODEL_HANDLE.fullmatch(handle) or DATASET_HANDLE.fullmatch(handle)):
        raise UserError(
            f"'{handle}' is no Kaggle handle. Give a model's OWNER/MODEL/FRAMEWORK/VARIATION/VERSION, "
            "or a data set's OWNER/NAME with any folder inside it."
        )


def write(
    bundle: Path, names: Names, task: Task[Any], attached: Mapping[str, str], settings: Mapping[str, object]
) -> None:
    """`attached` holds the handle of each base model that isn't copied, by stage. `settings` are the notebook's."""
    dataset = f"{names.user}/{names.slug}"
    models = sorted(set(filter(MODEL_HANDLE.fullmatch, attached.values())))
    datasets = {"/".join(handle.split("/")[:2]) for handle in attached.values() if handle not in models}
    write_json(bundle / DATASET_METADATA, {"title": names.slug, "id": dataset, "licenses": [{"name": "other"}]})
    write_json(
        bundle / NOTEBOOK_FOLDER / KERNEL_METADATA,
        {
            "id": f"{dataset}-submission",
            "title": f"{names.slug}-submission",
            "code_file": NOTEBOOK,
            "language": "python",
            "kernel_type": "notebook",
            "is_private": True,
            "enable_gpu": True,
            "enable_internet": False,
            "machine_shape": "NvidiaTeslaT4",
            "dataset_sources": [dataset, *sorted(datasets)],
            "competition_sources": [task.competition] if task.competition else [],
            "kernel_sources": [],
            "model_sources": models,
        },
    )
    parameters = {
        "BUNDLE": dataset,
        "DATA": task.competition or "OWNER/DATASET",
        "MODELS": dict(attached),
        "SUBMISSION": task.submission_name,
        "HIDDEN_QUERIES": task.hidden_queries,
        **settings,
    }
    _write_notebook(bundle / NOTEBOOK_FOLDER / NOTEBOOK, parameters)


def left_open(names: Names, task: Task[Any]) -> list[str]:
    notes = []
    if names.user == NO_USER:
        notes.append(f"First export it again with --user, since its metadata and notebook say {NO_USER}.")
    if not task.competition:
        notes.append("First attach your data to the notebook, and name it as DATA in the first cell.")
    return notes


def instructions(bundle: Path) -> str:
    folder = shlex.quote(str(bundle))
    return (
        f"Wrote {bundle}. To put it on Kaggle:\n  kaggle datasets create -p {folder} --dir-mode zip\n"
        f"  kaggle kernels push -p {folder}/{NOTEBOOK_FOLDER}"
    )


def _write_notebook(path: Path, parameters: Mapping[str, object]) -> None:
    import nbformat

    opening, settings, *rest = (cell.strip() for cell in read_text(SCRIPT).split("# %%\n"))

    def assigned(line: re.Match[str]) -> str:
        return f"{line[1]} = {parameters[line[1]]!r}{line[2]}" if line[1] in parameters else line[0]

    settings = re.sub(r"^(\w+)(?:: [^=]+)? = .*?(  # .*|)$", assigned, settings, flags=re.MULTILINE)
    cells = [
        nbformat.v4.new_markdown_cell(opening.strip('"')),
        nbformat.v4.new_code_cell(settings, metadata={"tags": ["parameters"]}),
        *map(nbformat.v4.new_code_cell, rest),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
