import numpy as np
import pytest
from exact_tails import binomial_tails
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import binom

from skysift.kernels.binomial import signed_binomial_tails


def test_small_totals_match_scipy():
    on, off, odds = np.meshgrid(np.arange(70), [0, 1, 2, 5, 7, 13, 60, 400], [1e-3, 0.07, 0.3, 1.01, 20])
    counts = binom(on + off, odds / (1 + odds))
    lower, upper = counts.logcdf(on), counts.logsf(on - 1)
    normal = np.minimum(lower, upper) > -500  # SciPy underflows beyond

    found = signed_binomial_tails(on, off, odds)

    assert_allclose(found[normal], np.where(lower < upper, lower, -upper)[normal], rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("total", [1e4, 1e9])
@pytest.mark.parametrize("odds", [1e-6, 0.2, 300])
def test_large_totals_match_mpmath(total, odds):
    mean = total * odds / (1 + odds)
    on = np.round(mean + np.array([-300, -4, 0.3, 4, 300]) * np.sqrt(mean / (1 + odds) + 1)).clip(0, total)
    lower, upper = np.transpose([binomial_tails(n, total - n, odds) for n in on])

    found = signed_binomial_tails(on, total - on, np.full(5, odds))

    assert_allclose(found, np.where(lower < upper, lower, -upper), rtol=1e-10, atol=1e-10)


def test_no_counts_no_share_and_blanks():
    on, off, odds = np.transpose([(0, 0, 1), (0, 4, 0), (2, 4, 0), (2, 0, 0), (np.nan, 1, 1), (1, 1, np.nan)])

    assert_array_equal(signed_binomial_tails(on, off, odds), [0, 0, np.inf, np.inf, np.nan, np.nan])
