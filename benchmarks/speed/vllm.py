"""Packed scoring against vLLM's prefix cache, on the same token ids."""

from contextlib import closing

from benchmarks.speed.race import SCORING, Side, our_scoring, race
from benchmarks.speed.rig import RIG
from rankstack.heads.base import Setup
from rankstack.heads.pairwise import Pairwise, PairwiseConfig
from rankstack.tasks.eedi import Eedi

SERVING = {"max_model_len": 1024, "gpu_memory_utilization": 0.4}  # the other side needs memory too


def pairwise_score(data):
    ours, theirs = (
        Pairwise(PairwiseConfig(backbone={"model": RIG.language_model, **engine}, **Eedi.wording), Setup(RIG.runtime))
        for engine in ({}, {"engine": "vllm", "vllm": SERVING})
    )
    with closing(theirs):
        peers = {"vLLM, with its prefix cache": Side(None, our_scoring(data, theirs).work)}
        return race(
            our_scoring(data, ours), peers, data.rows(4, RIG.sized(4, 64)), SCORING, tolerance=RIG.sized(2e-3, 0.25)
        )
