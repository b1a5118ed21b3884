import numpy as np
import torch

from rankstack.heads.grid import _decode
from rankstack.heads.grid_network import GridNetwork, Inputs, Sizes, TransformerGridNetwork
from rankstack.heads.pool_encoder import PoolEncoderShape


def network_and_inputs(ordered):
    torch.manual_seed(0)
    shapes = [(5, 7), (5, 7, 3), (5, 2), (7, 2), (5, 5, 4), (5, 6), (7, 6)]
    inputs = Inputs(*map(torch.randn, shapes))
    return GridNetwork(Sizes.of(inputs, ordered), 8, 2, 0.0), inputs


def test_queries_are_a_set_and_see_each_other():
    network, inputs = network_and_inputs(ordered=True)
    order = torch.randperm(5)
    shuffled = Inputs(*(each[order] if len(each) == 5 else each for each in inputs))
    found = network(shuffled._replace(query_pairs=shuffled.query_pairs[:, order]))
    expected = network(inputs)
    torch.testing.assert_close(found.pointer, expected.pointer[order])
    torch.testing.assert_close(found.order, expected.order[order][:, order])
    inputs.cells[0] += torch.randn(7, 3)
    assert not torch.allclose(network(inputs).pointer[1], expected.pointer[1])


def test_unordered_items_are_a_set():
    network, inputs = network_and_inputs(ordered=False)
    order = torch.randperm(7)
    shuffled = inputs._replace(
        prior=inputs.prior[:, order],
        cells=inputs.cells[:, order],
        items=inputs.items[order],
        item_vectors=inputs.item_vectors[order],
    )
    torch.testing.assert_close(network(shuffled).pointer, network(inputs).pointer[:, order])


def test_queries_in_one_gap_follow_the_order_head():
    probability = np.eye(3)[[1, 1, 1, 2]]
    lateness = np.array([2, 0, 1, 0])
    columns, inside = _decode(probability, probability.cumsum(1), (lateness[:, None] < lateness) + np.eye(4) / 2)
    assert columns.tolist() == [1, 1, 1, 2]
    np.testing.assert_allclose(inside, [5 / 6, 1 / 6, 3 / 6, 1 / 2])


def test_a_transformer_shows_each_query_the_others_vectors_and_keeps_them_a_set():
    _, inputs = network_and_inputs(ordered=True)
    inputs = inputs._replace(prior=inputs.prior.log_softmax(1))
    network = TransformerGridNetwork(Sizes.of(inputs, True), 8, 2, 0.0, PoolEncoderShape(16, 2, 0.0))
    order, expected = torch.randperm(5), network(inputs)
    shuffled = Inputs(*(each[order] if len(each) == 5 else each for each in inputs))
    found = network(shuffled._replace(query_pairs=shuffled.query_pairs[:, order]))
    torch.testing.assert_close(found.pointer, expected.pointer[order])
    torch.testing.assert_close(found.position, expected.position[order])
    inputs.query_vectors[0] = torch.randn(6)
    assert not torch.allclose(network(inputs).position[1], expected.position[1])
