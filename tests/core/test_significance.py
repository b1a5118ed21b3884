import numpy as np
import pytest
from scipy import stats

from rankstack.core.significance import Gain


@pytest.mark.parametrize("seed", range(8))
def test_with_a_row_a_group_it_is_students_paired_test(seed):
    differences = np.random.default_rng(seed).normal(0.3, 1, 30)
    gain = Gain.of(differences, np.ones(30), np.arange(30))
    assert gain.error == pytest.approx(stats.sem(differences))
    assert gain.is_significant == (stats.ttest_1samp(differences, 0, alternative="greater").pvalue < 0.05)


def test_repeating_a_groups_rows_adds_no_certainty():
    differences, groups = np.random.default_rng(0).normal(size=20), np.arange(20)
    repeated = Gain.of(differences.repeat(10), np.ones(200), groups.repeat(10))
    assert repeated.error == pytest.approx(Gain.of(differences, np.ones(20), groups).error)


@pytest.mark.parametrize(("mean", "share"), [(-3, 0), (0, 0), (1.2, 0), (2.563, 0.75), (12.8, 0.99)])
def test_a_correction_is_kept_as_far_as_its_gain_stands_out(mean, share):
    assert Gain(mean, error=1, groups=1e6).shrinkage == pytest.approx(share, abs=1e-3)


def test_one_row_or_none_proves_nothing():
    for count in (0, 1):
        gain = Gain.of(np.ones(count), np.ones(count), np.arange(count))
        assert not gain.is_significant
        assert gain.shrinkage == 0


def test_one_huge_group_cannot_hide_a_gain_on_all_the_others():
    differences, weights = np.r_[-0.01, np.random.default_rng(0).normal(0.1, 0.05, 99)], np.r_[1e4, np.ones(99)]
    assert Gain.of(differences, weights, np.arange(100)).is_significant


def test_a_few_groups_keep_their_weights_even_of_zero():
    weights = np.array([5000.0, 3000, 3, 0])
    assert Gain.of(np.array([1.0, 2, 3, 4]), weights, np.arange(4)).mean == pytest.approx(11009 / 8003)
