"""`make test-gpu`. Without a GPU, whatever needs none is rehearsed on tiny models, so that it can't rot."""

import time
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.memory import CUDA_OVERHEAD, Shape, place, training_bytes
from rankstack.backbones.runtime import GIB, Runtime
from rankstack.stages.common.shortlist import slates_of
from rankstack.trainers.config import TrainConfig
from rankstack.trainers.loop import Trainer, TrainingPlan
from tests.support.building import disturb, make_batch, make_head, scores, shard_of
from tests.support.tiny import SHAPE, qwen_shape, save_tiny

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
T4_GIB = 14.5
BASE_ENCODER = {"hidden_size": 768, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 3072}
LONG_QUERY = "{question} {answer} " + "riry sisy tity " * 40  # about the length of a real question

pytestmark = pytest.mark.slow
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
needs_4_bits = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")


def built(kind, folder, shape):
    with torch.device(DEVICE):
        # From the usual small weights, a random model gives every text the same state, and so no gradient to compare.
        shape = shape if ON_GPU else SHAPE
        return save_tiny(kind, folder, torch.bfloat16, **shape | {"initializer_range": shape["hidden_size"] ** -0.5})


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    print(f"\nOn {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}, with torch {torch.__version__}")
    encoders = {kind: {"model": built(kind, tmp_path_factory.mktemp(kind), BASE_ENCODER)} for kind in ("bert", "mpnet")}
    return encoders | {"qwen2": {"model": built("qwen2", tmp_path_factory.mktemp("qwen"), qwen_shape(0.5)), "lora": {}}}


@pytest.fixture(scope="module")
def shard(planted):
    return shard_of("eedi", planted["eedi"], 144 if ON_GPU else 6)


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    runtime().free_memory()


@pytest.fixture
def t4():
    torch.cuda.set_per_process_memory_fraction(min((T4_GIB * GIB - CUDA_OVERHEAD) / runtime().gpu_bytes, 1))
    yield runtime("fp16", gpu_memory=T4_GIB, quantize_to_fit=True)
    torch.cuda.set_per_process_memory_fraction(1.0)


def runtime(precision="fp32", **settings):
    return Runtime(device=DEVICE, precision=precision, processes=1, **settings)


def step(head, shard, on, folder, negatives=3):
    """The loss and the gradient of eight queries, scaled in fp16 as training does."""
    trainer = Trainer(head.train(), TrainingPlan("check", [], None, 0), TrainConfig(), on, folder)
    batch = make_batch(head, shard, negatives, rows=np.arange(len(shard.data.queries))[:8])
    scale = 64 if on.precision == "fp16" else 1
    trainer.optimizer.zero_grad(set_to_none=False)
    loss = trainer.strategy.backward(trainer.strategy.losses(batch), lambda value: scale * value)
    return loss, torch.cat([each.grad.flatten() / scale for each in trainer.weights.values() if each.grad is not None])


def assert_close_step(ours, reference):
    assert ours[0] == pytest.approx(reference[0], rel=0.05)
    assert torch.cosine_similarity(ours[1].double(), reference[1].double(), 0, 1e-30) > 0.9


def assert_close_scores(ours, reference, share=0.25):
    """The error is a small share of what tells the scores apart."""
    assert np.std(ours - reference) < share * np.std(reference)


def timed(work):
    work()
    started = time.perf_counter()
    result = work()  # each ends by reading its result, which waits for the GPU
    return result, time.perf_counter() - started


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("kind", "model"),
    [
        *(("two_tower", model) for model in ("bert", "mpnet", "qwen2")),
        *(("pairwise", model) for model in ("bert", "qwen2")),
        ("listwise", "qwen2"),
        ("context", "bert"),
        ("grid", None),
        ("joint", "bert"),
    ],
)
def test_a_head_trains_and_scores_in_half_precision_as_in_float32(backbones, shard, tmp_path, kind, model, precision):
    settings = {"backbone": backbones[model]} if model else {}
    settings |= {"vector_dropout": 0, "transformer_dropout": 0} if kind == "joint" else {}
    disturb(make_head(kind, "eedi", shard, runtime=runtime(), **settings)).save(tmp_path)
    found = []
    for on in (runtime(precision), runtime()):
        training, scoring = (make_head(kind, "eedi", rows, tmp_path, on, **settings) for rows in (shard, None))
        found.append((step(training, shard, on, tmp_path), scores(scoring, shard)))
    assert_close_step(found[0][0], found[1][0])
    assert_close_scores(found[0][1], found[1][1])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_packed_equals_plain(backbones, shard, tmp_path, monkeypatch, precision):
    on = runtime(precision, batch_tokens=16384)
    head = disturb(make_head("pairwise", "eedi", shard, runtime=on, backbone=backbones["qwen2"], query=LONG_QUERY))
    prompts = head.sequences(shard.data, slates_of(shard.inputs["earlier"].top(25).pairs), training=False)
    tokens = [sum(len(each.ids) for slate in slates for each in slate) for slates in (prompts, prompts[:8])]
    found = {}
    for path in ("packed", "plain"):
        scored, scoring = timed(lambda: scores(head, shard))
        stepped, training = timed(lambda: step(head, shard, on, tmp_path, negatives=24))
        print(
            f"\n{path}, {precision}: scores {tokens[0] / scoring:,.0f} and trains {tokens[1] / training:,.0f} tokens/s"
        )
        found[path] = scored, stepped
        monkeypatch.setattr(head.backbone, "packs", lambda _: False)
    assert_close_scores(found["packed"][0], found["plain"][0])
    assert_close_step(found["packed"][1], found["plain"][1])


@needs_4_bits
def test_4_bit_weights_train_and_score(backbones, shard, tmp_path):
    on, small = runtime("bf16"), backbones["qwen2"] | {"quantize": "nf4"}
    ours, reference = (make_head("pairwise", "eedi", runtime=on, backbone=each) for each in (small, backbones["qwen2"]))
    assert np.corrcoef(scores(ours, shard), scores(reference, shard))[0, 1] > 0.5  # random weights quantise badly
    loss, gradient = step(make_head("pairwise", "eedi", shard, runtime=on, backbone=small), shard, on, tmp_path)
    assert np.isfinite(loss)
    assert 0 < gradient.norm() < np.inf


@needs_gpu
@pytest.mark.skipif(not find_spec("vllm"), reason="needs vllm")
def test_vllm_scores_as_transformers_does(backbones, shard, tmp_path):
    on, own = runtime("fp16"), backbones["qwen2"]
    disturb(make_head("pairwise", "eedi", shard, runtime=on, backbone=own)).save(tmp_path)
    served = own | {"engine": "vllm", "vllm": {"gpu_memory_utilization": 0.4, "enforce_eager": True}}
    with closing(make_head("pairwise", "eedi", None, tmp_path, on, backbone=served)) as head:
        ours = scores(head, shard)
    assert_close_scores(ours, scores(make_head("pairwise", "eedi", None, tmp_path, on, backbone=own), shard))


@needs_gpu
@pytest.mark.parametrize("recomputing", [False, True])
@pytest.mark.parametrize("lora", [{}, None])
def test_the_training_estimate_is_near_the_measured_peak(backbones, shard, tmp_path, lora, recomputing):
    on, backbone = runtime("bf16"), backbones["qwen2"] | {"lora": lora, "gradient_checkpointing": recomputing}
    torch.cuda.reset_peak_memory_stats()
    head = make_head("listwise", "eedi", shard, runtime=on, backbone=backbone, query=LONG_QUERY)
    steps = [np.arange(64)] * 2
    Trainer(
        head,
        TrainingPlan("check", steps, lambda rows, _: make_batch(head, shard, 24, rows), 0),
        TrainConfig(),
        on,
        tmp_path,
    ).train()
    estimate = training_bytes(Shape(Checkpoint(head.config.backbone)), on, recomputing) - CUDA_OVERHEAD
    measured = torch.cuda.max_memory_allocated()
    print(f"\nLoRA {lora is not None}, checkpointing {recomputing}: {estimate / GIB:.1f} GiB for {measured / GIB:.1f}")
    assert 0.85 < estimate / measured < 1.6


@needs_gpu
def test_on_a_t4_too_large_a_micro_batch_shrinks(backbones, shard, tmp_path, t4, capsys):
    on, backbone = t4.model_copy(update={"batch_tokens": 65536}), backbones["qwen2"] | {"gradient_checkpointing": False}
    head = make_head("listwise", "eedi", shard, runtime=on, backbone=backbone, query=LONG_QUERY)
    course = TrainingPlan("check", [np.arange(144)], lambda rows, _: make_batch(head, shard, 24, rows), 0)
    assert np.isfinite(Trainer(head, course, TrainConfig(), on, tmp_path).train()[0]["loss"])
    assert "out of memory: going on" in capsys.readouterr().err


@needs_gpu
@needs_4_bits
def test_on_a_t4_a_7b_model_goes_into_4_bits(shard, tmp_path, request):
    backbone = {"model": built("qwen2", tmp_path, qwen_shape(7))}
    runtime().free_memory()
    on = request.getfixturevalue("t4")
    torch.cuda.reset_peak_memory_stats()
    head = make_head("pairwise", "eedi", runtime=on, backbone=backbone, query=LONG_QUERY)
    placement = place(Checkpoint(head.config.backbone), on)
    assert placement.quantize
    assert np.isfinite(scores(head, shard)).all()
    assert 0.85 < (placement.gpu_bytes - CUDA_OVERHEAD) / torch.cuda.max_memory_allocated() < 1.6
