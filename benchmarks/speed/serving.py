"""`rankstack.load(…).rank`, against `encode` and `semantic_search` over a catalogue that is already encoded."""

import tempfile
from pathlib import Path

import numpy as np
import yaml
from sentence_transformers import SentenceTransformer, util

import rankstack
from benchmarks.speed.race import SCORING, Side, at_best_batch, race, timed
from benchmarks.speed.rig import RIG

QUERY = "{construct}. {question}\nWrong: {answer}"
TOP = 10


def rank_one(data):
    return _race(data, data.rows(60, 1))


def rank_many(data):
    return _race(data, data.rows(3, 240))


def _race(data, samples):
    stage = {"kind": "two_tower", "backbone": {"model": RIG.encoder}, "train": None, "query": QUERY}
    recipe = {"task": {"name": "eedi", "trim_latex": False}, "profile": RIG.profile, "stages": {"recall": stage}}
    peer, rows = SentenceTransformer(RIG.encoder, **RIG.loading()), data.eedi.data
    catalogue = peer.encode(list(rows.items["misconception"]), convert_to_tensor=True)
    queries = rows.queries[["construct", "question", "answer"]].apply(lambda text: text.str[:200]).to_dict("records")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "recipe.yaml").write_text(yaml.safe_dump(recipe))
        places = {"data": str(data.eedi_folder), "output": f"{folder}/run", "cache": f"{folder}/cache"}
        ranker = rankstack.load(rankstack.run(f"{folder}/recipe.yaml", **places))

    def ours(sample):
        return ranker.rank([queries[row] for row in sample], top=TOP)["score"].to_numpy()

    def theirs(sample, size):
        vectors = peer.encode([QUERY.format(**queries[row]) for row in sample], batch_size=size, convert_to_tensor=True)
        return np.array([hit["score"] for hits in util.semantic_search(vectors, catalogue, top_k=TOP) for hit in hits])

    peers = at_best_batch("encode and semantic_search", None, theirs, samples[0], RIG.batch_sizes)
    return race(Side(None, timed(ours)), peers, samples, SCORING, tolerance=RIG.sized(1e-3, 0.02))
