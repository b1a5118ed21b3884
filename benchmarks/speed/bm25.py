"""BM25 over ten copies of SciFact's abstracts, from the files to a ranking, each side as a command."""

import subprocess
import sys
import tempfile
from pathlib import Path
from shutil import copyfile, copytree

import pandas as pd

from benchmarks.speed.race import timed

COPIES, TURNS = 10, 3
RECIPE = "{task: retrieval, stages: {bm25: {kind: lexical, method: bm25}}}"
PEER = """
import bm25s, json, Stemmer
corpus, queries = ([json.loads(line) for line in open(f"data/{name}.jsonl")] for name in ("corpus", "queries"))
stemmer, index = Stemmer.Stemmer("english"), bm25s.BM25(k1=1.2)
index.index(bm25s.tokenize([f"{each['title']} {each['text']}" for each in corpus], stemmer=stemmer))
found = index.retrieve(bm25s.tokenize([each["text"] for each in queries], stemmer=stemmer), k=100).documents
open("run.txt", "w").writelines(f"{q['_id']} {corpus[n]['_id']}\\n" for q, rows in zip(queries, found) for n in rows)
"""


def run(data):
    """Rankstack also calibrates and validates on the training claims, and saves a run."""
    with tempfile.TemporaryDirectory() as work:
        write_copies(data.scifact_folder, Path(work, "data"))
        Path(work, "bm25.yaml").write_text(RECIPE)

        def seconds(*arguments):
            command = [sys.executable, *arguments]
            return timed(lambda: subprocess.run(command, cwd=work, check=True, capture_output=True))()[0]

        ours = ["-m", "rankstack", "run", "bm25.yaml", "data=data"]
        turns = [(seconds(*ours, f"cache={turn}"), seconds("-c", PEER)) for turn in range(TURNS)]
    own, peer = map(min, zip(*turns, strict=True))
    return {"peer": "a bm25s script", "ratio": peer / own, "seconds": own, "peer_seconds": peer}


def write_copies(source, folder):
    copytree(source / "qrels", folder / "qrels")
    copyfile(source / "queries.jsonl", folder / "queries.jsonl")
    corpus = pd.read_json(source / "corpus.jsonl", lines=True, dtype=str)[["_id", "title", "text"]]
    copies = pd.concat(corpus.assign(_id=corpus["_id"] + "x" * copy) for copy in range(COPIES))
    copies.to_json(folder / "corpus.jsonl", orient="records", lines=True)
