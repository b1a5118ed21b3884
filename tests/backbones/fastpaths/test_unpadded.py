import numpy as np
import pytest
import torch

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.engines import load_engine
from rankstack.backbones.runtime import Runtime
from rankstack.backbones.tokenizer import Tokenizer, Tokens
from tests.support.building import assert_same_step, gradients
from tests.support.simulated_gpu import simulated_gpu
from tests.support.tiny import save_tiny

# Texts reach past ModernBERT's window and DeBERTa's buckets, and weights are large enough for attention to matter.
MODELS = {
    "bert": ("bert", {}),
    "mpnet": ("mpnet", {}),
    "modernbert": ("modernbert", {"local_attention": 8}),
    "deberta": ("deberta-v2", {}),
    "deberta-v3": ("deberta-v2", {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_buckets": 256}),
}
LENGTHS = (70, 66, 41, 12, 11, 3, 1)


def step(folder, output, embeds=False, **runtime):
    """The sum of a random function of the outputs, and its gradients."""
    checkpoint = Checkpoint(BackboneConfig(model=folder))
    torch.manual_seed(0)
    engine = load_engine(checkpoint, Tokenizer(checkpoint), output, Runtime(device="cpu", **runtime), True).train()
    assert engine._unpadded == runtime.get("fast_paths", True)
    rng = np.random.default_rng(0)
    texts = [Tokens(rng.integers(5, 60, length).tolist()) for length in LENGTHS]

    def read(outputs, mask, _):
        return (outputs[0].float().sin() * mask[..., None]).sum(1) if outputs[0].ndim == 3 else outputs[0]

    def from_embeddings(input_ids, **inputs):
        return engine.model(inputs_embeds=engine.model.get_input_embeddings()(input_ids), **inputs)

    return gradients(engine, [lambda: engine.run(texts, read, from_embeddings if embeds else None).sin().mean()])


def saved(name, folder):
    kind, changes = MODELS[name]
    return save_tiny(kind, folder, initializer_range=0.2, **changes)


@pytest.mark.parametrize(
    ("output", "embeds"), [("token_states", False), ("token_states", True), ("class_logits", False)]
)
@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_equal_the_padded_models(tmp_path, name, output, embeds):
    folder = saved(name, tmp_path)
    assert_same_step(step(folder, output, embeds), step(folder, output, embeds, fast_paths=False))


@pytest.mark.parametrize("on_a_gpu", [False, True])
@pytest.mark.parametrize("name", ["mpnet", "modernbert", "deberta-v3"])
def test_so_they_do_in_bf16(tmp_path, name, on_a_gpu):
    def gradient(**runtime):
        found = step(folder, "token_states", precision="bf16", **runtime)[1]
        return torch.cat([each.flatten() for each in found.values()]).cpu()

    folder = saved(name, tmp_path)
    expected = gradient(fast_paths=False)
    with simulated_gpu() if on_a_gpu else torch.enable_grad():
        found = gradient()
    assert torch.cosine_similarity(found, expected, dim=0) > 0.99


def test_a_deberta_with_a_convolution_stays_padded(tmp_path):
    checkpoint = Checkpoint(BackboneConfig(model=save_tiny("deberta-v2", tmp_path, conv_kernel_size=3)))
    assert not load_engine(checkpoint, Tokenizer(checkpoint), "token_states", Runtime(device="cpu"), False)._unpadded
