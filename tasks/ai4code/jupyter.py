"""Ordinary .ipynb files, as training data and as something to reorder. A cell's id is its place in the file."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rankstack.core.compressed import inner_name, is_compressed
from rankstack.core.errors import UserError
from rankstack.core.files import files_under, read_json
from rankstack.tasks.ai4code.notebook import MAX_FILE_BYTES, Notebook, check_size

SUFFIX = ".ipynb"
NEAR_DUPLICATE = 0.5  # the share of their lines that two notebooks have in common


def read(path: Path) -> list[Notebook]:
    """One notebook, or all below a folder. Hidden ones, such as Jupyter's checkpoints, are left out."""
    files = files_under(path) if path.is_dir() else {path.name: path}
    files = {name: file for name, file in files.items() if inner_name(file).suffix == SUFFIX}
    if packed := list(filter(is_compressed, files.values())):
        raise UserError(f"{packed[0]} is a compressed notebook. Decompress it, or move it away.")
    notebooks = [_read(file, name[: -len(SUFFIX)]) for name, file in files.items()]
    if not notebooks:
        raise UserError(f"{path}: found neither the competition's files nor any {SUFFIX} notebook.")
    return notebooks


def grouped(notebooks: Sequence[Notebook]) -> list[Notebook]:
    """The notebooks with near-duplicates, and theirs in turn, in one group, and so in one fold."""
    from datasketch import MinHash, MinHashLSH
    from scipy.cluster.hierarchy import DisjointSet

    # The index only proposes pairs, so its threshold is generous.
    index, families = MinHashLSH(threshold=NEAR_DUPLICATE - 0.2), DisjointSet(range(len(notebooks)))
    sketches = MinHash.bulk(map(_lines, notebooks))
    for number, sketch in enumerate(sketches):
        for other in sorted(index.query(sketch)):
            if sketch.jaccard(sketches[other]) >= NEAR_DUPLICATE:
                families.merge(number, other)
        index.insert(number, sketch)
    return [replace(each, group=notebooks[families[number]].name) for number, each in enumerate(notebooks)]


def write_reordered(source: Path, order: Sequence[int], target: Path) -> None:
    """Moves cells within the file's own JSON: nbformat's writer would upgrade it and drop some metadata."""
    content = read_json(source)
    sheets = content.get("worksheets", [content])  # nbformat 3 keeps its cells in worksheets
    cells = [cell for sheet in sheets for cell in sheet["cells"]]
    moved = (cells[place] for place in order)
    for sheet in sheets:
        sheet["cells"] = [next(moved) for _ in sheet["cells"]]
    text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
    target.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def _read(path: Path, name: str) -> Notebook:
    import nbformat

    content = read_json(path, MAX_FILE_BYTES)
    try:
        # Not nbformat.read, which also validates: a flaw in an output is no reason to refuse a notebook.
        cells = nbformat.convert(nbformat.reader.reads(json.dumps(content)), 4).cells
        code: dict[str, str] = {}
        markdown: dict[str, str] = {}  # raw cells too
        for place, cell in enumerate(cells):
            (code if cell["cell_type"] == "code" else markdown)[str(place)] = "".join(cell["source"])
    except (nbformat.ValidationError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path}: not a Jupyter notebook ({str(error).splitlines()[0][:100]}).") from None
    check_size(path, len(cells))
    return Notebook(name, code, markdown, order=list(map(str, range(len(cells)))))


def _lines(notebook: Notebook) -> set[bytes]:
    sources = (*notebook.code.values(), *notebook.markdown.values())
    lines = ("".join(line.split()) for source in sources for line in source.splitlines())
    return {line.encode(errors="replace") for line in lines if line}
