import numpy as np
import pandas as pd
import pytest

from rankstack.stages.base import RerankConfig
from rankstack.stages.common.shortlist import merge, shortlist
from tests.support.building import scores_from

EARLIER = scores_from({0: {1: 0.4, 2: 0.3, 3: 0.15, 4: 0.1}, 1: {1: 0.9, 2: 0.1}})


def test_the_gate_passes_only_the_top_of_unsure_queries():
    def chosen(**settings):
        return shortlist(EARLIER, RerankConfig(kind="any", train_depth=2, **settings)).tolist()

    assert chosen() == [True, True, False, False, True, True]
    assert chosen(gate=0.8) == chosen(train_gate=0.8) == [True, True, False, False, False, False]
    assert chosen(gate=0.8, depth=3).count(True) == 3


def test_only_the_rescored_mass_is_shared_out_and_no_item_is_lost():
    merged = merge(EARLIER, pd.DataFrame({"query": [0, 0], "item": [1, 2], "score": np.log([1, 99])}))
    assert merged.pairs["item"].tolist() == [2, 1, 3, 4, 1, 2]
    assert merged.pairs["rescored"].tolist() == [True, True, False, False, False, False]
    assert merged.pairs["probability"].tolist() == pytest.approx([0.693, 0.007, 0.15, 0.1, 0.9, 0.1])
    assert merged.outputs["rest"].tolist() == pytest.approx([0.05, 0], abs=1e-6)


def test_a_skipped_query_keeps_its_position_and_a_rescored_one_does_not():
    placed = EARLIER.with_outputs(pd.DataFrame({"position": [0.25, 0.75]}))
    merged = merge(placed, pd.DataFrame({"query": [0], "item": [1], "score": [0.0]}))
    np.testing.assert_array_equal(merged.outputs["position"], [np.nan, 0.75])
