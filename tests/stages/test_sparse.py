import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import rankstack
from rankstack import UserError
from rankstack.core.shard import Shard
from rankstack.stages.sparse import SparseConfig, SparseModel
from tests.support.building import CPU, catalogue_set

pytest.importorskip("sentence_transformers", minversion="6")
from sentence_transformers import SparseEncoder

QUERIES, ITEMS = ["baba koko", "dada riry sisy"], ["gaga", "koko mumu baba " * 4, "tity, 12!"]
DATA = catalogue_set(QUERIES, ITEMS)


@pytest.fixture
def splade(tiny):
    torch.manual_seed(0)
    AutoModelForMaskedLM.from_pretrained(tiny["bert"]).save_pretrained("splade")
    AutoTokenizer.from_pretrained(tiny["bert"]).save_pretrained("splade")
    return str(Path("splade").absolute())


def model_of(model, folder=Path("fitted"), **settings):
    values = {"kind": "sparse", "backbone": {"model": model}, "query": "{text}", "item": "{name:5}"} | settings
    return SparseModel(SparseConfig(**values), folder, CPU)


def table(model, data=DATA):
    pairs = model(Shard(data)).pairs
    ids = {side: data.column(side, "id", pairs[side]) for side in ("query", "item")}
    return pairs.assign(**ids).pivot(index="query", columns="item", values="score").to_numpy()


@pytest.mark.parametrize(
    ("saved", "max_terms"),
    [(None, None), ({"prompts": {"query": "popo "}}, 20), ({"similarity_fn_name": "cosine"}, None)],
)
def test_scores_equal_the_librarys(splade, saved, max_terms):
    if saved:
        SparseEncoder(splade, **saved).save(splade := f"{splade}-saved", create_model_card=False)
    peer, within_budget = SparseEncoder(splade, max_active_dims=max_terms), [ITEMS[0], ITEMS[1][:24], ITEMS[2]]
    expected = peer.similarity(peer.encode_query(QUERIES), peer.encode_document(within_budget))
    assert np.ptp(expected.numpy()) > 1e-2
    np.testing.assert_allclose(table(model_of(splade, max_terms=max_terms)), expected, rtol=1e-4)


def test_a_saved_index_serves_its_own_catalogue_only(splade, monkeypatch):
    (first := model_of(splade)).save_catalogue_work(DATA, Path("fitted"))
    second = model_of(splade)
    monkeypatch.setattr(second.encoder, "encode_document", lambda *_, **__: pytest.fail("encoded again"))
    np.testing.assert_array_equal(table(second), table(first))
    reordered = catalogue_set(QUERIES, ITEMS[::-1])
    np.testing.assert_allclose(table(model_of(splade), reordered), table(first)[:, ::-1], rtol=1e-5)


@pytest.mark.parametrize("task", ["retrieval", "ai4code"])
def test_it_is_a_first_stage_that_a_saved_run_repeats(run, planted, splade, task):
    result = run({"recall": {"kind": "sparse", "backbone": {"model": splade}}}, task=task)
    again = rankstack.predict(result.folder, data=planted[task], output=Path(result.submission.name))
    assert again.path.read_bytes() == result.submission.read_bytes()


def test_what_would_start_at_random_or_be_ignored_is_refused(run, tiny, splade):
    with pytest.raises(UserError, match="neither a SparseEncoder nor"):
        run({"recall": {"kind": "sparse", "backbone": {"model": tiny["bert"]}}})
    with pytest.raises(UserError, match="takes no lora"):
        run({"recall": {"kind": "sparse", "backbone": {"model": splade, "lora": {}}}})


def test_a_checkpoint_chooses_neither_code_nor_a_kernel(splade):
    SparseEncoder(splade).save(splade, create_model_card=False)
    config, modules = Path(splade, "config.json"), Path(splade, "modules.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "unheard_of"}))
    assert model_of(splade).encoder[0].model.config._attn_implementation == "sdpa"
    Path(splade, "mine.py").write_text("open('ran', 'w')\nclass Pooling: ...")
    first, second = json.loads(modules.read_text())
    modules.write_text(json.dumps([first, second | {"type": "mine.Pooling"}]))
    with pytest.raises(UserError, match=r"mine\.Pooling"):
        model_of(splade)
    assert not Path("ran").exists()
