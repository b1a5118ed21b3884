import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rankstack import UserError
from rankstack.backbones.runtime import Runtime
from rankstack.core.shard import Shard
from rankstack.core.templates import plain_text
from rankstack.heads.base import pairs_of
from rankstack.heads.examples import Examples, ExamplesConfig
from rankstack.stages.common.shortlist import slates_of
from rankstack.testing import random_scores
from tests.support.building import (
    assert_same_step,
    catalogue_set,
    disturb,
    gradients,
    make_batch,
    make_head,
    shard_of,
    step_gradients,
)


@pytest.mark.parametrize("batch_tokens", [150, 4096])
@pytest.mark.parametrize("kind", ["bert", "deberta-v2", "qwen2"])
def test_scores_and_gradients_equal_one_pair_a_sequence(tiny, planted, tmp_path, kind, batch_tokens):
    shard, causal = shard_of("eedi", planted["eedi"], 6), kind == "qwen2"
    head = make_head(
        "pairwise",
        "eedi",
        shard,
        runtime=Runtime(device="cpu", batch_tokens=batch_tokens),
        backbone={"model": tiny[kind]},
    )
    head.save(tmp_path)
    model = (AutoModelForCausalLM if causal else AutoModelForSequenceClassification).from_pretrained(tmp_path)
    tokenizer, batch = AutoTokenizer.from_pretrained(tmp_path), make_batch(head, shard, 5)

    def score(query, item):
        if not causal:
            return model(**tokenizer(query, item, return_tensors="pt", return_token_type_ids=kind == "bert")).logits[
                0, 0
            ]
        prompt = f"{head.config.instruction}\n\n{query}\n\n{head.config.question}{item}"
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        yes, no = model(**inputs).logits[0, -1, tokenizer.convert_tokens_to_ids(["Yes", "No"])]
        return yes - no

    texts = head.drafts(shard.data, batch.slates, training=True)
    logits = torch.stack(
        [torch.stack([score(plain_text(query), plain_text(item)) for item in items]) for query, items in texts]
    )
    with torch.no_grad():
        scores = torch.tensor(head.rescore(shard, batch.slates).pairs["score"].to_numpy())
    torch.testing.assert_close(scores, logits.detach().flatten(), atol=1e-5, rtol=0)
    loss, found = step_gradients(head, batch)
    ours = loss, {name.removeprefix("backbone.model."): value for name, value in found.items()}
    assert_same_step(ours, gradients(model, [lambda: -logits.log_softmax(1)[:, 0].mean()]))


def test_a_training_query_is_never_its_own_example():
    data = catalogue_set(["first", "second"], ["a", "unseen"], [(0, 0), (1, 0)])
    examples = Examples.collect(ExamplesConfig(template="{text}", lead_in="/"), data)
    pairs = pairs_of(slates_of(Shard(data, {"e": random_scores(data)}).inputs["e"].pairs), 0)
    names = zip(data.column("query", "text", pairs["query"]), data.column("item", "name", pairs["item"]), strict=True)
    shown = dict(zip(names, map(plain_text, examples.drafts(data, pairs, training=True)), strict=True))
    assert shown == {
        ("first", "a"): "/second",
        ("second", "a"): "/first",
        ("first", "unseen"): "",
        ("second", "unseen"): "",
    }


def test_a_three_label_classifier_gets_a_new_head_whose_scores_are_float32_under_bf16(tiny, planted, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(tiny["bert"], num_labels=3).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny["bert"]).save_pretrained(tmp_path)
    shard = shard_of("eedi", planted["eedi"])
    head = make_head(
        "pairwise", "eedi", shard, runtime=Runtime(device="cpu", precision="bf16"), backbone={"model": str(tmp_path)}
    )
    with torch.no_grad():
        scores = torch.tensor(head.rescore(shard, make_batch(head, shard).slates).pairs["score"].to_numpy())
    assert (scores != scores.bfloat16()).all()


def test_a_scalar_head_can_read_an_appended_end_token(tiny, planted):
    shard, backbone = shard_of("eedi", planted["eedi"], 3), {"model": tiny["qwen2"], "max_tokens": 64}
    head = make_head("pairwise", "eedi", shard, backbone=backbone, readout="scalar", append_eos=True)
    disturb(head.scalar)
    model, slates = AutoModel.from_pretrained(tiny["qwen2"]), make_batch(head, shard).slates
    prompts = [each.ids for slate in head.sequences(shard.data, slates, training=False) for each in slate]
    assert all(head.tokenizer.pretrained.decode(ids).endswith("assistant\n<|im_end|>") for ids in prompts)
    assert 60 < max(map(len, prompts)) <= 64
    with torch.no_grad():
        expected = torch.cat([head.scalar(model(torch.tensor([ids])).last_hidden_state[0, -1]) for ids in prompts])
        np.testing.assert_allclose(head.rescore(shard, slates).pairs["score"], expected, atol=1e-5)
    with pytest.raises(UserError, match="needs readout=scalar"):
        make_head("pairwise", "eedi", shard, backbone=backbone, append_eos=True)
