import numpy as np
import pandas as pd
import pytest
import torch

from rankstack.core.shard import Shard
from rankstack.heads.base import Slate
from rankstack.stages.common.shortlist import slates_of
from rankstack.tasks.ai4code.notebook import Notebook, to_ranking_set
from rankstack.testing import random_scores
from tests.support.building import assert_same_step, disturb, make_batch, make_head, shard_of, step_gradients


def long_notebook(markdown=6, code=199):
    cells = {f"c{n}": "baba dada " * 40 for n in range(code)}, {f"m{n}": "koko" for n in range(markdown)}
    data = to_ranking_set([Notebook("n", *cells)], "end")
    return Shard(data, {"earlier": random_scores(data)})


def peaked(query, centre):
    prior = np.exp(-np.abs(np.arange(200) - centre) / 3)
    return Slate(query, np.arange(200), prior / prior.sum())


@pytest.mark.parametrize(("kind", "max_tokens", "shown"), [("deberta-v2", 2048, 160), ("bert", None, 124)])
def test_the_token_budget_is_shared_among_the_cells(tiny, kind, max_tokens, shown):
    shard = long_notebook(3)
    head = make_head("context", "ai4code", shard, backbone={"model": tiny[kind], "max_tokens": max_tokens}, items=160)
    slates = slates_of(shard.inputs["earlier"].pairs)
    (one,) = head._windows(shard.data, slates, None)
    assert len(one.matrix.items) == shown
    assert 0.9 * (max_tokens or 512) < sum(map(len, one.spans)) <= (max_tokens or 512)
    with torch.no_grad():
        assert head.rescore(shard, slates).outputs["position"].between(0, 1).all()


def test_like_queries_share_a_pass_with_their_top_items_and_training_samples_them(tiny):
    shard = long_notebook()
    head = make_head("context", "ai4code", shard, backbone={"model": tiny["bert"]}, items=9)
    slates = [peaked(query, centre) for query, centre in enumerate([20, 150, 21, 151, 19, 149])]
    passes = head._windows(shard.data, slates, None)
    assert [each.matrix.queries.tolist() for each in passes] == [[0, 2, 4], [1, 3, 5]]
    assert passes[0].matrix.items.tolist() == list(range(16, 25))
    drawn = [head._windows(shard.data, slates[:1], np.random.default_rng(seed))[0].matrix.items for seed in range(30)]
    counts = np.bincount(np.concatenate(drawn), minlength=200)
    assert counts[20] > counts[26] > counts[60] == 0


@pytest.mark.parametrize("kind", ["bert", "mpnet"])
@pytest.mark.parametrize(
    ("name", "passed_on"), [("eedi", {"relevance"}), ("ai4code", {"position", "bin_position", "anchored_position"})]
)
def test_a_batch_equals_its_families_one_by_one_and_every_output_is_passed_on(tiny, planted, kind, name, passed_on):
    shard = shard_of(name, planted[name])
    head = disturb(make_head("context", name, shard, backbone={"model": tiny[kind]}, anchor_weight=1)).eval()
    slates = slates_of(shard.inputs["earlier"].top(5).pairs)
    siblings = shard.data.queries["siblings"]
    with torch.no_grad():
        together = head.rescore(shard, slates)
        alone = [
            head.rescore(shard, [each for each in slates if siblings[each.query] == one]) for one in siblings.unique()
        ]
    pd.testing.assert_frame_equal(together.pairs, pd.concat(each.pairs for each in alone), atol=1e-5)
    assert passed_on <= {*together.pairs, *([] if together.outputs is None else together.outputs)}


@pytest.mark.parametrize("name", ["eedi", "ai4code"])
def test_a_padded_batch_learns_as_its_windows_do_one_by_one(tiny, planted, name):
    shard = shard_of(name, planted[name], 24)
    head = disturb(make_head("context", name, shard, backbone={"model": tiny["bert"]}, anchor_weight=1, queries=2))
    together = step_gradients(head, make_batch(head, shard))
    head.backbone.batch_tokens = 1
    assert_same_step(together, step_gradients(head, make_batch(head, shard)))


def test_the_classified_position_can_place_a_query(tiny):
    shard = long_notebook(3, 9)
    head = make_head("context", "ai4code", shard, backbone={"model": tiny["bert"]}, position="bins")
    with torch.no_grad():
        outputs = head.rescore(shard, slates_of(shard.inputs["earlier"].pairs)).outputs
    assert outputs["position"].equals(outputs["bin_position"])
    assert not outputs["position"].equals(outputs["regression_position"])
