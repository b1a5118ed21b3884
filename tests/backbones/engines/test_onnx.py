import numpy as np
import pandas as pd
import pytest

import rankstack
from rankstack import UserError
from tests.support.building import CPU, disturb, make_head, scores, shard_of
from tests.support.tiny import save_tiny


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model", "lora"),
    [
        ("two_tower", "mpnet", None),
        ("pairwise", "bert", {}),
        ("pairwise", "deberta-v2", None),
        ("context", "bert", None),
    ],
)
def test_int8_scores_are_near_float32s_in_batches_of_any_shape(planted, tmp_path, kind, model, lora):
    shard = shard_of("eedi", planted["eedi"])
    backbone = {"model": save_tiny(model, tmp_path / "base", initializer_range=0.2), "lora": lora}
    (saved := tmp_path / "tuned").mkdir()
    disturb(make_head(kind, "eedi", shard, backbone=backbone)).save(saved)
    exact = scores(make_head(kind, "eedi", None, saved, backbone=backbone), shard, depth=5)
    for settings in ({"batch_tokens": 1}, {"precision": "bf16"}):
        head = make_head(
            kind, "eedi", None, saved, CPU.model_copy(update=settings), backbone=backbone | {"engine": "int8"}
        )
        assert 1e-4 < np.std(scores(head, shard, depth=5) - exact) / np.std(exact) < 0.2


@pytest.mark.slow
def test_a_run_that_scores_in_int8_trains_as_any_other_and_its_bundle_asks_for_the_extra(
    run, cascade, planted, trained_on
):
    stages = {"recall": cascade["recall"]}
    exact, models = run(stages, "output=exact"), len(trained_on)
    rounded = run(stages, "stages.recall.backbone.engine=int8")
    assert len(trained_on) == models
    ours, reference = (each.metrics["stages"]["recall"]["loss"] for each in (rounded, exact))
    assert 0 < abs(ours - reference) < 0.02
    bundle = rankstack.export(rounded, "bundle", download_wheels=False)
    assert "\nonnxruntime>=" in (bundle.folder / "wheels" / "requirements.txt").read_text()
    assert rankstack.predict(bundle, data=planted["eedi"]).submission.equals(pd.read_csv(rounded.submission))


def test_int8_refuses_a_causal_model(tiny):
    with pytest.raises(UserError, match="encoders only"):
        make_head("pairwise", "eedi", backbone={"model": tiny["qwen2"], "engine": "int8"})
