"""Does QLoRA teach a small real model to rerank? python -m benchmarks.qlora EEDI_DIR WORK_DIR

Each query gets its answer and four misconceptions drawn at random, so guessing has a loss of ln 5.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

import rankstack
from rankstack.tasks.eedi import Eedi, EediConfig

CANDIDATES = 5
BACKBONE = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "quantize": "nf4", "lora": {"rank": 16}}
QUERY = "{construct:32}. {question:48}\nCorrect: {correct:16}\nWrong: {answer:16}"


def write_candidates(data, path):
    rng, rows = np.random.default_rng(0), []
    answers = data.labels.set_index("query")["item"]
    for query, name in data.queries["id"].items():
        drawn = rng.choice(data.items.index, CANDIDATES, replace=False)
        if query in answers and answers[query] not in drawn:
            drawn[0] = answers[query]
        rows += [(name, item, rng.random() / 1000) for item in data.column("item", "id", drawn)]
    pd.DataFrame(rows, columns=["query_id", "item_id", "score"]).to_csv(path, index=False)
    return str(path)


def main(data, work):
    work.mkdir(parents=True, exist_ok=True)
    task = Eedi(EediConfig())
    tables = {"train_scores": write_candidates(task.read_train(data), work / "train.csv")}
    tables["test_scores"] = write_candidates(task.read_test(data), work / "test.csv")
    stages = {"drawn": {"kind": "import", "label_free": True, **tables}}
    for kind in ("pairwise", "listwise"):
        stage = {"kind": kind, "input": "drawn", "backbone": BACKBONE, "query": QUERY, "train_depth": CANDIDATES}
        stages[f"{kind}_untuned"] = stage | {"train": None}
        stages[kind] = stage | {"train": {"batch_size": 8, "rate": 5e-4, "evals": 0}}
    # Tying an option to its letter takes a model this small many more steps, so they are made cheap.
    for name in ("listwise_untuned", "listwise"):
        stages[name]["query"] = "{construct:32}"
    stages["listwise"] |= {"init_from": "pairwise", "train": stages["listwise"]["train"] | {"epochs": 3}}
    recipe = {"task": "eedi", "limit": 40, "split": {"folds": 5, "holdout": True}, "submit": "drawn", "stages": stages}
    (work / "qlora.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    run = rankstack.run(work / "qlora.yaml", "runtime.precision=auto", data=data, output=work / "run")
    print(f"Held-out loss on {run.metrics['queries']} queries; guessing gives {np.log(CANDIDATES):.3f}")
    for name, figures in run.metrics["stages"].items():
        print(f"{name:20} {figures['loss']:.3f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
