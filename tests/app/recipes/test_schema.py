import pytest

import rankstack
from rankstack import UserError
from rankstack.recipes.schema import Recipe


def test_profile_parent_recipe_and_overrides_apply_in_that_order(tmp_path):
    (tmp_path / "base.yaml").write_text(
        "extends: eedi/demo\nseed: 1\nruntime: {batch_tokens: 99}\nstages: {fusion: null}"
    )
    (tmp_path / "mine.yaml").write_bytes(
        "\ufeffextends: base.yaml\r\nseed: 2\r\nstages: {recall: {train: {rate: 1e-5}}}".encode()
    )
    recipe = Recipe.load("mine.yaml", ["vars.encoder=other", "data=007"], {"split": {"folds": 4}})
    assert (recipe.seed, recipe.runtime.precision, recipe.runtime.batch_tokens) == (2, "fp32", 99)
    assert Recipe.load("mine.yaml", ["profile=gpu"]).runtime.batch_tokens == 16384
    assert (recipe.split.folds, recipe.split.holdout, recipe.data) == (4, True, tmp_path / "007")
    assert list(recipe.stages) == ["lexical", "recall", "rerank"]
    recall = recipe.stages["recall"]
    assert (recall.backbone.model, recall.train.rate, recall.train.epochs) == ("other", 1e-5, 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ouput=x", "unknown setting 'ouput'. Did you mean 'output'"),
        ("stages.recall.train.epoch=2", r"stages\.recall\.train\.epoch: .* Did you mean 'epochs'"),
        ("stages.rerenk.depth=5", "unknown stage 'rerenk'. Did you mean 'rerank'"),
        ("stages.recall.kind=two_towers", "Did you mean 'two_tower'"),
        ("stages.recall.train.epochs=many", r"stages\.recall\.train\.epochs: should be a valid number"),
        ("stages.rerank.depth=0", "should be greater than 0"),
        ("stages.recall.pooling=men", "should be 'auto', 'mean'"),
        ("stages.rerank.input=recal", "stages.rerank: unknown stage 'recal'. Did you mean 'recall'"),
        ("stages.rerank.input=fusion", "cycle: (rerank → fusion → rerank|fusion → rerank → fusion)"),
        ("stages.recall.query='{qestion}'", "Did you mean 'question'"),
        ("stages.recall.train.data=[trian]", "Did you mean 'train'"),
        ("stages.recall.folds=[7]", "numbered from 0 to 2"),
        ("stages.recall.folds=[1]", "no fold in common"),
        ("stages.rerank.init_from=recall", "same backbone.model"),
        ("stages.fusion.target=position", "needs a task with ordered pools"),
        ("task.group=question", "Did you mean 'group_by'"),
        ("task=eddi", "Did you mean 'eedi'"),
        ("profile=t4", "unknown profile 't4'"),
        ("vars.encodr=x", "Did you mean 'encoder'"),
        ("seed=${nope}", "nope"),
        ("until=fuson", "Did you mean 'fusion'"),
        ("split.folds=17", "16 groups, too few for 17 folds"),
        ("data=nowhere", "doesn't exist"),
        ("seed", "expected key=value"),
    ],
)
def test_mistakes_are_refused_before_any_weights_load(override, message, tiny, monkeypatch):
    monkeypatch.delattr("rankstack.backbones.engines.transformers.load_model")
    for command in (rankstack.plan, rankstack.run):
        with pytest.raises(UserError, match=message):
            command("eedi/demo", f"vars.encoder={tiny['bert']}", f"vars.cross_encoder={tiny['mpnet']}", override)


def test_bad_recipe_files_are_named(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: b.yaml")
    (tmp_path / "b.yaml").write_text("extends: a.yaml")
    (tmp_path / "c.yaml").write_text("seed: 1\nstages: [\n")
    for name, message in {
        "a.yaml": "cycle",
        "c.yaml": "line 3: broken YAML",
        "eedi/dmeo": "Did you mean 'eedi/demo'",
    }.items():
        with pytest.raises(UserError, match=message):
            Recipe.load(name)


def test_a_missing_model_stops_a_run_before_it_trains_and_is_listed_by_plan(recipe, cascade, tmp_path):
    path, missing = recipe(cascade), f"stages.rerank.backbone.model={tmp_path / 'absent'}"
    with pytest.raises(UserError, match=r"stages\.rerank: the model .* is neither"):
        rankstack.run(path, missing)
    assert not (tmp_path / "cache").exists()
    assert "is neither" in str(rankstack.plan(path, missing))
