"""Every head, on every task, by config alone, finds a planted signal."""

import math

import pytest

from tests.support.planted import write_ai4code, write_eedi, write_retrieval
from tests.support.tiny import save_tiny

FAST = {"rate": 3e-3, "head_rate": 3e-3, "evals": 0, "batch_size": 16}


@pytest.mark.slow
@pytest.mark.parametrize("task", ["eedi", "ai4code", "retrieval"])
@pytest.mark.parametrize(
    ("kind", "model", "epochs", "settings"),
    [
        ("two_tower", "bert", 10, {}),
        ("two_tower", "qwen2", 10, {}),
        ("pairwise", "bert", 30, {"input": "blind"}),
        ("pairwise", "qwen2", 20, {"input": "blind", "instruction": "", "question": " "}),
        ("late_interaction", "bert", 10, {"input": "blind"}),
        ("listwise", "qwen2", 60, {"input": "blind", "instruction": "", "question": "", "options": 4}),
        ("context", "bert", 20, {"input": "blind", "pointer_weight": 1}),
        ("grid", None, 5, {"input": "blind", "features": ["words"]}),
        ("grid", None, 5, {"input": "blind", "hints": ["words"]}),
        ("joint", "bert", 10, {"input": "blind", "transformer_width": 16, "width": 16, "layers": 1}),
        ("gbdt", None, None, {"inputs": ["blind", "words"]}),
    ],
)
def test_it_beats_chance(run, tmp_path, task, kind, model, epochs, settings):
    echo = model is None  # without text to read, the signal has to be one that an earlier stage finds
    answers = 1 if kind == "listwise" else 3  # tying an item to its letter is hard enough for a tiny model
    if task == "eedi":
        data, text = (
            write_eedi(tmp_path / "data", questions=60, items=5, answers=answers, echo=echo),
            {"query": "{answer:1}", "item": "{misconception}"},
        )
    elif task == "retrieval":
        data, text = (
            write_retrieval(tmp_path / "data", queries=180, items=5, answers=answers, echo=echo),
            {"query": "{text:1}", "item": "{text}"},
        )
    else:
        data, text = (
            write_ai4code(tmp_path / "data", notebooks=90, names=8, answers=answers, echo=echo),
            {"query": "{markdown:1}", "item": "{code:1}"},
        )
    head = (
        {"kind": kind}
        | ({"train": FAST | {"epochs": epochs}} if epochs else {})
        | settings
        | (
            text | {"backbone": {"model": save_tiny(model, tmp_path / "model", initializer_range=0.15)}}
            if model
            else {}
        )
    )
    stages = {"blind": {"kind": "lexical", "query": "nothing"}, "words": {"kind": "lexical"}, "head": head}
    figures = run(stages, task=task, data=str(data)).metrics["stages"]["head"]
    assert figures["recall_at"]["1"] > 0.6  # chance is 0.2 at most
    assert figures["loss"] < math.log(5) / 2
