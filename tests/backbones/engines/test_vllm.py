"""Holds a real vLLM to the transformers engine. It runs wherever vllm imports."""

import json
import multiprocessing
import os
from contextlib import closing
from importlib.util import find_spec

import pytest
import torch

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.engines import load_engine
from rankstack.backbones.engines.base import Sampling
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.backbones.vllm_limits import lora_rank
from rankstack.core.shard import Shard
from rankstack.core.templates import Piece
from rankstack.stages.common.shortlist import slates_of
from rankstack.testing import random_scores
from tests.support.building import make_batch, make_head, step_gradients, task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNTIME = Runtime(precision="fp32")
VLLM = {"engine": "vllm", "max_tokens": 1024, "vllm": {"enforce_eager": True, "gpu_memory_utilization": 0.3}}

needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="vllm is not installed")


@pytest.fixture
def shard():
    data = task("eedi").read_train(task("eedi").sample).labelled()
    data = data.select(data.sample(3))
    return Shard(data, {"earlier": random_scores(data)})


@pytest.fixture(autouse=True)
def _workers_end_with_their_engine(monkeypatch):
    for name, value in {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_KVCACHE_SPACE": "1"}.items():
        monkeypatch.setenv(name, os.environ.get(name, value))
    yield
    assert not multiprocessing.active_children()


def trained(kind, shard, folder):
    head = make_head(kind, "eedi", shard, runtime=RUNTIME, backbone={"model": MODEL, "lora": {"rank": 12}})
    step_gradients(head, make_batch(head, shard))
    torch.optim.Adam([weight for weight in head.parameters() if weight.requires_grad], lr=1e-3).step()
    head.save(folder)
    return folder


def both_engines(kind, read, start):
    for backbone in ({"model": MODEL}, {"model": MODEL} | VLLM):
        with torch.no_grad(), closing(make_head(kind, "eedi", start=start, runtime=RUNTIME, backbone=backbone)) as head:
            found = read(head.eval())
        yield found


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["listwise", "two_tower"])
def test_scores_of_25_options_and_embeddings_agree_with_and_without_an_adapter(kind, shard, tmp_path):
    def read(head):
        if kind == "two_tower":
            return head.embed(shard.data, "query").cpu()
        return torch.tensor(
            head.rescore(shard, slates_of(shard.inputs["earlier"].top(25).pairs)).pairs["score"].to_numpy()
        )

    plain, tuned = (list(both_engines(kind, read, start)) for start in (None, trained(kind, shard, tmp_path)))
    errors = [float((a - b).abs().max()) for a, b in (plain, tuned)]
    effect = float((plain[0] - tuned[0]).abs().max())
    print(json.dumps({"kind": kind, "errors": errors, "effect of the adapter": effect}))
    assert max(errors) < (0.05 if torch.cuda.is_available() else 1e-3)  # GPU kernels may use TF32
    assert max(errors) < effect / 10


@needs_vllm
@pytest.mark.slow
def test_greedy_text_agrees():
    def generated(**settings):
        checkpoint = Checkpoint(BackboneConfig(model=MODEL, **settings))
        engine = load_engine(checkpoint, Tokenizer(checkpoint), "token_logits", RUNTIME, trainable=False)
        prompts = [[Piece("What is the capital of France?")], [Piece("Explain how to add two fractions.")]]
        with closing(engine):
            return engine.generate(engine.tokenizer.chat(prompts), Sampling(24))

    replies = generated()
    assert [reply.complete for reply in replies] == [True, False]
    assert generated(**VLLM) == replies


def test_five_joined_adapters_of_rank_16_get_a_rank_that_vllm_takes():
    assert [lora_rank(rank) for rank in (4, 16, 80, 320)] == [8, 16, 128, 320]
