"""The full-size recipes on two T4s, by `plan`. benchmarks/estimates.py does the same on real data."""

import pytest

import rankstack
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe
from tests.support.published import PUBLISHED
from tests.support.shapes import TOKENIZERS, standing_in, too_large_to_predict


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_it_predicts_within_two_t4s_and_seven_hours(name, tmp_path):
    plan = rankstack.plan(name, *standing_in(name, tmp_path, TOKENIZERS), "profile=kaggle-t4")
    graph = Graph(Recipe.load(name))
    assert plan.estimate.seconds.keys() == {each for each in graph.order if graph.stages[each].backbone}
    assert too_large_to_predict(name, plan) == []
    assert 0 < plan.estimate.test_seconds < 7 * 3600
