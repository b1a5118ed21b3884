import numpy as np
import pandas as pd
import pytest

from rankstack.core.data import RankingSet
from rankstack.pipeline import duplicates

TOPIC = "Adding and subtracting fractions with unlike denominators"
STORY = (
    "Zoë cuts a cake into twelve slices, eats three of them, and gives half of the rest to her brother. What is left?"
)
CHINESE = "小明有十二个苹果吃了三个还剩几个"
TRAIN = [
    (TOPIC, STORY, "12"),
    (TOPIC, "Halve 7", "14"),
    (TOPIC, CHINESE, "九"),
    (TOPIC, "How many sides has a regular hexagon?", "5"),
    *((TOPIC, "Which of the following statements is the correct one?", str(n)) for n in range(4)),
    ("Reading values from a scale with negative numbers", "Where does the arrow point?", "-3"),
]


def copies(added, train, fields):
    pairs = duplicates.find_duplicates(added, train, np.arange(len(train.queries)), fields)
    ids = (data.queries["id"].to_numpy()[pairs[side]] for data, side in ((added, "copy"), (train, "original")))
    return dict(zip(*ids, strict=True))


def questions(rows):
    queries = pd.DataFrame(rows, columns=["topic", "question", "answer"]).assign(id=range(len(rows)))
    return RankingSet.build(queries, pd.DataFrame({"id": ["a"]}))


@pytest.mark.parametrize(
    ("row", "original"),
    [
        ((TOPIC.upper(), " halve\n７!", "14."), "1"),  # noqa: RUF001 - a full-width digit
        (("", STORY.replace("ë", "e\u0308"), ""), "0"),
        (("", "How many sides has a regular hexagon", "5"), "3"),
        (("Shapes", "How many sides has a regular hexagon", "5"), "3"),
        (("", f"{CHINESE}。", ""), "2"),
        ((TOPIC, STORY.replace("brother", "sister"), "12"), "0"),
        ((TOPIC, STORY, "another wrong answer"), "0"),
        ((TOPIC, "Which of the following statements is the correct one", "2"), "6"),
        ((TOPIC, "Which of the following statements is the correct one?", "none"), None),
        (("", "Which of the following statements is the correct one?", ""), None),
        ((TOPIC, "Halve 9", "14"), None),
        ((TOPIC, "", ""), None),
        ((TRAIN[-1][0], "", ""), None),
        ((TRAIN[-1][0], "Read it", "-3"), None),
        (("", "", "12"), None),
        (("", "", ""), None),
    ],
)
def test_a_copy_is_known_by_its_text_unless_that_is_short_or_generic(row, original):
    found = copies(questions([row]), questions(TRAIN), {"query": ["topic", "question", "answer"]})
    assert found.get("0") == original


def test_short_matches_count_in_a_set_that_is_mostly_copies():
    fields, short = {"query": ["topic", "question", "answer"]}, ("", "Halve 7", "")
    train = questions([*TRAIN, *((TOPIC, f"Question {n}", "") for n in range(9))])
    assert copies(questions([short, ("", STORY, ""), ("", CHINESE, "")]), train, fields)["0"] == "1"
    assert "0" not in copies(questions([short, ("", STORY, ""), ("", "Double 7", "")]), train, fields)


def test_near_copies_are_found_from_a_sample_of_a_large_sets_shingles(monkeypatch):
    monkeypatch.setattr(duplicates, "SHINGLE_BUDGET", 10_000)
    texts = ["".join(row) for row in np.random.default_rng(0).choice(list("abcdefgh"), (150, 200))]
    train, added = questions([("", text, "") for text in texts[:100]]), [("", text[5:], "") for text in texts[50:]]
    assert copies(questions(added), train, {"query": ["question"]}) == {str(n): str(n + 50) for n in range(50)}


def notebooks(**cells):
    def table(side):
        rows = [(f"{name}{n}", name, text) for name in cells for n, text in enumerate(cells[name][side])]
        return pd.DataFrame(rows, columns=["id", "pool", "text"])

    return RankingSet.build(table(0), table(1))


def test_a_heading_is_a_copy_only_in_a_like_notebook():
    code = ["import os", "x = load()", "fit(x)", "plot(x)"]
    train = notebooks(a=(["# Import libraries", "Fit"], code), b=([STORY], ["cake()"]))
    added = notebooks(
        fork=(["Import Libraries", "fit", "New"], [*code[1:], "save(x)"]),
        other=(["# Import libraries", STORY], ["import os", "y = 1", "print(y)"]),
    )
    assert copies(added, train, {"query": ["text"], "item": ["text"]}) == {"fork0": "a0", "fork1": "a1", "other1": "b0"}
