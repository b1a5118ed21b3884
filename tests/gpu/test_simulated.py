"""What can be checked of a GPU's paths without one."""

import numpy as np
import pytest
import torch

import rankstack
from rankstack.backbones.devices import to_device
from rankstack.backbones.fastpaths import unpadded
from rankstack.backbones.runtime import Runtime
from tests.support.building import disturb, make_batch, make_head, scores, shard_of, step_gradients, task
from tests.support.published import PUBLISHED, run_shrunk
from tests.support.simulated_gpu import GPU, simulated_gpu
from tests.support.step_counts import HEADS, count_step, settings_of


def test_the_simulation_raises_and_waits_where_cuda_does():
    with simulated_gpu() as counts:
        there = to_device([1.0, 2.0], GPU)
        assert (there * torch.tensor(2)).device == GPU
        assert counts["syncs"] == 0
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(2)
        with pytest.raises(TypeError, match=r"Tensor\.cpu"):
            there.numpy()
        waits = [there.cpu, there.tolist, there.sum().item, lambda: there[there > 1], lambda: there[torch.arange(2)]]
        for expected, wait in enumerate([*waits, lambda: torch.ones(2).to(GPU)], 1):
            wait()
            assert counts["syncs"] == expected


@pytest.mark.parametrize("name", ["eedi", "ai4code"])
@pytest.mark.parametrize("title", HEADS)
def test_a_head_learns_and_scores_there_as_on_a_cpu(tiny, planted, title, name):
    shard, (kind, settings) = shard_of(name, planted[name], 6), settings_of(title, tiny)

    def results():
        head = disturb(make_head(kind, name, shard, **settings)).eval()
        loss, _ = step_gradients(head, make_batch(head, shard))
        return np.r_[loss, np.sort(scores(head, shard, depth=4))]

    expected = results()
    with simulated_gpu():
        np.testing.assert_allclose(results(), expected, atol=1e-4)


@pytest.mark.parametrize("title", HEADS)
def test_a_step_seldom_waits_for_the_gpu_and_batches_its_notebooks(tiny, planted, title):
    data = task("ai4code").read_train(planted["ai4code"])
    pools = data.queries["pool"]
    one, ten = (
        count_step(*settings_of(title, tiny), data.select(pools.isin(pools.unique()[:count])), batch_tokens=16_384)
        for count in (1, 10)
    )
    assert max(one["syncs"], ten["syncs"]) <= 5
    assert ten["kernels"] < 2 * one["kernels"]


@pytest.mark.parametrize("kind", ["two_tower", "pairwise"])
def test_variable_length_attention_equals_padded_attention(tiny, planted, monkeypatch, kind):
    shard = shard_of("eedi", planted["eedi"])

    def step(**runtime):
        runtime = Runtime(device="cpu", precision="bf16", **runtime)
        head = make_head(kind, "eedi", shard, runtime=runtime, backbone={"model": tiny["bert"]})
        _, gradients = step_gradients(head, make_batch(head, shard))
        return torch.cat([each.flatten() for each in gradients.values()]).cpu(), scores(head, shard)

    expected = step(fast_paths=False)
    monkeypatch.setattr(unpadded, "Buckets", None)
    with simulated_gpu():
        found = step()
    assert torch.cosine_similarity(found[0], expected[0], dim=0) > 0.99
    np.testing.assert_allclose(found[1], expected[1], atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_full_size_recipe_trains_and_predicts_there(name, tiny):
    with simulated_gpu() as counts:
        result = run_shrunk(name, tiny)
        again = rankstack.predict(result.folder, data="data", cache="empty")
    assert counts["kernels"] > 1000
    assert again.path.read_text() == result.submission.read_text()
