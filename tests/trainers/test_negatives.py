import numpy as np
import pytest

from rankstack.core.shard import Shard
from rankstack.trainers.negatives import Negatives, Sampler, Teacher
from tests.support.building import catalogue_set, key, scores_from

DATA = catalogue_set(["a", "b"], list("abcdefgh"), [(0, 2), (1, 4)])
QUERY, ITEMS = key(DATA, "q0"), [key(DATA, f"i{n}") for n in range(8)]
RANKING = scores_from({query: {item: 0.5 ** (n + 1) for n, item in enumerate(ITEMS)} for query in (0, 1)})


def slates(count, teacher=None, **negatives):
    sampler = Sampler(Shard(DATA, {"earlier": RANKING}), Negatives(**negatives), count, teacher)
    return sampler.batch(np.full(200, QUERY), np.random.default_rng(0)).slates


def drawn(count, **negatives):
    found = slates(count, **negatives)
    assert all(slate.items[0] == ITEMS[2] and len(set(slate.items)) == len(slate.items) for slate in found)
    return [ITEMS.index(item) for slate in found for item in slate.items[1:]]


def test_negatives_come_afresh_from_the_rank_window_and_are_never_the_answer():
    assert set(drawn(2, stage="earlier", skip=1, depth=6)) == {1, 3, 4, 5}
    assert set(drawn(2)) == {0, 1, 3, 4, 5, 6, 7}


def test_the_answer_is_put_in_when_the_window_misses_it():
    assert set(drawn(5, stage="earlier", depth=2)) == {0, 1}


@pytest.mark.parametrize("stage", ["earlier", None])
def test_only_labels_with_a_positive_serve_as_negatives(stage):
    assert set(drawn(3, stage=stage, labelled_only=True)) == {4}


def test_weighted_draws_follow_the_probabilities():
    assert drawn(1, stage="earlier", weighted=True).count(0) / 200 == pytest.approx(0.57, abs=0.08)


def test_the_target_mixes_the_label_with_the_teacher():
    slate = slates(2, Teacher(stage="earlier", weight=0.25), stage="earlier", depth=2)[0]
    np.testing.assert_allclose(slate.target, 0.75 * np.array([1, 0, 0]) + 0.25 * np.array([1, 4, 2]) / 7, rtol=1e-6)
