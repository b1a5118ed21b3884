import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from rankstack.backbones import throughput
from rankstack.backbones.adapters import new_adapter
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.memory import Shape, adapter_rank
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.throughput import Passes, Throughput, Work
from tests.support.tiny import save_tiny

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}


@pytest.mark.parametrize(
    ("kind", "changes", "lora"), [("bert", {}, None), ("qwen2", {}, {"rank": 4}), ("qwen3_moe", EXPERTS, None)]
)
def test_operations_are_those_that_torch_counts(tmp_path, monkeypatch, kind, changes, lora):
    monkeypatch.setattr(throughput, "ATTENTION_EFFICIENCY", 1)
    folder = save_tiny(kind, tmp_path, num_hidden_layers=8, **changes)
    checkpoint = Checkpoint(BackboneConfig(model=folder, lora=lora))
    model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    model = new_adapter(model, checkpoint.config.lora) if lora else model
    with FlopCounterMode(display=False) as forward:
        states = model(input_ids=torch.randint(50, (4, 32))).last_hidden_state
    with FlopCounterMode(display=False) as backward:
        states.sum().backward()

    one_a_second = Throughput(Shape(checkpoint), Runtime(tflops=1e-12), rank=adapter_rank(checkpoint))
    passes = Passes(1, 4 * 32, 4 * 32**2)
    assert one_a_second.seconds(Work(forward=passes)) == pytest.approx(forward.get_total_flops(), rel=0.03)
    assert one_a_second.seconds(Work(backward=passes)) == pytest.approx(backward.get_total_flops(), rel=0.05)
