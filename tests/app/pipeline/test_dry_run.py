"""Holds the counted work to what real backbones are given."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from rankstack.backbones.engines.transformers import Transformer
from rankstack.pipeline import dry_run
from rankstack.pipeline.folds import Folds
from rankstack.pipeline.stand_ins import StandIns, stratified
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe
from tests.support.server import competent, serving

RERANKS = {"input": "words", "train_depth": 6}


@pytest.fixture
def stand_ins(recipe):
    def of(stages, task="eedi", groups=None):
        graph = Graph(Recipe.load(recipe({"words": {"kind": "lexical"}, **stages}, task)))
        data = graph.recipe.plugin.read_train(graph.recipe.data_path).labelled()
        return StandIns(Folds(graph), stratified(data, groups)[0] if groups else data, {})

    return of


@pytest.fixture
def tokens(monkeypatch):
    """How many reach a real model's first feed-forward block once it has loaded, by whether they get a gradient."""
    seen, real = {False: 0, True: 0}, Transformer.in_micro_batches

    def count(_, inputs):
        seen[torch.is_grad_enabled()] += inputs[0].shape[:-1].numel()

    def watched(self, lengths, forward):
        block = next(each for name, each in self.model.named_modules() if name.endswith((".mlp", ".intermediate")))
        with block.register_forward_pre_hook(count):
            return real(self, lengths, forward)

    monkeypatch.setattr(Transformer, "in_micro_batches", watched)
    return seen


@pytest.mark.parametrize(
    ("task", "model", "stage"),
    [
        ("eedi", "mpnet", {"kind": "two_tower"}),
        ("eedi", "qwen2", {"kind": "two_tower"}),
        ("eedi", "qwen2", {"kind": "pairwise", **RERANKS}),
        ("eedi", "qwen2", {"kind": "listwise", **RERANKS, "options": 4, "orders": 2}),
        ("eedi", "mpnet", {"kind": "late_interaction", **RERANKS}),
        ("ai4code", "bert", {"kind": "pairwise", **RERANKS}),
        ("ai4code", "modernbert", {"kind": "context", **RERANKS}),
        ("ai4code", "mpnet", {"kind": "joint", **RERANKS}),
    ],
)
def test_counted_tokens_are_those_that_a_real_backbone_computes(stand_ins, tiny, tokens, tmp_path, task, model, stage):
    settings = stage | {"backbone": {"model": tiny[model]}, "train": {"epochs": 2, "evals": 0}}
    rows = stand_ins({"counted": settings}, task, groups=12)
    counted, stage, runtime = dry_run.count("counted", rows), rows.graph.stages["counted"], rows.graph.recipe.runtime
    assert tokens == {False: 0, True: 0}

    (folder := tmp_path / "model").mkdir()
    stage.fit(rows.job("counted", rows.training_rows("counted"), runtime, tmp_path), folder)
    assert counted.training.backward.tokens == pytest.approx(tokens[True], rel=0.15)

    with closing(stage.view(for_training=False).load(folder, runtime)) as loaded:
        tokens[False] = 0
        loaded(rows.shard(rows.labelled.without_labels(), rows.graph.reads("counted"), for_training=False))
    scoring = counted.catalogue + counted.a_query * len(rows.labelled.queries)
    assert scoring.forward.tokens == pytest.approx(tokens[False], rel=0.15)


def test_a_head_with_no_backbone_has_its_own_products_counted(stand_ins, tiny):
    frozen = {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": None, "keep_vectors": True}
    grid = {"kind": "grid", "input": "words", "vectors": ["frozen"]}
    rows = stand_ins({"frozen": frozen, "narrow": grid | {"width": 32}, "wide": grid | {"width": 128}}, "ai4code", 6)
    narrow, wide = (dry_run.count(name, rows).a_query for name in ("narrow", "wide"))
    assert narrow.forward.tokens == 0
    assert 4 < wide.head_operations / narrow.head_operations < 16


def test_generation_is_counted_without_asking_a_server_or_keeping_a_reply(stand_ins, tiny, tmp_path):
    asked, writer = [], {"backbone": {"model": tiny["qwen2"]}, "max_new_tokens": 20}
    with serving(lambda *request: asked.append(request) or competent(*request)) as server:
        judge = {"api": {"model": "scripted", "base_url": server.url}}
        written = {"kind": "synthesize", "per_item": [3], "fields": {"question": "it"}, "judge": judge}
        rows = stand_ins({"why": writer | {"kind": "reason", "prompt": "{question}"}, "written": writer | written})
        why, written = dry_run.count("why", rows), dry_run.count("written", rows)
    assert why.a_query.forward.tokens > 20 * why.a_query.replies > 0
    assert written.training.replies == pytest.approx(3 * len(rows.labelled.items))
    assert not asked
    assert not (tmp_path / "cache").exists()


def test_oversampling_lengthens_an_epoch_as_it_does_in_training(stand_ins):
    rows = stand_ins(
        {"grid": {"kind": "grid", "input": "words", "train": {"epochs": 200, "oversample": 2, "batch_size": 1}}},
        "ai4code",
    )
    queries = rows.labelled.queries.assign(weight=rows.labelled.queries["query_count"] ** 3)
    train = rows.graph.stages["grid"].train_config
    drawn = sum(map(len, train.steps(queries["siblings"].to_numpy(), queries["weight"].to_numpy(), seed=0))) / 200
    assert drawn > 1.05 * len(queries)
    assert stratified(replace(rows.labelled, queries=queries), 4, oversample=2)[1] == pytest.approx(drawn, rel=0.02)
