import pytest
import torch

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.engines.transformers import Transformer
from rankstack.backbones.memory import Shape
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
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
