"""AWQ and GPTQ checkpoints, packed here by hand. It runs wherever gptqmodel imports."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rankstack.backbones.runtime import Runtime
from tests.support.building import disturb, make_batch, make_head, shard_of, step_gradients
from tests.support.tiny import save_tiny

GROUP, SCALE = 128, 2**-7
CONFIGS = {"gptq": {"sym": True, "desc_act": False}, "awq": {"zero_point": True, "version": "gemm"}}


def packed(nibbles, order=range(8)):
    """Each run of eight values along the last axis, as one int32."""
    runs = nibbles.reshape(len(nibbles), -1, 8)[..., list(order)].astype(np.uint32)
    return torch.from_numpy((runs << 4 * np.arange(8, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32))


def save_twins(method, folder):
    """A 4-bit checkpoint, and a float one with exactly the same weights."""
    plain, small = (folder / name for name in ("plain", "small"))
    for path in (plain, small):
        save_tiny("qwen2", path, hidden_size=256, intermediate_size=256, initializer_range=0.02)
    weights, quantized = load_file(plain / "model.safetensors"), {}
    for name, weight in weights.items():
        if not name.endswith("_proj.weight"):
            quantized[name] = weight.half()
            continue
        levels = (weight / SCALE).round().clamp(-8, 7)
        weights[name], nibbles = levels * SCALE, (levels + 8).numpy()
        groups = (weight.shape[1] // GROUP, weight.shape[0])
        if method == "gptq":
            own = {"qweight": packed(nibbles).T, "qzeros": packed(np.full(groups, 7))}
            own["g_idx"] = torch.arange(weight.shape[1], dtype=torch.int32) // GROUP
        else:
            own = {"qweight": packed(nibbles.T, (0, 2, 4, 6, 1, 3, 5, 7)), "qzeros": packed(np.full(groups, 8))}
        own["scales"] = torch.full(groups, SCALE).half()
        quantized |= {name.replace("weight", part): tensor.contiguous() for part, tensor in own.items()}
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    save_file(quantized, small / "model.safetensors", {"format": "pt"})
    config = json.loads((small / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": GROUP} | CONFIGS[method]
    (small / "config.json").write_text(json.dumps(config))
    return str(plain), str(small)


@pytest.mark.slow
@pytest.mark.skipif(find_spec("gptqmodel") is None, reason="gptqmodel is not installed")
@pytest.mark.parametrize("method", CONFIGS)
def test_a_prequantized_model_scores_and_trains_as_its_float_twin_does(method, planted, tmp_path):
    shard, runtime, found = shard_of("eedi", planted["eedi"], 3), Runtime(precision="fp32"), []
    for model in save_twins(method, tmp_path):
        settings = {"runtime": runtime, "backbone": {"model": model, "lora": {}}}
        if not found:
            (tmp_path / "adapter").mkdir()
            disturb(make_head("pairwise", "eedi", shard, **settings)).save(tmp_path / "adapter")
        head = make_head("pairwise", "eedi", shard, start=tmp_path / "adapter", **settings)
        batch = make_batch(head, shard)
        with torch.no_grad():  # first, as when the metric is logged in the middle of training
            scores = torch.tensor(head.eval().rescore(shard, batch.slates).pairs["score"].to_numpy())
        gradients = step_gradients(head.train(), batch)[1]
        found.append((scores, torch.cat([gradients[name].flatten() for name in sorted(gradients)])))
        assert (
            sum("lora" in name for name, _ in make_head("pairwise", "eedi", shard, **settings).named_parameters()) == 28
        )
    for expected, actual in zip(*found, strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()
