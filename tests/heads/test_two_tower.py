import re

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.runtime import Runtime
from rankstack.core.shard import Shard
from rankstack.core.templates import Template, plain_text
from rankstack.heads.base import EVERY_ITEM
from rankstack.trainers.negatives import Negatives, Sampler
from tests.support.building import (
    assert_same_step,
    catalogue_set,
    gradients,
    make_batch,
    make_head,
    shard_of,
    step_gradients,
)

SMALL_PASSES = Runtime(device="cpu", batch_tokens=64)


def whole_batch(shard, count):
    return Sampler(shard, Negatives(), count, None).batch(np.arange(len(shard.data.labels)), np.random.default_rng(0))


@pytest.mark.parametrize("kind", ["bert", "mpnet"])
@pytest.mark.parametrize("name", ["eedi", "ai4code"])
def test_a_step_equals_a_plain_softmax_over_texts_run_one_by_one(tiny, planted, name, kind):
    shard = shard_of(name, planted[name])
    head = make_head("two_tower", name, shard, runtime=SMALL_PASSES, backbone={"model": tiny[kind]})
    data, model, tokenizer = (
        shard.data,
        AutoModel.from_pretrained(tiny[kind]),
        AutoTokenizer.from_pretrained(tiny[kind]),
    )

    def vector(template, side, *keys):
        text = plain_text(Template(template, side).drafts(data, *keys)[0])
        return torch.nn.functional.normalize(model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1))

    def plain_loss():
        total = 0
        for query, answer in zip(data.labels["query"], data.labels["item"], strict=True):
            in_pool = data.items.index[data.items["pool"] == data.queries.at[query, "pool"]]
            rivals = sorted(set(data.labels["item"])) if data.shared else list(in_pool)
            items = torch.cat([vector(head.config.item, "item", None, [item]) for item in rivals])
            logits = vector(head.config.query, "query", [query]) @ items.T / 0.05
            total -= logits.log_softmax(1)[0, rivals.index(answer)]
        return total / len(data.labels)

    loss, found = step_gradients(head, whole_batch(shard, 0 if data.shared else EVERY_ITEM))
    ours = loss, {key.removeprefix("embedder.backbone.model."): value for key, value in found.items()}
    assert_same_step(ours, gradients(model, [plain_loss]))


@pytest.mark.parametrize(
    ("kind", "settings"), [("bert", {"dropout": 0.2}), ("qwen2", {"lora": {}, "gradient_checkpointing": True})]
)
def test_gradient_caching_equals_the_large_batch(tiny, planted, kind, settings):
    shard, steps = shard_of("eedi", planted["eedi"], 24), []
    for caching in (True, False):
        backbone = {"model": tiny[kind]} | settings
        head = make_head(
            "two_tower",
            "eedi",
            shard,
            runtime=SMALL_PASSES,
            backbone=backbone,
            cache_gradients=caching,
            learn_temperature=True,
        )
        steps.append(step_gradients(head.train(), make_batch(head, shard)))
    assert steps[0][1]["layers.log_temperature"] != 0
    assert_same_step(*steps)


def test_equal_labels_and_other_right_answers_are_no_negatives_and_equal_texts_are_encoded_once(tiny):
    shard = Shard(
        catalogue_set(["koko", "koko", "momo", "popo"], ["baba", "dada"], [(q, i) for q in range(4) for i in (0, 1)])
    )
    head = make_head("two_tower", "eedi", shard, backbone={"model": tiny["bert"]}, query="{text}", item="{name}")
    rows = []
    head.embedder.backbone.model.register_forward_hook(lambda *call: rows.append(len(call[2].last_hidden_state)))
    assert step_gradients(head, whole_batch(shard, 0))[0] == 0
    assert rows == [3 + 2]


def test_without_in_batch_negatives_a_query_still_has_some(tiny, planted):
    shard = shard_of("eedi", planted["eedi"])
    head = make_head("two_tower", "eedi", shard, backbone={"model": tiny["bert"]}, in_batch_negatives=False)
    assert step_gradients(head, whole_batch(shard, head.default_negatives(shard.data)))[0] > 1


@pytest.mark.parametrize("kind", ["bert", "mpnet", "modernbert"])
def test_the_trained_layers_get_the_gradients_that_they_would_with_none_frozen(tiny, planted, kind):
    shard = shard_of("eedi", planted["eedi"])

    def step(trained_layers):
        head = make_head("two_tower", "eedi", shard, backbone={"model": tiny[kind], "trained_layers": trained_layers})
        return step_gradients(head, whole_batch(shard, 0))

    loss, every = step(None)
    for count, layers in ((1, "1"), (6, "[01]")):  # the model has two
        expected = {name: each for name, each in every.items() if re.search(rf"\.layers?\.{layers}\.", name)}
        assert_same_step(step(count), (loss, expected))
    with pytest.raises(ValueError, match="Set trained_layers=null"):
        BackboneConfig(model=tiny[kind], layers=0, trained_layers=1)
