"""A long item scores as its best passage would, and a run says how much it cuts."""

import numpy as np
import pytest
import torch

from rankstack import UserError
from rankstack.backbones.checkpoint import Checkpoint
from rankstack.backbones.config import BackboneConfig
from rankstack.backbones.input_format import InputFormat
from rankstack.backbones.tokenizer import Tokenizer
from rankstack.core.shard import Shard
from rankstack.core.templates import UNLIMITED, Piece
from rankstack.recipes import registry
from rankstack.stages.common.cut_texts import mention_cut_texts
from rankstack.stages.common.head_models import Recall
from rankstack.stages.common.shortlist import slates_of
from rankstack.testing import random_scores
from tests.support.building import catalogue_set, make_batch, make_head, step_gradients
from tests.support.planted import NAMES
from tests.support.tiny import save_tiny

QUERIES = ["baba koko", NAMES[9]]


def words(start, end):
    return " ".join(NAMES[start:end])


def passages(tiny, draft, most, limit=512):
    tokenizer = Tokenizer(Checkpoint(BackboneConfig(model=tiny["bert"], max_tokens=limit)))
    plain = InputFormat.plain(tokenizer)
    found = [tokenizer.decode(each.ids) for each in plain.passages([draft], most=most)]
    return found, bool(plain.are_cut([draft], most=most)[0])


def test_passages_overlap_reach_the_end_and_repeat_the_other_fields(tiny):
    draft = [Piece("koko mumu", 32), Piece(" popo "), Piece(words(0, 17), UNLIMITED)]
    expected = [f"koko mumu popo {words(start, start + 8)}" for start in (0, 6, 9)]
    assert passages(tiny, draft, 5, limit=2 + 3 + 8) == (expected, False)
    assert passages(tiny, draft, 2, limit=2 + 3 + 8) == (expected[:2], True)
    assert passages(tiny, draft, 5, limit=2 + 3 + 17) == ([f"koko mumu popo {words(0, 17)}"], False)


def test_a_budget_is_the_length_of_a_passage(tiny):
    assert passages(tiny, [Piece(words(0, 7), 4)], 3) == ([words(0, 4), words(3, 7)], False)
    assert passages(tiny, [Piece(words(0, 7), 4)], 1) == ([words(0, 4)], True)
    assert passages(tiny, [Piece("", 4)], 3) == ([""], False)


def by_text(head, data):
    shard = Shard(data, {"earlier": random_scores(data)})
    with torch.no_grad():
        if hasattr(head, "embed"):
            pairs = Recall(head, head.config, False, None)(shard).pairs
        else:
            pairs = head.rescore(shard, slates_of(shard.inputs["earlier"].pairs)).pairs
    texts = {"query": data.column("query", "text", pairs["query"]), "item": data.column("item", "name", pairs["item"])}
    return pairs.assign(**texts).pivot(index="item", columns="query", values="score")


@pytest.mark.parametrize("kind", ["two_tower", "pairwise", "late_interaction"])
def test_an_item_scores_and_trains_as_its_best_passage(tmp_path, kind):
    if kind == "late_interaction":
        pytest.importorskip("sentence_transformers.multi_vector_encoder")
    data = catalogue_set(QUERIES, [words(0, 10), "momo"], [(0, 0), (1, 0)])
    shard = Shard(data, {"earlier": random_scores(data)})
    backbone = {"model": save_tiny("bert", tmp_path / "model", initializer_range=0.2)}
    whole, apart = (
        make_head(kind, "eedi", shard, backbone=backbone, query="{text}", item="{name:4}", passages=most).eval()
        for most in (4, 1)
    )
    parts = [words(start, start + 4) for start in (0, 3, 6)]
    expected, found = by_text(apart, catalogue_set(QUERIES, [*parts, "momo"])), by_text(whole, data)
    assert (expected.loc[parts].idxmax() != parts[0]).any()
    np.testing.assert_allclose(found.loc[words(0, 10)], expected.loc[parts].max(), atol=1e-5)
    np.testing.assert_allclose(found.loc["momo"], expected.loc["momo"], atol=1e-5)
    margins = (found.loc[words(0, 10)] - found.loc["momo"]) / (0.05 if kind == "two_tower" else 1)
    loss, _ = step_gradients(whole, make_batch(whole, shard))
    assert loss == pytest.approx(np.logaddexp(0, -margins).mean(), abs=1e-4)


@pytest.mark.parametrize("model", ["bert", "qwen2"])
def test_a_pairs_passages_leave_room_for_its_query_and_miss_no_word(tiny, model):
    data = catalogue_set([words(30, 32), words(30, 36)], [words(0, 30)], [(0, 0)])
    shard = Shard(data, {"earlier": random_scores(data)})
    settings = {"query": "{text}", "item": "{name}", "instruction": "", "question": "", "passages": 20}
    head = make_head("pairwise", "eedi", shard, backbone={"model": tiny[model], "max_tokens": 32}, **settings)
    slates = slates_of(shard.inputs["earlier"].pairs)
    for slate, sequences in zip(slates, head.sequences(data, slates, training=False), strict=True):
        texts = [head.tokenizer.decode(each.ids) for each in sequences]
        assert len(texts) > 1 and max(len(each.ids) for each in sequences) <= 32
        assert all(data.column("query", "text", [slate.query])[0] in text for text in texts)
        assert all(any(name in text for text in texts) for name in NAMES[:30])


@pytest.mark.parametrize(
    ("kind", "settings", "said"),
    [
        ("two_tower", {}, "about 25% of the items are cut"),
        ("pairwise", {}, "about 50% of the items are cut"),  # the query takes room
        ("context", {"query": "{text:1}"}, "about 50% of the queries and 25% of the items are cut"),
        ("two_tower", {"passages": 2}, ""),
        ("pairwise", {"query": "{not_written_yet}"}, ""),
    ],
)
def test_the_share_of_texts_that_are_cut(tiny, capsys, kind, settings, said):
    data = catalogue_set(QUERIES, [words(0, count) for count in (1, 2, 10, 11)])
    schema, backbone = registry.stage_class(kind).head.Config, BackboneConfig(model=tiny["bert"], max_tokens=12)
    wording = {"query": "{text}", "item": "{name}"} | ({"instruction": ""} if kind == "pairwise" else {})
    mention_cut_texts("stage", data, schema(backbone=backbone, **wording | settings), Checkpoint(backbone))
    message = capsys.readouterr().err
    assert said in message and bool(message) == bool(said)
    assert ("stages.stage.passages" in message) == (bool(said) and kind != "context")


def test_a_run_says_so_and_searches_by_passages(run, tiny, capsys):
    recall = {"kind": "two_tower", "backbone": {"model": tiny["bert"]}, "train": None, "query": "{text:1}"}
    stages = {"recall": recall | {"item": "{text} popo {text:1}", "passages": 2}}
    assert run(stages, task="retrieval").submission.is_file()
    assert "recall: about 100% of the queries are cut" in capsys.readouterr().err
    with pytest.raises(UserError, match="can't go with passages"):
        run(stages, "stages.recall.keep_vectors=true", task="retrieval")
