"""Competition folders with a planted signal: a query holds a cue word that stands for its answer's name.

The cue shares no letters with the name, so only training can find it. With `echo`, the query also quotes the
name now and then, which word matching can find. With `answers`, only the first few names are ever right.
"""

import json
import random
from itertools import product

import pandas as pd

NAMES = ["".join(letters) for letters in product("bdg", "ae", "bdg", "ae")]
CUES = ["".join(letters) for letters in product("kmp", "ou", "kmp", "ou")]
FILLERS = ["".join(letters) for letters in product("rst", "i", "rst", "y")]
WORDS = [*NAMES, *CUES, *FILLERS]


def _about(rng, answer, echo):
    words = [CUES[answer], *rng.choices(FILLERS, k=rng.randint(0, 2))]
    return " ".join([*words, NAMES[answer]] if rng.random() < echo else words)


def write_eedi(folder, questions=48, items=30, answers=None, echo=0.5, random_labels=False, seed=0):
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(questions + 6):
        correct, subject = rng.choice("ABCD"), number % 12
        row = {"QuestionId": number, "ConstructId": number % 24, "ConstructName": rng.choice(FILLERS)}
        row |= {"SubjectId": subject, "SubjectName": rng.choice(FILLERS), "CorrectAnswer": correct}
        row["QuestionText"] = " ".join(rng.choices(FILLERS, k=rng.randint(1, 4)))
        for letter in "ABCD":
            answer = rng.randrange(answers or items)
            row[f"Answer{letter}Text"] = rng.choice(FILLERS) if letter == correct else _about(rng, answer, echo)
            label = rng.randrange(items) if random_labels else answer
            row[f"Misconception{letter}Id"] = None if letter == correct else label
        rows.append(row)
    table = pd.DataFrame(rows)
    table[:questions].to_csv(folder / "train.csv", index=False)
    table[questions:].filter(regex="^(?!Misconception)").to_csv(folder / "test.csv", index=False)
    catalogue = pd.DataFrame({"MisconceptionId": range(items), "MisconceptionName": NAMES[:items]})
    catalogue.to_csv(folder / "misconception_mapping.csv", index=False)
    return folder


def write_notebook(path, cells, rng):
    """`cells` maps each id to its type and source, in true order."""
    markdown = [cell for cell, (kind, _) in cells.items() if kind != "code"]
    given = [cell for cell in cells if cell not in markdown] + rng.sample(markdown, len(markdown))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({key: {cell: cells[cell][n] for cell in given} for n, key in enumerate(("cell_type", "source"))})
    )


def write_ai4code(folder, notebooks=30, names=12, answers=None, echo=0.5, random_labels=False, seed=0):
    rng = random.Random(seed)
    orders = []
    for number in range(notebooks + 4):
        cells = {}
        shown = rng.sample(range(names), rng.randint(5, 8))
        for name in shown:
            if name < answers if answers else rng.random() < 0.6 or not cells:
                cells[f"{rng.getrandbits(32):08x}"] = ("markdown", _about(rng, name, echo))
            cells[f"{rng.getrandbits(32):08x}"] = ("code", f"{NAMES[name]} {rng.choice(FILLERS)}")
        name = f"{rng.getrandbits(56):014x}"
        write_notebook(folder / ("train" if number < notebooks else "test") / f"{name}.json", cells, rng)
        order = list(cells)
        if random_labels:
            order = [cell for cell in cells if cells[cell][0] == "code"]
            for cell in [cell for cell in cells if cell not in order]:
                order.insert(rng.randint(0, len(order)), cell)
        orders.append({"id": name, "cell_order": " ".join(order), "ancestor_id": f"{number % 15:08x}"})
    table = pd.DataFrame(orders[:notebooks])
    table[["id", "cell_order"]].to_csv(folder / "train_orders.csv", index=False)
    table[["id", "ancestor_id"]].assign(parent_id="").to_csv(folder / "train_ancestors.csv", index=False)
    return folder


def write_retrieval(folder, queries=150, items=30, answers=None, echo=0.5, seed=0):
    """A query's answer has grade 2. Given enough items, up to two more have grades of 0 or 1."""
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    texts, labels = [], []
    for number in range(queries + 8):
        answer = rng.randrange(answers or items)
        texts.append({"id": f"q{number}", "text": f"{_about(rng, answer, echo)} {number}"})
        others = rng.sample(sorted(set(range(items)) - {answer}), rng.randint(0, 2) * (items > 10))
        grades = {answer: 2} | {other: rng.randint(0, 1) for other in others}
        labels += [(f"q{number}", f"d{item}", grade) for item, grade in grades.items() if number < queries]
    pd.DataFrame(texts).to_csv(folder / "queries.csv", index=False)
    pd.DataFrame({"id": [f"d{n}" for n in range(items)], "text": NAMES[:items]}).to_csv(
        folder / "items.csv", index=False
    )
    pd.DataFrame(labels, columns=["query_id", "item_id", "relevance"]).to_csv(folder / "labels.csv", index=False)
    return folder


WRITERS = {"eedi": write_eedi, "ai4code": write_ai4code, "retrieval": write_retrieval}
