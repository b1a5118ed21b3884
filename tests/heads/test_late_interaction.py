import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from rankstack.backbones import multi_vector
from rankstack.backbones.runtime import Runtime
from rankstack.core.shard import Shard
from rankstack.core.templates import Template, plain_text
from rankstack.heads.base import Process
from rankstack.testing import check_head, random_scores
from tests.support.building import (
    assert_same_step,
    catalogue_set,
    gradients,
    make_batch,
    make_head,
    scores,
    shard_of,
    step_gradients,
)

pytest.importorskip("sentence_transformers.multi_vector_encoder")


@pytest.mark.parametrize(("name", "batch_tokens"), [("eedi", 64), ("ai4code", 16), ("retrieval", 4096)])
def test_scores_and_gradients_equal_maxsim_of_texts_run_one_by_one(tiny, planted, monkeypatch, name, batch_tokens):
    monkeypatch.setattr(multi_vector, "FLOATS_AT_ONCE", 50 * batch_tokens)
    shard, runtime = shard_of(name, planted[name]), Runtime(device="cpu", batch_tokens=batch_tokens)
    head = make_head("late_interaction", name, shard, runtime=runtime, backbone={"model": tiny["bert"]})
    model, tokenizer = AutoModel.from_pretrained(tiny["bert"]), AutoTokenizer.from_pretrained(tiny["bert"])
    batch = make_batch(head, shard)

    def vectors(side, key):
        text = plain_text(Template(getattr(head.config, side), side).own_drafts(shard.data, [key])[0])
        return torch.nn.functional.normalize(model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0])

    pairs = [(vectors("query", slate.query), vectors("item", item)) for slate in batch.slates for item in slate.items]
    logits = torch.stack([(query @ item.T).amax(1).sum() for query, item in pairs])
    with torch.no_grad():
        np.testing.assert_allclose(head.rescore(shard, batch.slates).pairs["score"], logits, atol=1e-4)
    expected = gradients(model, [lambda: -logits.view(len(batch.slates), -1).log_softmax(1)[:, 0].mean()])
    loss, found = step_gradients(head, batch)
    assert_same_step((loss, {key.removeprefix("encoder.backbone.model."): found[key] for key in found}), expected)

    shares = [loss for rank in range(3) for loss in head.losses(batch, Process(rank, 3))]
    assert_same_step(gradients(head, [lambda each=each: each() / 3 for each in shares]), (loss, found))


def test_each_distinct_text_is_encoded_once_and_an_empty_one_scores_0(tiny):
    data = catalogue_set(["koko", "koko", "momo popo", ""], ["baba", "dada gaga", ""])
    settings = {"backbone": {"model": tiny["qwen2"]}, "query": "{text}", "item": "{name}"}
    head, rows = make_head("late_interaction", "eedi", **settings), []
    head.encoder.backbone.model.register_forward_hook(lambda *call: rows.append(len(call[2].last_hidden_state)))
    found = scores(head, Shard(data, {"earlier": random_scores(data)}))
    assert sum(rows) == 3 + 3
    assert (found == 0).sum() == 4 + 3 - 1


def test_it_starts_from_a_two_tower_stage(run, cascade):
    late = {"kind": "late_interaction", "input": "recall", "backbone": cascade["recall"]["backbone"], "train": None}
    stages = {"recall": cascade["recall"], "untuned": late, "tuned": late | {"init_from": "recall"}}
    stages["trained"] = stages["tuned"] | {"dimensions": 8, "train": {"evals": 1}}
    figures = run({name: each | {"combine": False} if name != "recall" else each for name, each in stages.items()})
    losses = {name: each["loss"] for name, each in figures.metrics["stages"].items()}
    assert len({losses["untuned"], losses["tuned"], losses["trained"]}) == 3
    assert losses["tuned"] < losses["untuned"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["eedi", "ai4code", "retrieval"])
def test_it_conforms(tiny, planted, task):
    settings = {"input": "recall", "backbone": {"model": tiny["bert"]}, "dimensions": 8, "train": {"evals": 0}}
    check_head("late_interaction", task, planted[task], **settings)
