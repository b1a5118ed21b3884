import shutil

import pytest

import rankstack
from rankstack import UserError
from rankstack.artifacts.bundle import probes
from rankstack.backbones.engines.decoder import Decoder
from rankstack.core.scores import Scores
from tests.support.tiny import save_tiny


@pytest.fixture
def bundle(run, tiny):
    backbone = {"model": tiny["qwen2"]}
    tuned = {"backbone": backbone | {"lora": {"rank": 4}}, "train": {"rate": 3e-3, "evals": 0}}
    stages = {
        "note": {"kind": "reason", "backbone": backbone, "prompt": "{answer}", "max_new_tokens": 6},
        "recall": {"kind": "two_tower", **tuned},
        "rerank": {"kind": "pairwise", "input": "recall", "query": "{answer} {note}", "train_depth": 4, **tuned},
    }
    result = run(stages, "submit=rerank", "limit=24")
    return rankstack.export(result, "bundle", attach={tiny["qwen2"]: "someone/models"}, download_wheels=False).folder


def test_probes_pass_with_rounding_and_tell_a_wrong_model_or_a_broken_kernel(bundle, tiny, tmp_path, monkeypatch):
    def verify(*overrides, **models):
        models = dict.fromkeys(("note", "recall", "rerank"), tiny["qwen2"]) | models
        return rankstack.verify(bundle, *overrides, *(f"stages.{k}.backbone.model={v}" for k, v in models.items()))

    same = verify("stages.rerank.depth=1", "time_budget=9h")
    assert {name: each.value for name, each in same.stages.items()} == pytest.approx(
        {"note": 1, "recall": 1, "rerank": 1}
    )
    assert not verify("runtime.precision=fp16").failures

    other = save_tiny("qwen2", tmp_path / "other", initializer_range=0.5)
    wrong = verify(note=other, recall=other)
    assert wrong.failures == ["recall", "note"]  # the reranker reads what they made at export
    assert "Not as at export: recall, note." in str(wrong)

    real = Decoder.project
    monkeypatch.setattr(Decoder, "project", lambda self, states, ids=None: real(self, states * (not ids), ids))
    assert verify().failures == ["rerank"]
    with pytest.raises(UserError, match="stages"):
        rankstack.verify(bundle, "stages=3")


def test_a_pool_of_its_own_is_probed_whole_and_damaged_probes_are_named(run, cascade):
    bundle = rankstack.export(run(cascade, "until=rerank", task="ai4code"), "bundle", download_wheels=False).folder
    verification = rankstack.verify(bundle)
    assert (list(verification.stages), verification.failures) == (["recall", "rerank"], [])
    (bundle / "probes" / "items.parquet").write_bytes(b"")
    with pytest.raises(UserError, match=r"items\.parquet is damaged"):
        rankstack.verify(bundle)


def test_without_probes_or_data_the_notebook_checks_nothing(run, tiny, planted, tmp_path, capsys):
    data = shutil.copytree(planted["eedi"], tmp_path / "data")
    result = run({"frozen": {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": None}}, f"data={data}")
    bundles = [rankstack.export(result, "asked", download_wheels=False, save_probes=False).folder]
    shutil.rmtree(data)
    bundles.append(rankstack.export(result, "moved", download_wheels=False).folder)
    assert "gets no probes" in capsys.readouterr().err
    for bundle in bundles:
        assert "VERIFY = False" in (bundle / "notebook" / "submission.ipynb").read_text()
        with pytest.raises(UserError, match="has no probes"):
            rankstack.verify(bundle)


def test_the_correlation_ignores_a_querys_offset_and_not_other_items():
    def scores(values, items=(0, 1, 2)):
        return Scores.ranked([0, 0, 0, 1, 1, 1], [*items, *items], values, [1 / 3] * 6)

    saved = scores([1, 2, 3, 30, 20, 10])
    assert probes.correlation(saved, scores([6, 7, 8, 20, 10, 0])) == 1
    assert probes.correlation(saved, scores([3, 2, 1, 10, 20, 30])) == pytest.approx(-1)
    assert probes.correlation(saved, scores([0] * 6)) == 0
    assert probes.correlation(saved, scores([1, 2, 3, 30, 20, 10], items=(0, 4, 5))) == 0
