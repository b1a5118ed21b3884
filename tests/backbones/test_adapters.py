import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from rankstack import UserError
from rankstack.backbones.adapters import average_checkpoints
from rankstack.stages.common.shortlist import slates_of
from tests.support.building import disturb, make_head, shard_of


def scores(head, shard):
    with torch.no_grad():
        return torch.tensor(
            head.eval().rescore(shard, slates_of(shard.inputs["earlier"].top(3).pairs)).pairs["score"].to_numpy()
        )


def weights_with(model, adapter):
    return (
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), adapter)
        .merge_and_unload()
        .state_dict()
    )


def saved_adapters(folder, count, **settings):
    heads = []
    for fold in range(count):
        heads.append(head := make_head("pairwise", "eedi", **settings))
        torch.manual_seed(fold)
        for weight in filter(lambda weight: weight.requires_grad, head.parameters()):
            torch.nn.init.normal_(weight, std=0.1)
        (folder / str(fold)).mkdir()
        head.save(folder / str(fold))
    return heads, [folder / str(fold) for fold in range(count)]


def test_the_averaged_adapters_update_is_the_mean_of_the_folds_updates(tiny, planted, tmp_path):
    backbone = {"model": tiny["qwen2"], "lora": {"rank": 4}}
    _, folders = saved_adapters(tmp_path, 5, shard=shard_of("eedi", planted["eedi"]), backbone=backbone)
    average_checkpoints(folders, tmp_path / "mean")
    folds = [weights_with(tiny["qwen2"], folder) for folder in folders]
    name = "model.layers.0.mlp.up_proj.weight"
    assert not torch.allclose(folds[0][name], folds[1][name])
    expected = {name: torch.stack([fold[name] for fold in folds]).mean(0) for name in folds[0]}
    torch.testing.assert_close(weights_with(tiny["qwen2"], tmp_path / "mean"), expected, atol=1e-6, rtol=0)


def test_heads_are_averaged_too(tiny, planted, tmp_path):
    settings = {"backbone": {"model": tiny["qwen2"], "lora": {}}, "readout": "scalar"}
    heads, folders = saved_adapters(tmp_path, 2, shard=shard_of("eedi", planted["eedi"]), **settings)
    average_checkpoints(folders, tmp_path / "mean")
    mean = make_head("pairwise", "eedi", start=tmp_path / "mean", **settings)
    torch.testing.assert_close(mean.scalar.weight, (heads[0].scalar.weight + heads[1].scalar.weight) / 2)


@pytest.mark.parametrize(
    ("kind", "quantize", "readout"),
    [
        ("deberta-v2", None, "answers"),
        ("bert", None, "auto"),
        ("qwen2", None, "scalar"),
        ("qwen2", "nf4", "answers"),
    ],
)
def test_a_reloaded_adapter_keeps_its_head_and_its_update(tiny, planted, tmp_path, kind, quantize, readout):
    shard = shard_of("eedi", planted["eedi"])
    settings = {"backbone": {"model": tiny[kind], "lora": {}, "quantize": quantize}, "readout": readout}
    head = disturb(make_head("pairwise", "eedi", shard, **settings))
    for weight in head.backbone._new.values():
        torch.nn.init.normal_(weight, std=0.3)
    head.save(tmp_path)
    expected = scores(head, shard)
    assert expected.std() > 1e-4
    torch.testing.assert_close(
        scores(make_head("pairwise", "eedi", start=tmp_path, **settings), shard), expected, atol=1e-5, rtol=1e-4
    )


def test_someone_elses_adapter_serves_as_an_embedder(tiny, planted, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny["qwen2"]), config)
    theirs.save_pretrained(tmp_path)
    ours = make_head("two_tower", "eedi", start=tmp_path, backbone={"model": tiny["qwen2"]})
    torch.testing.assert_close(ours.embedder.backbone.model.state_dict(), theirs.merge_and_unload().model.state_dict())
    with pytest.raises(UserError, match="no layer of this adapter matches"):
        make_head("two_tower", "eedi", start=tmp_path, backbone={"model": tiny["bert"]})


def test_a_random_head_never_scores(tiny):
    with pytest.raises(UserError, match="has to train"):
        make_head("pairwise", "eedi", backbone={"model": tiny["bert"]})
