"""Holds `rankstack tune` to what it promises.

python -m benchmarks.tuning times RUN DATA BUDGET…    each choice's predicted and measured time, and its test score
python -m benchmarks.tuning peer SCIFACT QUERIES      sentence-transformers' time to cross-encode BM25's top 100
python -m benchmarks.tuning chance                    the reported figure on random labels
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import rankstack
from rankstack.artifacts.saved_run import SavedRun
from rankstack.reports import terminal
from tests.support.planted import write_eedi

SEEDS, ITEMS, DEPTH = 10, 30, 25
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def times(run, data, *budgets):
    labels = next(path for path in (Path(data, "solution.csv"), Path(data, "qrels/test.tsv")) if path.exists())
    queries, rows = len(SavedRun(run).task({}).read_test(Path(data)).queries), []
    with tempfile.TemporaryDirectory() as work:
        output = Path(work, "submission.csv" if labels.suffix == ".csv" else "run.trec")
        for budget in budgets:
            tuned = rankstack.tune(run, predict_budget=budget, test_queries=queries)
            started = time.perf_counter()
            command = ["rankstack", "predict", run, *tuned.overrides, f"data={data}", "-o", output]
            subprocess.run([sys.executable, "-m", *command], check=True)
            seconds = {"predicted": round(tuned.seconds, 1), "measured": round(time.perf_counter() - started, 1)}
            test = rankstack.evaluate(output, labels=labels).table[tuned.held_out.metric].iloc[0]
            figures = {"reported": tuned.held_out.value, "gain": tuned.held_out.gain, "test": test}
            rows.append({"budget": budget, "overrides": " ".join(tuned.overrides), **seconds, **figures})
    print(terminal.table(rows))


def peer(folder, count):
    """At its best batch size, on the first `count` test claims, and scaled to all. BM25 and loading are not timed."""
    from sentence_transformers import CrossEncoder

    with tempfile.TemporaryDirectory() as work:
        recipe = {"task": "retrieval", "stages": {"bm25": {"kind": "lexical", "method": "bm25"}}}
        run = rankstack.run(recipe, data=folder, output=f"{work}/run", cache=f"{work}/cache")
        found = pd.read_parquet(run.folder / "scores/bm25/test")
    corpus, queries = (
        pd.read_json(Path(folder, f"{name}.jsonl"), lines=True, dtype=str).set_index("_id")
        for name in ("corpus", "queries")
    )
    documents = (corpus["title"] + " " + corpus["text"])[found["item_id"]]
    pairs = list(zip(queries["text"][found["query_id"]], documents, strict=True))
    model = CrossEncoder(CROSS_ENCODER)

    def seconds(sample, size):
        started = time.perf_counter()
        model.predict(sample, batch_size=size)
        return time.perf_counter() - started

    sample = pairs[: 100 * int(count)]
    best = min((4, 8, 32), key=lambda size: seconds(pairs[:64], size))
    print(f"{seconds(sample, best) * len(pairs) / len(sample):.0f} s for {len(pairs):,} pairs, at batch {best}")


def chance():
    """Each search has 24 ways to match words that have nothing to do with the labels."""
    stages = {"words": {"kind": "lexical", "query": "{answer}"}, "other": {"kind": "lexical", "query": "{question}"}}
    stages["both"] = {"kind": "blend", "inputs": ["words", "other"]}
    search = {
        "stages.words.query": ["{answer}", "{answer} {correct}", "{answer:1}", "{answer:-1}"],
        "stages.words.method": ["tfidf", "bm25", "coverage"],
        "stages.words.ngrams": [[1, 2], [3, 5]],
    }
    rows = []
    for seed in range(SEEDS):
        with tempfile.TemporaryDirectory() as work:
            data = write_eedi(Path(work, "data"), 300, ITEMS, random_labels=True, seed=seed)
            recipe = {"task": {"name": "eedi", "group_by": "construct"}, "data": data, "cache": Path(work, "cache")}
            recipe |= {"stages": stages, "search": search, "split": {"folds": 3}}
            searched = rankstack.tune(recipe, train_budget=20, folder=work)
            fitted = rankstack.tune(rankstack.run(recipe, submit="both", output=f"{work}/run"))
        rows.append(
            {
                "search, reported": searched.held_out.value,
                "search, best trial": searched.table.query("state == 'finished'")["value"].max(),
                "search, changed": bool(searched.changes),
                "run, reported": fitted.held_out.value,
                "run, best variant": fitted.table["value"].max(),
                "run, changed": bool(fitted.overrides),
            }
        )
    print(pd.DataFrame(rows, dtype=float).agg(["mean", "sem"]).T.round(4))
    print(f"Chance is {np.sum(1 / np.arange(1, DEPTH + 1)) / ITEMS:.4f}")


if __name__ == "__main__":
    {"times": times, "peer": peer, "chance": chance}[sys.argv[1]](*sys.argv[2:])
