import threading
import time
from functools import partial

import pytest
import torch
from accelerate import dispatch_model

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.engines import load_engine, loading
from rankstack.backbones.engines.pipelining import Partition, partitions
from rankstack.backbones.engines.transformers import within_memory
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from tests.support.tiny import save_tiny

SEQUENCES = [Tokens([5, 6, 7, *range(10 + nth, 60 + 2 * nth)]) for nth in range(12)]


@pytest.fixture
def engine(tmp_path):
    checkpoint = Checkpoint(BackboneConfig(model=save_tiny("qwen2", tmp_path / "model", num_hidden_layers=4)))
    runtime = Runtime(device="cpu", batch_tokens=128)
    with torch.no_grad():
        yield load_engine(checkpoint, Tokenizer(checkpoint), "token_logits", runtime, trainable=False)


def split(engine):
    """As if each half of its layers were on a GPU of its own."""
    ((_, layers),) = partitions(engine.model)
    engine._partitions = [Partition(torch.device("cpu", 1 + nth), layers[2 * nth : 2 * nth + 2]) for nth in range(2)]
    return layers


@pytest.mark.parametrize("method", ["_packed_states", "_padded_states"])
def test_both_halves_work_at_once_each_on_one_micro_batch_and_no_score_changes(engine, method):
    expected, layers = getattr(engine, method)(SEQUENCES), split(engine)
    passes, inside, most, both = [0, 0], [0, 0], [0, 0], threading.Barrier(2, timeout=30)

    def during(half, *_):
        passes[half] += 1
        inside[half] += 1
        if passes[half] == 2 - half:  # the second pass in the first half has to meet the first in the second
            both.wait()
        time.sleep(0.01)
        most[half] = max(most[half], inside[half])
        inside[half] -= 1

    for half in range(2):
        layers[2 * half].mlp.register_forward_hook(partial(during, half))
    assert torch.equal(getattr(engine, method)(SEQUENCES), expected)
    assert passes[0] == passes[1] > 3
    assert most == [1, 1]
    assert not any(layer._forward_pre_hooks for layer in layers)


def test_positions_are_copied_to_a_gpu_once_a_pass(engine):
    layers, seen = split(engine), []
    for layer in layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(kwargs["position_embeddings"][0]), with_kwargs=True
        )
    engine.final_states(SEQUENCES[:1])
    assert (seen[0] is seen[1], seen[1] is seen[2], seen[2] is seen[3]) == (True, False, True)


@pytest.mark.parametrize("layer", [0, 3])
def test_running_out_of_memory_in_either_half_halves_the_micro_batch(engine, layer):
    expected = engine.final_states(SEQUENCES)

    def limited(_, args):
        if args[0].shape[:2].numel() > 64:
            raise torch.OutOfMemoryError

    split(engine)[layer].mlp.register_forward_pre_hook(limited)
    torch.testing.assert_close(within_memory([engine], lambda: engine.final_states(SEQUENCES)), expected)
    assert engine.batch_tokens == 64


def test_under_accelerates_hooks_the_positions_are_computed_where_a_pass_begins(engine):
    expected, body = engine.final_states(SEQUENCES), engine.model.model
    parts = ["embed_tokens", *(f"layers.{nth}" for nth in range(4)), "norm", "rotary_emb"]
    dispatch_model(engine.model, {f"model.{name}": "cpu" for name in parts} | {"lm_head": "cpu"}, force_hooks=True)
    assert hasattr(body.rotary_emb, "_hf_hook")
    loading._positions_on(engine.device, engine.model)
    split(engine)
    assert not hasattr(body.rotary_emb, "_hf_hook")
    assert torch.equal(engine.final_states(SEQUENCES), expected)
