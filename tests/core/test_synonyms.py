import re

import pytest

from rankstack import UserError
from rankstack.core.synonyms import SYNONYMS
from rankstack.recipes.schema import Recipe

STAGES = {
    "recall": {"kind": "two_tower", "backbone": {"model": "m"}},
    "fusion": {"kind": "gbdt", "inputs": ["recall"]},
    "guess": {"kind": "reason", "prompt": "", "api": {"model": "m"}},
}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("stages.recall.train.learning_rate", "stages.recall.train.rate"),
        ("stages.recall.lr", "stages.recall.train.rate"),
        ("stages.recall.train.max_seq_length", "stages.recall.backbone.max_tokens"),
        ("stages.recall.train.gradient_accumulation_steps", "stages.recall.train.batch_size"),
        ("stages.recall.backbone.lora.r", "stages.recall.backbone.lora.rank"),
        ("stages.recall.backbone.lora_dropout", "stages.recall.backbone.lora.dropout"),
        ("stages.recall.train.gradient_checkpointing", "stages.recall.backbone.gradient_checkpointing"),
        ("stages.recall.weight_decay", "stages.recall.train.weight_decay"),
        ("stages.recall.train.bf16", "runtime.precision"),
        ("stages.fusion.n_estimators", "stages.fusion.lightgbm.rounds"),
        ("stages.fusion.catboost.learning_rate", "stages.fusion.catboost.rate"),
        ("stages.guess.reasoning_effort", "stages.guess.api.reasoning_effort"),
        ("runtime.report_to", "runtime.trackers"),
        ("runtime.warmup_ratio", "stages.NAME.train.warmup"),
        ("num_train_epochs", "stages.NAME.train.epochs"),
        ("output_dir", "'output'"),
    ],
)
def test_another_librarys_name_or_the_wrong_section_points_to_the_right_key(recipe, given, meant):
    with pytest.raises(UserError, match=rf"Did you mean .*{re.escape(meant)}\?"):
        Recipe.load(recipe(STAGES), [f"{given}=1"])


def test_every_key_that_is_pointed_to_exists(recipe):
    more = ["stages.recall.backbone.lora.rank=1", "stages.fusion.catboost.depth=1"]
    values = Recipe.load(recipe(STAGES), more).values()

    def has(section, key):
        name, _, rest = key.partition(".")
        return name in (section or ()) and (not rest or has(section[name], rest))

    for synonym in SYNONYMS.values():
        roots = values["stages"].values() if synonym.is_of_a_stage else [values]
        assert all(any(has(root, key) for root in roots) for key in synonym.keys), synonym
