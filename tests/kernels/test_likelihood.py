import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from skysift.kernels.likelihood import TALLIES, score
from skysift.kernels.pixels import Pixels


@pytest.mark.parametrize("dispersion", [None, 0.3])
def test_sums_match_numpy_and_skip_masked_pixels(dispersion):
    random = np.random.default_rng(0)
    slopes, mean = random.normal(size=(3, 2500)), random.lognormal(size=2500)
    counts, use = random.poisson(mean), random.random(2500) > 0.2
    slopes[:, ~use] = np.nan

    sums = score(Pixels(counts, mean, use), slopes, dispersion, linear=dispersion is None)

    j, n, m = slopes[:, use], counts[use], mean[use]
    variance = m + (dispersion or 0) * m**2
    assert_allclose(sums.gradient, j @ ((m - n) / variance), rtol=1e-12)
    assert_allclose(sums.fisher, np.tril(j / variance @ j.T), rtol=1e-11)
    assert_allclose(sums.curvature, np.tril(j * n / m**2 @ j.T) * (dispersion is None), rtol=1e-11)
    assert sums.tallies[TALLIES.index("pearson")] == pytest.approx(((n - m) ** 2 / variance).sum(), rel=1e-12)
    assert sums.tallies[TALLIES.index("used")] == use.sum()


@pytest.mark.parametrize("dispersion", [1e-12, 1e-4, 0.02, 3.0])
@pytest.mark.parametrize(("n", "mean"), [(0, 0.3), (3, 2.0), (40, 55.0), (1025, 900.0), (30000, 25000.0)])
def test_derivatives_in_the_dispersion_match_mpmath(n, mean, dispersion):
    def term(d):
        gammas = mpmath.loggamma(n + 1 / d) - mpmath.loggamma(1 / d)
        return (n + 1 / d) * mpmath.log(1 + d * mean) - n * mpmath.log(d * mean) - gammas

    with mpmath.workdps(80):
        expected = [float(mpmath.diff(term, mpmath.mpf(dispersion), order)) for order in range(3)]

    sums = score(Pixels(np.array([n]), np.array([mean])), np.empty((0, 1)), dispersion, False)

    found = [
        sums.tallies[TALLIES.index(name)] for name in ("nll", "dispersion_slope", "dispersion_curvature")
    ]
    assert_allclose(found, expected, rtol=1e-8)
