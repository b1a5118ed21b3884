import json
import random

import nbformat
import pytest
from nbformat import v3, v4

import rankstack
from tests.support.building import task
from tests.support.planted import NAMES


def tutorial(seed, length=6):
    rng = random.Random(seed)
    names = rng.sample(NAMES, length)
    pairs = ((v4.new_markdown_cell(f"About {name} {seed}"), v4.new_code_cell(f"{name}({seed})")) for name in names)
    return v4.new_notebook(cells=[cell for pair in pairs for cell in pair])


def rich():
    notebook = tutorial(100, 3)
    notebook.metadata = {"signature": "sha256:0", "kernelspec": {"name": "k", "display_name": "K"}}
    notebook.cells[0].attachments = {"a.png": {"image/png": "AAAA"}}
    notebook.cells[1].update(
        outputs=[v4.new_output("stream", text="1\n")], execution_count=7, metadata={"trusted": True}
    )
    notebook.cells += [
        v4.new_raw_cell("raw"),
        v4.new_markdown_cell(""),
        v4.new_code_cell(""),
        v4.new_markdown_cell("数据 é [SEP]"),
    ]
    return notebook


ODD = {
    "rich": rich(),
    "no markdown": v4.new_notebook(cells=[v4.new_code_cell("a"), v4.new_code_cell("b")]),
    "no code": v4.new_notebook(cells=[v4.new_markdown_cell("a"), v4.new_markdown_cell("a")]),
    "one cell": v4.new_notebook(cells=[v4.new_markdown_cell("a")]),
    "no cells": v4.new_notebook(),
    "1005 cells": v4.new_notebook(
        cells=[(v4.new_code_cell if n % 3 else v4.new_markdown_cell)(NAMES[n % 36]) for n in range(1005)]
    ),
    "format 3": v3.new_notebook(
        worksheets=[
            v3.new_worksheet(cells=[v3.new_code_cell("a"), v3.new_heading_cell("b", level=2)]),
            v3.new_worksheet(cells=[v3.new_code_cell("b"), v3.new_text_cell("markdown", "a")]),
        ]
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("notebooks")
    for seed in range(12):
        nbformat.write(tutorial(seed), folder / f"lesson {seed}.ipynb")
    backbone = {"model": tiny["bert"]}
    stages = {
        "recall": {"kind": "two_tower", "backbone": backbone, "train": None, "keep_vectors": True},
        "rerank": {"input": "lexical", "backbone": backbone, "train_gate": 0.9},
        "context": {"kind": "context", "input": "rerank", "backbone": backbone, "queries": 32},
        "grid": {"kind": "grid", "input": "context", "vectors": ["recall"], "width": 8, "layers": 1},
        "fusion": {"inputs": ["grid", "lexical"], "target": "position"},
    }
    places = {"output": tmp_path_factory.mktemp("run"), "cache": tmp_path_factory.mktemp("cache")}
    return rankstack.run("ai4code/demo", data=folder, stages=stages, submit="fusion", **places)


def cells_of(content):
    return [cell for sheet in content.get("worksheets", [content]) for cell in sheet.pop("cells")]


def test_a_folder_of_notebooks_trains_and_has_no_submission(saved):
    assert saved.metric > 0.9
    assert saved.submission is None


@pytest.mark.parametrize("name", ODD)
def test_reordering_keeps_everything(name, saved, tmp_path):
    source, text = tmp_path / "in.ipynb", json.dumps(ODD[name])
    source.write_text(text)
    rankstack.predict(saved.folder, data=source, output="out.ipynb")
    before, after = json.loads(text), json.loads((tmp_path / "out.ipynb").read_bytes())
    old, new = cells_of(before), cells_of(after)
    assert after == before
    assert sorted(map(json.dumps, new)) == sorted(map(json.dumps, old))
    assert [cell for cell in new if cell["cell_type"] == "code"] == [
        cell for cell in old if cell["cell_type"] == "code"
    ]
    assert source.read_text() == text


def test_a_shuffled_notebook_is_put_right_and_never_overwritten(saved, tmp_path):
    notebook = tutorial(50)
    nbformat.write(v4.new_notebook(cells=notebook.cells[1::2] + notebook.cells[::2][::-1]), "in.ipynb")
    rankstack.predict(saved.folder, data="in.ipynb", output="out.ipynb", submit="lexical")
    assert nbformat.read("out.ipynb", 4).cells == notebook.cells
    (tmp_path / "link.ipynb").symlink_to("in.ipynb")
    for output in ("in.ipynb", "link.ipynb"):
        with pytest.raises(rankstack.UserError, match="never overwritten"):
            rankstack.predict(saved.folder, data="in.ipynb", output=output)


def test_near_duplicates_share_a_group_and_checkpoints_are_left_out(tmp_path):
    fork = tutorial(1, 12)
    fork.cells[3].source = "changed()"
    (tmp_path / ".ipynb_checkpoints").mkdir()
    for name, notebook in {
        "a": tutorial(1, 12),
        "b": tutorial(2, 12),
        "fork": fork,
        ".ipynb_checkpoints/a": fork,
    }.items():
        nbformat.write(notebook, tmp_path / f"{name}.ipynb")
    groups = task("ai4code").read_train(tmp_path).queries.groupby("siblings_id")["group"].first()
    assert groups.index.tolist() == ["a", "b", "fork"]
    assert groups["a"] == groups["fork"] != groups["b"]


@pytest.mark.parametrize("text", ["[]", "{}", '{"nbformat": 4, "cells": [1]}', '{"nbformat": 9}'])
def test_other_json_is_refused(text, tmp_path):
    (tmp_path / "a.ipynb").write_text(text)
    with pytest.raises(rankstack.UserError, match="not a Jupyter notebook"):
        task("ai4code").read_test(tmp_path / "a.ipynb")
