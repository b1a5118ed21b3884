"""A multi-vector checkpoint scores as in sentence-transformers, both as it comes and as it is saved."""

import json
import string
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rankstack import UserError
from rankstack.core.shard import Shard
from rankstack.heads.base import Slate
from tests.support.building import catalogue_set, disturb, make_head
from tests.support.tiny import save_tiny

pytest.importorskip("sentence_transformers.multi_vector_encoder")
from sentence_transformers import MultiVectorEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from sentence_transformers.sentence_transformer.modules import Pooling

QUERIES = ["baba, koko?", "dada riry sisy tity gaga " * 3]
ITEMS = ["gaga", "koko mumu, baba. " * 6, "tity, 12!"]
DATA = catalogue_set(QUERIES, ITEMS, [(0, 0)])
TOKENS = "token_embeddings"


def head_of(model, start=None, trains=False, backbone=None, **settings):
    backbone = {"model": str(model)} | (backbone or {})
    settings |= {"backbone": backbone, "query": "{text}", "item": "{name}", "temperature": 1}
    return make_head("late_interaction", "retrieval", Shard(DATA) if trains else None, start, **settings).eval()


@torch.no_grad()
def table(head):
    queries, items = (DATA.table(side).sort_values("id").index.to_numpy() for side in ("query", "item"))
    slates = [Slate(query, items, np.ones(len(items))) for query in queries]
    return head.rescore(Shard(DATA), slates).pairs["score"].to_numpy().reshape(len(queries), -1)


def assert_as_in_the_library(head, folder):
    peer, ours = MultiVectorEncoder(str(folder)), table(head)
    theirs = peer.similarity(peer.encode_query(QUERIES, batch_size=1), peer.encode_document(ITEMS, batch_size=1))
    assert np.ptp(ours, axis=1).min() > 1e-3
    np.testing.assert_allclose(ours, theirs, atol=3e-5, rtol=1e-5)


def assert_saves_alike(head, model, **settings):
    (saved := Path("saved")).mkdir()
    head.save(saved)
    assert_as_in_the_library(head, saved)
    np.testing.assert_allclose(table(head_of(model, saved, **settings)), table(head), atol=3e-5)


def base(kind="bert"):
    return save_tiny(kind, Path("base").absolute(), initializer_range=0.2)


def change(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def native(kind="bert", transformer=None, mask=None, **model):
    modules = [
        Transformer(base(kind), **transformer or {}),
        Dense(32, 16, module_input_name=TOKENS, use_residual=True),
        MultiVectorMask(**mask or {}),
        Normalize(TOKENS),
    ]
    MultiVectorEncoder(modules=modules, **model).save("native", create_model_card=False)
    return Path("native").absolute()


def expansion(strategy, attend=False):
    return {"query_expansion": {"strategy": strategy, "length": 10, "attend": attend}}


@pytest.mark.parametrize(
    "settings",
    [
        {"transformer": {"query_length": 9, "document_length": 12}, "prompts": {"query": "kuku ", "document": "popo "}},
        {"transformer": expansion("fixed"), "mask": {"skiplist_words": [*string.punctuation, "no such token"]}},
        {"transformer": expansion("min", attend=True), "prompts": {"query": "[MASK] kuku "}},
        {"transformer": expansion("min") | {"query_length": 14}, "kind": "mpnet"},
        {"mask": {"skiplist_words": [","], "skiplist_tasks": ["query"]}, "similarity_fn_name": "meanmaxsim"},
        {"truncate_dim": 8, "kind": "deberta-v2"},
    ],
)
def test_a_sentence_transformers_checkpoint(settings):
    model = native(**settings)
    assert_as_in_the_library(head := head_of(model), model)
    assert_saves_alike(head, model)


@pytest.mark.parametrize(
    "saved",
    [
        {"model_type": "ColBERT", "query_length": 12, "document_length": 14, "similarity_fn_name": "MaxSim"},
        {"model_type": "ColBERT", "do_query_expansion": False, "skiplist_words": ["."], "prompts": {"query": "popo "}},
        {"attend_to_expansion_tokens": True},  # from before it had a model type
    ],
)
def test_a_pylate_checkpoint(saved):
    transformer = Transformer(base())
    transformer.tokenizer.add_tokens(["[Q] ", "[D] "])
    transformer.model.resize_token_embeddings(len(transformer.tokenizer), mean_resizing=False)
    SentenceTransformer(modules=[transformer, Dense(32, 8, False, None)]).save("pylate", create_model_card=False)
    model = Path("pylate").absolute()
    entries = json.loads((model / "modules.json").read_text())
    (model / "modules.json").write_text(json.dumps([entries[0], entries[1] | {"type": "pylate.models.Dense.Dense"}]))
    dense = {"in_features": 32, "out_features": 8, "bias": False, "activation_function": "torch.nn.Identity"}
    (model / "1_Dense/config.json").write_text(json.dumps(dense))
    (model / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 13, "do_lower_case": False}))
    prefixes = {"query_prefix": "[Q] ", "document_prefix": "[D] "}
    (model / "config_sentence_transformers.json").write_text(json.dumps(prefixes | saved))
    assert_as_in_the_library(head := head_of(model), model)
    assert_saves_alike(head, model)


def test_a_stanford_checkpoint():
    model = Path(base())
    weights = {f"bert.{name}": weight for name, weight in load_file(model / "model.safetensors").items()}
    save_file(weights | {"linear.weight": torch.randn(8, 32)}, model / "model.safetensors", {"format": "pt"})
    change(model / "config.json", architectures=["HF_ColBERT"])
    metadata = {"query_token_id": "##q", "doc_token_id": "##d", "query_maxlen": 12, "doc_maxlen": 14}
    (model / "artifact.metadata").write_text(json.dumps(metadata))
    assert_as_in_the_library(head := head_of(model), model)
    assert_saves_alike(head, model)
    (Path("saved") / "artifact.metadata").write_text("{}")
    (Path("saved") / "modules.json").unlink()
    with pytest.raises(UserError, match="lacks its projection"):
        head_of(Path("saved").absolute())


@pytest.mark.parametrize(("kind", "dimensions", "lora"), [("bert", None, None), ("bert", 8, {}), ("qwen2", 8, None)])
def test_a_plain_model_is_saved_for_the_library(kind, dimensions, lora):
    model = base(kind)
    head = disturb(head_of(model, trains=True, backbone={"lora": lora}, dimensions=dimensions))
    assert_saves_alike(head, model, dimensions=dimensions)


def test_an_embedder_keeps_its_prompts_and_length_and_loses_its_pooling():
    modules = [Transformer(base(), max_seq_length=12), Pooling(32), Dense(32, 8)]
    SentenceTransformer(modules=modules, prompts={"query": "kuku "}).save("embedder", create_model_card=False)
    modules = [modules[0], MultiVectorMask(), Normalize(TOKENS)]
    MultiVectorEncoder(modules=modules, prompts={"query": "kuku "}).save("expected", create_model_card=False)
    assert_as_in_the_library(head_of(Path("embedder").absolute()), "expected")


def test_max_tokens_lets_a_query_outgrow_a_fixed_expansion():
    model = native(transformer=expansion("fixed"))
    head = head_of(model, backbone={"max_tokens": 64})
    short, long = np.isclose(table(head), table(head_of(model)), atol=1e-5).all(1)
    assert short and not long
    assert_saves_alike(head, model)


@pytest.mark.parametrize(
    ("file", "values", "named"),
    [
        ("2_MultiVectorMask/config.json", {"keep_only_token_ids": [5]}, "keep_only_token_ids"),
        ("config_sentence_transformers.json", {"similarity_fn_name": "xtr"}, "xtr"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("sentence_bert_config.json", {"query_expansion": {"strategy": "min", "length": 4, "token": "no"}}, "no token"),
        ("tokenizer_config.json", {"padding_side": "left"}, "left padding"),
        ("1_Dense/config.json", {"module_output_name": "other"}, "module_output_name other"),
    ],
)
def test_an_unsupported_feature_is_named(file, values, named):
    model = native(transformer=expansion("fixed"))
    change(model / file, **values)
    with pytest.raises(UserError, match=named):
        head_of(model)


def test_dimensions_neither_scores_at_random_nor_replaces_a_projection():
    model = native()
    with pytest.raises(UserError, match="has 16 dimensions already"):
        head_of(model, trains=True, dimensions=8)
    with pytest.raises(UserError, match="has to train"):
        head_of(Path("base").absolute(), dimensions=8)
    assert isinstance(head_of(model, dimensions=16).encoder.backbone.model, transformers.BertModel)


@pytest.mark.slow
def test_int8_keeps_the_expansion_tokens():
    model = native(transformer=expansion("fixed"))
    np.testing.assert_allclose(table(head_of(model, backbone={"engine": "int8"})), table(head_of(model)), rtol=0.02)
