"""Reads the competition's folder: one JSON file a notebook, and two tables about the training ones."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rankstack.core.errors import UserError
from rankstack.core.files import read_json
from rankstack.core.progress import progress
from rankstack.core.tables import read_table
from rankstack.tasks.ai4code.notebook import MAX_FILE_BYTES, Notebook, check_size
from rankstack.tasks.finding import competition_table, entries


def is_layout_of(folder: Path) -> bool:
    return competition_table(folder, "train_orders").exists() or any(folder.glob("test/*.json"))


def read_train(folder: Path) -> Iterator[Notebook]:
    orders = read_table(competition_table(folder, "train_orders"), ["id", "cell_order"])
    ancestors = read_table(competition_table(folder, "train_ancestors"), ["id", "ancestor_id"])
    names = orders.ids("id", unique=True)
    groups = dict(zip(ancestors.ids("id", unique=True), ancestors.ids("ancestor_id"), strict=True))
    if names.empty:
        raise UserError(f"{orders.path}: no notebooks are listed.")
    orders.refuse(~names.isin(groups.keys()), "id", "is missing from train_ancestors.csv. Add its ancestor there.")
    with progress("reading notebooks", len(names), "notebooks") as bar:
        for row, name, cell_order in zip(names.index, names, orders.rows["cell_order"], strict=True):
            notebook, order = _read_notebook(folder / "train" / f"{name}.json"), cell_order.split()
            if sorted(order) != sorted([*notebook.code, *notebook.markdown]):
                orders.fail(row, f"cell_order must name each cell of {name}.json exactly once.")
            if [cell for cell in order if cell in notebook.code] != list(notebook.code):
                orders.fail(row, f"the code cells are in another order in {name}.json. Were its keys sorted?")
            yield replace(notebook, order=order, group=groups[name])
            bar.update()


def read_test(folder: Path) -> Iterator[Notebook]:
    files = [file for file in entries(folder / "test") if {".json", ".ipynb"} & set(map(str.lower, file.suffixes))]
    if unknown_names := [file for file in files if file.suffix.lower() != ".json"]:
        raise UserError(f"{unknown_names[0]} looks like a test notebook, but only plain .json files are read here.")
    if not files:
        raise UserError(f"{folder / 'test'}: no notebooks (*.json). Give the competition's folder as data.")
    return map(_read_notebook, files)


def _read_notebook(path: Path) -> Notebook:
    match read_json(path, MAX_FILE_BYTES):
        case {"cell_type": dict(types), "source": dict(sources)} if types.keys() == sources.keys():
            pass
        case _:
            raise UserError(f'{path}: expected {{"cell_type": {{…}}, "source": {{…}}}} with the same cell ids.')
    check_size(path, len(types))
    for cell, kind in types.items():
        if kind not in ("code", "markdown", "raw") or not isinstance(sources[cell], str) or cell.split() != [cell]:
            raise UserError(f"{path}, cell {cell!r}: expected code or markdown, as text, under an id with no spaces.")
    return Notebook(
        path.stem,
        code={cell: sources[cell] for cell, kind in types.items() if kind == "code"},
        markdown={cell: sources[cell] for cell, kind in types.items() if kind != "code"},
    )
