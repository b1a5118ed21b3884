import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from rankstack.pipeline.budget import Claim, claims_of, shares
from rankstack.recipes.graph import Graph
from rankstack.recipes.schema import Recipe


@given(
    st.lists(st.tuples(st.floats(0.05, 1), st.floats(0.1, 1)), min_size=1, max_size=4),
    st.floats(0.1, 0.9),
    st.booleans(),
)
def test_no_other_sharing_gains_more(stages, affordable, chained):
    gains, costs = np.array(stages).T
    names = "abcd"[: len(stages)]
    claims = {name: Claim(*stages[n], frozenset(names[:n] if chained else "")) for n, name in enumerate(names)}
    seconds = affordable * costs.sum()
    ours = np.array(list(shares(claims, seconds).values()))
    assert ours @ costs == pytest.approx(seconds)
    assert not chained or (np.diff(ours) <= 0).all()

    # Over the shares' square roots, in which the gain is linear.
    limits = [{"type": "ineq", "fun": lambda roots: seconds - roots**2 @ costs}]
    limits += [{"type": "ineq", "fun": lambda roots: -np.diff(roots, prepend=1)}] * chained
    best = minimize(lambda roots: -roots @ gains, gains * 0 + 0.1, bounds=[(0, 1)] * len(gains), constraints=limits)
    assert np.sqrt(ours) @ gains == pytest.approx(-best.fun, rel=1e-3)


def test_a_stage_that_gained_nothing_gets_only_what_is_left():
    claims = {"useless": Claim(-0.01, 10), "useful": Claim(0.05, 10)}
    assert shares(claims, 5) == pytest.approx({"useless": 0, "useful": 0.5}, abs=1e-6)
    assert shares(claims, 15) == pytest.approx({"useless": 0.5, "useful": 1})
    assert shares(claims, 99) == pytest.approx({"useless": 1, "useful": 1})


def test_a_costly_first_reranker_leaves_time_to_those_after_it():
    graph = Graph(Recipe.load("eedi/best"))
    figures = {"recall": (0.45, 1), "rerank14": (0.5, 80), "rationale": (None, 6), "rerank32": (0.55, 30)}
    figures |= {"listwise": (0.551, 30), "prior": (0.5, 1), "explanation": (None, 1)}
    metrics = {
        "stages": {name: {"metric": metric, "scoring_seconds": cost} for name, (metric, cost) in figures.items()}
    }
    reached = shares(claims_of(graph, metrics, dict.fromkeys(figures, 1)), 60)
    assert reached.keys() == {"rerank14", "rationale", "rerank32", "listwise"}
    assert reached["rerank14"] == reached["rationale"] == reached["rerank32"] == pytest.approx(60 / 116, rel=0.01)
    assert reached["listwise"] < 0.01
