import json
import random
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rankstack import UserError
from rankstack.core.metrics import pooled
from rankstack.core.ordered import positions
from rankstack.core.scores import Scores
from rankstack.tasks.ai4code.notebook import Notebook, to_ranking_set
from rankstack.testing import random_scores
from tests.support.building import scores_from, task
from tests.support.planted import write_ai4code, write_notebook

AI4CODE = task("ai4code")
LAYOUTS = st.lists(st.text("cm", min_size=1, max_size=12), min_size=1, max_size=5).filter(
    lambda all: "m" in "".join(all)
)


def notebooks(layouts):
    """From strings such as `mcc`: a markdown cell, then two code cells."""
    made = []
    for number, layout in enumerate(layouts):
        order = [f"{kind}{place}" for place, kind in enumerate(layout)]
        code, markdown = ({cell: "" for cell in order if cell[0] == kind} for kind in "cm")
        made.append(Notebook(f"n{number}", code, markdown, order))
    return to_ranking_set(made, "end"), {each.name: each.order for each in made}


def decoded(data, scores):
    return {name: order.split() for name, order in AI4CODE.decode(data, scores).to_numpy()}


def tau_by_definition(truth, guess):
    inversions = sum(
        truth[name].index(a) > truth[name].index(b) for name in truth for a, b in combinations(guess[name], 2)
    )
    return 1 - 4 * inversions / sum(len(order) * (len(order) - 1) for order in truth.values())


@given(LAYOUTS, st.integers(0, 99))
@example(["ccc", "mm", "m", "c"], 0)
@example(["mc" * 502 + "m"], 0)
def test_the_output_is_a_permutation_that_keeps_the_code_order(layouts, seed):
    data, truth = notebooks(layouts)
    guess = decoded(data, random_scores(data, seed))
    assert guess.keys() == truth.keys()
    for name, order in truth.items():
        assert sorted(guess[name]) == sorted(order)
        assert [cell for cell in guess[name] if cell[0] == "c"] == [cell for cell in order if cell[0] == "c"]


@given(LAYOUTS)
def test_true_gaps_and_positions_give_the_true_order(layouts):
    data, truth = notebooks(layouts)
    labels, ones = data.labels, np.ones(len(data.labels))
    scores = Scores.ranked(labels["query"], labels["item"], ones, ones).with_outputs(
        labels.set_index("query")[["position"]]
    )
    assert decoded(data, scores) == truth
    assert (AI4CODE.measure(data, scores)["value"] == 1).all()


@given(st.lists(st.text("cm", min_size=1, max_size=12), min_size=1, max_size=5), st.integers(0, 99))
def test_the_metric_equals_its_definition(layouts, seed):
    data, truth = notebooks(["m" + layout for layout in layouts])
    scores = random_scores(data, seed)
    assert pooled(AI4CODE.measure(data, scores)) == pytest.approx(tau_by_definition(truth, decoded(data, scores)))


def test_the_median_ignores_a_far_mode_that_drags_the_mean():
    data, _ = notebooks(["m" + "c" * 9])
    scores = scores_from({0: {0: 0.6, 9: 0.4}})
    assert positions(data, scores, "median").item() == pytest.approx(0.1 * 0.5 / 0.6)
    assert positions(data, scores, "mean").item() == pytest.approx(0.6 * 0.05 + 0.4 * 0.95)


def test_the_order_of_markdown_in_the_file_leaves_no_trace(tmp_path):
    cells = {f"{n:08}": ("code" if n % 3 == 0 else "markdown", "same") for n in range(9)}
    for seed in (1, 2):
        write_notebook(tmp_path / str(seed) / "test" / "a.json", cells, random.Random(seed))
    assert AI4CODE.read_test(tmp_path / "1").digest == AI4CODE.read_test(tmp_path / "2").digest


def test_huge_and_broken_text_is_tamed(tmp_path):
    cells = {"a": ("markdown", f"![](data:image/png;base64,{'A' * 10**6}) \ud83d"), "b": ("code", "x " * 10**6)}
    write_notebook(tmp_path / "test" / "n.json", cells, random.Random(0))
    data = AI4CODE.read_test(tmp_path)
    assert data.queries["markdown"].item() == "![](data:image/png;) ?"
    assert data.items["code"].str.len().max() < 10_000


def test_bad_files_are_named(tmp_path):
    folder = write_ai4code(tmp_path / "d", notebooks=3)
    orders = pd.read_csv(folder / "train_orders.csv", dtype=str)
    file = folder / "train" / f"{orders['id'][0]}.json"
    text = file.read_text()
    for content, message in [
        (text[:-5], "line 1: broken JSON"),
        (json.dumps(json.loads(text), sort_keys=True), "Were its keys sorted"),
        ("[]", "expected"),
    ]:
        file.write_text(content)
        with pytest.raises(UserError, match=message):
            AI4CODE.read_train(folder)
    file.write_text(text)
    orders.assign(cell_order=orders["cell_order"] + " extra").to_csv(folder / "train_orders.csv", index=False)
    with pytest.raises(UserError, match="row 2: cell_order must name each cell"):
        AI4CODE.read_train(folder)
