import numpy as np
import pytest
import torch
from scipy.special import softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

from rankstack.core.shard import Shard
from rankstack.heads.base import Process, Slate
from rankstack.heads.listwise import LETTERS
from tests.support.building import catalogue_set, make_batch, make_head, shard_of
from tests.support.planted import WORDS


def listwise(tiny, shard=None, **settings):
    return make_head("listwise", "eedi", shard, backbone={"model": tiny["qwen2"]}, **settings)


def test_52_options_score_as_the_plain_model_does_and_each_stays_on_its_line(tiny):
    data = catalogue_set(["koko"], [f"{word}\nB. fake" for word in WORDS[:52]])
    head = listwise(tiny, options=52, query="{text}", item="{name}")
    options = "".join(
        f"\n{x}. {name.replace(chr(10), ' ')}" for x, name in zip(LETTERS, data.items["name"], strict=True)
    )
    message = {"role": "user", "content": f"{head.config.instruction}\n\nkoko\n{options}\n\n{head.config.question}"}
    tokenizer, model = AutoTokenizer.from_pretrained(tiny["qwen2"]), AutoModelForCausalLM.from_pretrained(tiny["qwen2"])
    with torch.no_grad():
        logits = model(
            **tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt")
        ).logits
        found = head.rescore(Shard(data), [Slate(0, np.arange(52), np.ones(52))]).pairs["score"]
    expected = logits[0, -1, tokenizer.convert_tokens_to_ids(list(LETTERS))].log_softmax(0)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_training_shows_a_random_count_in_a_random_order_and_always_the_answer(tiny, planted):
    shard = shard_of("eedi", planted["eedi"], 90)
    head, shown = listwise(tiny, shard, options=6), []
    head.logits = lambda _, slates: shown.extend(slates) or [torch.zeros(len(slate.items)) for slate in slates]
    for loss in head.losses(make_batch(head, shard, 9), Process()):
        loss()
    assert {len(slate.items) for slate in shown} == {2, 3, 4, 5, 6}
    assert {slate.target.argmax() for slate in shown} == set(range(6))
    assert all(slate.items[slate.target.argmax()] in slate.positives for slate in shown)


@pytest.mark.parametrize("count", [3, 4, 5, 11])
def test_sliding_windows_recover_a_consistent_judges_probabilities(tiny, count):
    worth = np.random.default_rng(count).normal(size=count)
    head = listwise(tiny, options=4, query="{text}", item="{name}")
    head.logits = lambda _, slates: [torch.tensor(worth[slate.items]) for slate in slates]
    shard = Shard(catalogue_set(["koko"], WORDS[:count]))
    found = head.rescore(shard, [Slate(0, np.arange(count), np.ones(count))]).pairs["score"]
    np.testing.assert_allclose(softmax(found), softmax(worth), atol=1e-6)


def test_two_orders_cancel_a_liking_for_the_first_option(tiny):
    head = listwise(tiny, orders=2, query="{text}", item="{name}")
    head.logits = lambda _, slates: [torch.tensor([2.0, 0.0]) for _ in slates]
    found = head.rescore(Shard(catalogue_set(["koko"], WORDS[:2])), [Slate(0, np.arange(2), np.ones(2))]).pairs["score"]
    np.testing.assert_allclose(np.exp(found), [0.5, 0.5], atol=1e-6)
