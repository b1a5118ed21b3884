"""Configs in the shapes of the published models, for estimates on a machine that can't fetch them."""

from pathlib import Path

import transformers

from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe
from tests.support.tiny import ENCODERS, qwen_shape, save_tiny

TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-large")
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}}
CAUSAL = {"dtype": "bfloat16", "max_position_embeddings": 32768}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
SHAPES = {
    **{f"Qwen/Qwen2.5-{size}B-Instruct": ("qwen2", qwen_shape(size) | CAUSAL) for size in (7, 14, 32, 72)},
    **{f"Qwen/Qwen2.5-{size}B-Instruct-AWQ": ("qwen2", qwen_shape(size) | CAUSAL | AWQ) for size in (32, 72)},
    "Salesforce/SFR-Embedding-2_R": (  # Mistral 7B
        "mistral",
        dict(zip(SIZES, (4096, 14336, 32, 32, 32000), strict=True)) | CAUSAL | {"num_key_value_heads": 8},
    ),
    "microsoft/deberta-v3-small": (
        "deberta-v2",
        dict(zip(SIZES, (768, 3072, 6, 12, 128100), strict=True)) | {"pooler_hidden_size": 768},
    ),
}


def stand_in(model, folder, tokenizers=None):
    """A folder with that model's config and no weights. `tokenizers` names a causal model's and an encoder's."""
    kind, shape = SHAPES[model]
    if not (folder := Path(folder, model)).exists():
        save_tiny(kind, folder, weights=None, **shape)
        if tokenizers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizers[kind in ENCODERS])
            tokenizer.model_max_length = shape.get("max_position_embeddings", 512)
            tokenizer.save_pretrained(folder)
    return str(folder)


def standing_in(recipe, folder, tokenizers=None):
    """Overrides that give each of the recipe's stages a stand-in, where there is one."""
    backbones = {name: getattr(stage, "backbone", None) for name, stage in Recipe.load(recipe).stages.items()}
    return [
        f"stages.{name}.backbone.model={stand_in(backbone.model, folder, tokenizers)}"
        for name, backbone in backbones.items()
        if backbone and backbone.model in SHAPES
    ]


def too_large_to_predict(recipe, plan):
    """The plan's warnings about stages that run on the test set."""
    jobs = tuple(f"scoring with {name} " for name in Graph(Recipe.load(recipe)).predictors)
    return [warning for warning in plan.too_large if warning.startswith(jobs)]
