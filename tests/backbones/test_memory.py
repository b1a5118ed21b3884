import pytest
import torch

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.engines.transformers import Transformer
from rankstack.backbones.memory import Shape, place
from rankstack.backbones.runtime import GIB, Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from tests.support.shapes import stand_in
from tests.support.tiny import qwen_shape, save_tiny


@pytest.mark.parametrize(("size", "billions"), [(0.5, 0.494), (7, 7.62), (32, 32.76), (72, 72.7)])
def test_weights_are_counted_from_the_config_alone(tmp_path, size, billions):
    model = save_tiny("qwen2", tmp_path, weights=None, **qwen_shape(size))
    assert Shape(Checkpoint(BackboneConfig(model=model))).parameters == pytest.approx(billions * 1e9, rel=2e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("kind", "lora"), [("qwen2", None), ("qwen2", {"rank": 2}), ("mpnet", None)])
def test_the_estimate_is_near_what_the_backward_pass_keeps(tmp_path, kind, lora, precision):
    folder = save_tiny(kind, tmp_path, hidden_size=128, intermediate_size=512, num_hidden_layers=4)
    checkpoint, runtime = (
        Checkpoint(BackboneConfig(model=folder, lora=lora, max_tokens=64)),
        Runtime(device="cpu", precision=precision),
    )
    backbone, kept = Transformer(checkpoint, Tokenizer(checkpoint), "token_states", runtime, trainable=True), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        backbone.run([Tokens([9] * 64)] * 64, lambda output, *_: output.last_hidden_state[:, 0])
    shape = Shape(checkpoint)
    assert shape.layer_bytes(runtime.dtype.itemsize) * 4 * 4096 == pytest.approx(sum(kept.values()), rel=0.3)
    if lora:
        assert shape.trained == sum(weight.numel() for weight in backbone.parameters() if weight.requires_grad)


def test_a_mixture_of_experts_holds_them_all_and_computes_a_few(tmp_path):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes |= {"head_dim": 128, "vocab_size": 151936, "intermediate_size": 6144, "tie_word_embeddings": False}
    sizes |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}  # Qwen3-30B-A3B
    shape = Shape(Checkpoint(BackboneConfig(model=save_tiny("qwen3_moe", tmp_path, weights=None, **sizes))))
    assert shape.parameters == pytest.approx(30.5e9, rel=0.01)
    assert shape.parameters - shape.experts + shape.active_experts == pytest.approx(3.3e9, rel=0.02)
    assert shape.weight_bytes(2, "gptq") < 17 * GIB < 54 * GIB < shape.weight_bytes(2, "nf4")


def test_nf4_leaves_experts_as_they_are(tmp_path):
    sizes = {"hidden_size": 128, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    checkpoint = Checkpoint(BackboneConfig(model=save_tiny("qwen3_moe", tmp_path, **sizes), quantize="nf4"))
    model = Transformer(checkpoint, Tokenizer(checkpoint), "token_logits", Runtime(device="cpu"), False).model
    assert Shape(checkpoint).weight_bytes(4, "nf4") == pytest.approx(model.get_memory_footprint(), rel=0.02)


def test_vllm_sets_aside_a_padded_rank_a_cache_and_a_tenth(tmp_path):
    model = stand_in("Qwen/Qwen2.5-32B-Instruct-AWQ", tmp_path)
    t4s = Runtime(device="cuda", precision="fp16", processes=2, gpu_memory=14.5)

    def gib(averaged=1, folder=None, **settings):
        checkpoint = Checkpoint(BackboneConfig(model=model, engine="vllm", **settings), folder)
        return place(checkpoint, t4s, averaged).gpu_bytes / GIB

    assert gib() < 14.5 < gib(5, lora={"rank": 32}) == gib(lora={"rank": 256})
    assert gib(lora={"rank": 256}) - gib() == pytest.approx(2.55, abs=0.01)
    assert gib() - gib(max_tokens=4096) == pytest.approx(0.5)  # 256 KiB a token, over two GPUs
    assert gib() - gib(vllm={"gpu_memory_utilization": 1}) == pytest.approx(1.45)
    (tmp_path / "adapter_config.json").write_text('{"r": 160}')
    assert gib(folder=tmp_path, lora={"rank": 32}) == gib(5, lora={"rank": 32})
