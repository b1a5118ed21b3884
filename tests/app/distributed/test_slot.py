import pandas as pd
import pytest

import rankstack
from rankstack.backbones.engines import loading
from rankstack.backbones.engines.spare import Spare, spare
from rankstack.distributed.replicas import Replicas
from rankstack.pipeline.score import Scoring
from tests.support.planted import write_eedi
from tests.support.tiny import save_tiny


@pytest.fixture
def loads(monkeypatch):
    """Each model whose weights are read."""
    models, real = [], loading._load

    def spy(*arguments):
        models.append((loaded := real(*arguments))[0])
        return loaded

    monkeypatch.setattr(loading, "_load", spy)
    return models


@pytest.fixture
def predict(planted, monkeypatch):
    """Gives every stage's scores."""

    def scores(folder, *overrides, data=planted["eedi"]):
        kept, real = {}, Scoring.outputs

        def spy(self, name, *rest):
            kept[name] = (read := real(self, name, *rest))(0)
            return read

        with monkeypatch.context() as patch:
            patch.setattr(Scoring, "outputs", spy)
            rankstack.predict(folder, *overrides, data=data, output="out.csv")
        return pd.concat({name: each.pairs for name, each in kept.items()})

    return scores


def cascade_on(model, **backbone):
    def tuned(rank, **lora):
        return {
            "backbone": {"model": model, "lora": {"rank": rank, **lora}, **backbone},
            "train": {"rate": 1e-2, "evals": 0},
        }

    return {
        "recall": {"kind": "two_tower", **tuned(4)},
        "pairs": {"kind": "pairwise", "input": "recall", "train_depth": 3, **tuned(2, targets=["v_proj"])},
        "frozen": {"kind": "pairwise", "input": "pairs", "train_depth": 3, **tuned(1), "train": None},
        "lists": {"kind": "listwise", "input": "frozen", "train_depth": 3, "options": 3, **tuned(8)},
    }


@pytest.mark.parametrize(("backbone", "overrides"), [({}, ["runtime.precision=bf16"]), ({"quantize": "nf4"}, [])])
def test_stages_on_one_base_load_it_once_and_score_as_if_each_had(
    run, predict, loads, tmp_path, monkeypatch, backbone, overrides
):
    model = save_tiny("qwen2", tmp_path / "model", hidden_size=64, intermediate_size=64)
    folder = run(cascade_on(model, **backbone), "submit=lists", "limit=12").folder
    loads.clear()
    swapped = predict(folder, *overrides)
    (base,) = loads
    assert not any(weight.numel() for weight in base.parameters())
    assert spare.take(None) is None

    monkeypatch.setattr(Spare, "wanted", lambda _: monkeypatch.context())
    pd.testing.assert_frame_equal(predict(folder, *overrides), swapped, check_exact=True)
    assert len(loads) == 1 + 4


def test_a_base_that_an_adapter_was_merged_into_or_another_model_is_not_taken(run, predict, loads, tiny):
    stages = cascade_on(tiny["qwen2"])
    stages["lists"]["backbone"]["model"] = tiny["llama"]
    folder = run(stages, "submit=lists", "limit=12").folder
    loads.clear()
    predict(folder)
    assert [each.config.model_type for each in loads] == ["qwen2", "qwen2", "qwen2", "llama"]


@pytest.mark.slow
def test_replicas_share_a_catalogues_encoding_and_swap_adapters(run, predict, tiny, tmp_path, monkeypatch):
    stages = cascade_on(tiny["qwen2"])
    folder, answers, real = run(stages, "submit=pairs", "until=pairs", "limit=12").folder, [], Replicas._use

    def spy(self, method, arguments):
        answers.append((method, real(self, method, arguments)))
        return answers[-1][1]

    monkeypatch.setattr(Replicas, "_use", spy)
    data = write_eedi(tmp_path / "data", items=36)  # six more than the run has vectors of
    one, two = (predict(folder, "runtime.fast_paths=false", f"runtime.processes={n}", data=data) for n in (1, 2))
    pd.testing.assert_frame_equal(two, one, atol=1e-4)
    shares = [len(work[0]) for method, works in answers if method == "catalogue_work" for work in works if work]
    assert len(shares) == 2
    assert sum(shares) == 6
