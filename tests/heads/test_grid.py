import numpy as np
import pandas as pd
import pytest
import torch

from rankstack.heads import grid
from rankstack.heads.base import Process
from rankstack.heads.grid import _decode, matrices_to_score, matrices_to_train
from rankstack.heads.grid_inputs import Inputs
from rankstack.heads.grid_network import GridNetwork, Sizes, TransformerGridNetwork
from rankstack.heads.pool_encoder import PoolEncoderShape
from rankstack.stages.common.shortlist import slates_of
from tests.support.building import assert_same_step, make_batch, make_head, shard_of, step_gradients


def network_and_inputs(ordered):
    torch.manual_seed(0)
    shapes = [(1, 5, 7), (1, 5, 7, 3), (1, 5, 2), (1, 7, 2), (1, 5, 5, 4), (1, 5, 6), (1, 7, 6)]
    inputs = Inputs(*map(torch.randn, shapes), torch.ones(1, 5, dtype=bool), torch.ones(1, 7, dtype=bool))
    return GridNetwork(Sizes.of(inputs, ordered), 8, 2, 0.0), inputs


def with_queries_in(order, inputs):
    shuffled = Inputs(*(each[:, order] if each.shape[1] == 5 else each for each in inputs))
    return shuffled._replace(query_pairs=shuffled.query_pairs[:, :, order])


def test_queries_are_a_set_and_see_each_other():
    network, inputs = network_and_inputs(ordered=True)
    order, expected = torch.randperm(5), network(inputs)
    found = network(with_queries_in(order, inputs))
    torch.testing.assert_close(found.pointer, expected.pointer[:, order])
    torch.testing.assert_close(found.order, expected.order[:, order][:, :, order])
    inputs.cells[0, 0] += torch.randn(7, 3)
    assert not torch.allclose(network(inputs).pointer[0, 1], expected.pointer[0, 1])


def test_unordered_items_are_a_set():
    network, inputs = network_and_inputs(ordered=False)
    order = torch.randperm(7)
    shuffled = inputs._replace(
        prior=inputs.prior[:, :, order],
        cells=inputs.cells[:, :, order],
        items=inputs.items[:, order],
        item_vectors=inputs.item_vectors[:, order],
    )
    torch.testing.assert_close(network(shuffled).pointer, network(inputs).pointer[:, :, order])


def test_queries_in_one_gap_follow_the_order_head():
    probability = np.eye(3)[[1, 1, 1, 2]]
    lateness = np.array([2, 0, 1, 0])
    columns, inside = _decode(probability, probability.cumsum(1), (lateness[:, None] < lateness) + np.eye(4) / 2)
    assert columns.tolist() == [1, 1, 1, 2]
    np.testing.assert_allclose(inside, [5 / 6, 1 / 6, 3 / 6, 1 / 2])


def test_a_transformer_shows_each_query_the_others_vectors_and_keeps_them_a_set():
    _, inputs = network_and_inputs(ordered=True)
    inputs = inputs._replace(prior=inputs.prior.log_softmax(2))
    network = TransformerGridNetwork(Sizes.of(inputs, True), 8, 2, 0.0, PoolEncoderShape(16, 2, 0.0))
    order, expected = torch.randperm(5), network(inputs)
    found = network(with_queries_in(order, inputs))
    torch.testing.assert_close(found.pointer, expected.pointer[:, order])
    torch.testing.assert_close(found.position, expected.position[:, order])
    inputs.query_vectors[0, 0] = torch.randn(6)
    assert not torch.allclose(network(inputs).position[0, 1], expected.position[0, 1])


@pytest.mark.parametrize("name", ["eedi", "ai4code"])
@pytest.mark.parametrize("kind", ["grid", "joint"])
def test_a_padded_batch_scores_and_learns_as_its_matrices_do_one_by_one(tiny, planted, monkeypatch, kind, name):
    shard = shard_of(name, planted[name], 24)
    head = make_head(kind, name, shard, **{"backbone": {"model": tiny["bert"]}} if kind == "joint" else {}).eval()
    batch = make_batch(head, shard)
    batch.slates[:] = [slate.select(np.arange(len(slate.items))[:4]) for slate in batch.slates[1:]]

    def results():
        with torch.no_grad():
            pairs, outputs = head.rescore(shard, batch.slates)
        tables = [pairs.set_index(["query", "item"]), *([] if outputs is None else [outputs])]
        return [table.sort_index() for table in tables], step_gradients(head, batch)

    monkeypatch.setattr(grid, "CPU_PASS_COST", 10**6)
    (together,) = head._micro_batches(shard, matrices_to_score(shard.data, batch.slates))
    assert not together.inputs.is_query.all()
    assert not together.inputs.is_item.all()
    tables, step = results()
    # With no budget, each matrix is alone, and a joint head recomputes it for the backward pass.
    monkeypatch.setattr(grid, "CPU_PAIRS_A_TOKEN", 0)
    expected_tables, expected_step = results()
    assert_same_step(step, expected_step)
    for found, expected in zip(tables, expected_tables, strict=True):
        pd.testing.assert_frame_equal(found, expected, atol=1e-4)


def test_a_matrix_that_is_too_large_is_read_in_parts_and_loses_no_pair(tiny, planted, monkeypatch):
    shard = shard_of("ai4code", planted["ai4code"])
    slates = slates_of(shard.inputs["earlier"].pairs)
    head = make_head("joint", "ai4code", shard, backbone={"model": tiny["bert"]})
    batch = make_batch(head, shard)
    for limit, value in {"MOST_PAIRS_TO_TRAIN": 8, "MOST_ITEMS_TO_TRAIN": 4, "MOST_PAIRS_TO_SCORE": 24}.items():
        monkeypatch.setattr(grid, limit, value)

    parts = matrices_to_train(batch)
    assert sorted(query for part in parts for query in part.queries) == list(shard.data.queries.index)
    assert max(part.prior.size for part in parts) == 8
    assert all(slate.positives[0] in part.items for part in parts for slate in part.slates)
    (loss,) = head.losses(batch, Process())
    assert loss().isfinite()

    assert max(part.prior.size for part in matrices_to_score(shard.data, slates)) <= 24
    with torch.no_grad():
        pairs, outputs = head.eval().rescore(shard, slates)
    assert sorted(shard.inputs["earlier"].find(pairs["query"], pairs["item"])) == list(range(len(pairs)))
    assert sorted(outputs.index) == list(shard.data.queries.index)
