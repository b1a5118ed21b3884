import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.engines import load_engine
from rankstack.backbones.engines.base import Sampling
from rankstack.backbones.families import FAMILIES
from rankstack.backbones.fastpaths.packing import pack, tree_mask
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from tests.support.building import CPU
from tests.support.tiny import save_tiny

QUERY = list(range(10, 40))
SEQUENCES = [[*QUERY, 5, 6], [*QUERY, 5, 7, 8], [3, 4], [*QUERY[:20], 9], QUERY, [*QUERY, 5, 6]]


def engine(model):
    checkpoint = Checkpoint(BackboneConfig(model=model))
    return load_engine(checkpoint, Tokenizer(checkpoint), "token_logits", CPU, trainable=False)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=20), st.integers(1, 40))
def test_each_last_token_sees_exactly_its_own_sequence(sequences, limit):
    rows = pack(sequences, limit, hidden_size=64)
    assert sorted(member for row in rows for member in row.members) == list(range(len(sequences)))
    for row in rows:
        assert len(row.ids) <= limit or len(row.members) == 1
        visible = (tree_mask(torch.tensor(row.subtree_ends)[None], torch.float32)[0, 0] == 0).numpy()
        for member, last in zip(row.members, row.last_tokens, strict=True):
            assert row.ids[visible[last]].tolist() == sequences[member]
            assert row.positions[visible[last]].tolist() == list(range(len(sequences[member])))


def test_siblings_share_their_common_prefix():
    sequences = [[*QUERY, sibling, 1, candidate] for sibling in (50, 51) for candidate in range(5)]
    assert sum(len(row.ids) for row in pack(sequences, 4096, hidden_size=4096)) == 30 + 2 * (2 + 5)


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize(
    ("kind", "changes", "packs"),
    [
        *((kind, {}, True) for kind, family in FAMILIES.items() if family.packs),
        ("mistral", {"sliding_window": 4}, False),
        ("gpt_neox", {}, False),
        ("gemma3_text", {"use_bidirectional_attention": True}, False),
        ("qwen3", {"is_causal": False}, False),
        ("gemma2", {"final_logit_softcapping": 0.5}, True),
        ("granite", {"logits_scaling": 8.0}, False),
        ("cohere", {"logit_scale": 0.25}, False),
    ],
)
def test_logits_equal_one_sequence_at_a_time(kind, changes, packs, eager, tmp_path):
    model = save_tiny(kind, tmp_path, head_dim=8, **changes)
    ours, plain = engine(model), AutoModelForCausalLM.from_pretrained(model)
    if eager:
        ours.model.set_attn_implementation("eager")
    assert ours.packs(list(map(Tokens, SEQUENCES))) == packs
    with torch.no_grad():
        expected = torch.stack([plain(torch.tensor([ids])).logits[0, -1, [7, 3]] for ids in SEQUENCES])
        torch.testing.assert_close(ours.token_logits(list(map(Tokens, SEQUENCES)), [7, 3]), expected, atol=1e-5, rtol=0)


def test_a_batch_generates_what_its_prompts_do_alone(tiny):
    ours, prompts = engine(tiny["qwen2"]), list(map(Tokens, SEQUENCES))
    together = ours.generate(prompts, Sampling(6))
    assert together == [ours.generate([prompt], Sampling(6))[0] for prompt in prompts]
    assert len({reply.text for reply in together}) > 1
    assert not together[0].complete
