import math

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.special import ndtri

import skysift
from skysift.kernels import haar


def upper_by_sum(k, mean1, mean2):
    """Σ_j P(N2 = j)·P(N1 >= k + j), summed downward from far beyond the largest term."""
    top = int(abs(k) + mean1 + mean2 + 20 * math.sqrt(abs(k) + mean1 + mean2) + 80)

    def pmfs(mean, count):
        values = [mp.exp(-mp.mpf(mean))]
        for j in range(1, count):
            values.append(values[-1] * mean / j)
        return values

    tails = np.cumsum(np.array(pmfs(mean1, 2 * top)[::-1], object))[::-1]
    return mp.fsum(p * (tails[k + j] if k + j > 0 else 1) for j, p in enumerate(pmfs(mean2, top)))


def upper_by_integral(k, mean1, mean2):
    """For large means: the generating function's contour integral, by mpmath's adaptive quadrature."""
    k, mean1, mean2 = mp.mpf(k), mp.mpf(mean1), mp.mpf(mean2)
    spread = mp.sqrt(k**2 + 4 * mean1 * mean2)
    radius = max((k + spread) / (2 * mean1), 1 + 1 / mp.sqrt(spread))

    def exponent(z):
        return mean1 * (z - 1) + mean2 * (1 / z - 1) - k * mp.log(z)

    def integrand(angle):
        z = radius * mp.expj(angle)
        return mp.re(mp.exp(exponent(z) - exponent(radius)) * z / (z - 1))

    return (
        mp.exp(exponent(radius)) * mp.quad(integrand, [s / mp.sqrt(spread) for s in (0, 1, 3, 6, 14)]) / mp.pi
    )


def check(k, mean1, mean2):
    with mp.workdps(35):
        if abs(k) + mean1 + mean2 < 3000:
            p = min(upper_by_sum(k, mean1, mean2), upper_by_sum(-k, mean2, mean1))
        else:
            sides = [(k, mean1, mean2), (-k, mean2, mean1)]
            p = min(upper_by_integral(*side) for side in sides if side[0] > side[1] - side[2] - 2)
        expected = float(mp.log(p))
    assert skysift.skellam_log_pvalue(k, mean1, mean2) == pytest.approx(expected, rel=1e-9, abs=1e-9), (
        k,
        mean1,
        mean2,
    )


def test_reference_values():
    p = np.exp(skysift.skellam_log_pvalue([20, 152, 3], [1, 100, 1], [1, 1, 0]))
    assert_allclose(p[:2], [6.124050687e-20, 5.622274501e-7], rtol=1e-9)
    assert p[2] == pytest.approx(0.0803014, abs=5e-8)


@pytest.mark.parametrize("mean1", [0, 1e-300, 1e-8, 0.02, 1, 9.5, 130])
def test_small_and_zero_means(mean1):
    for mean2 in (0, 1e-200, 0.3, 7, 40):
        for k in {-60, -3, -1, 0, 1, 2, 25, 400, math.floor(mean1 - mean2), math.ceil(mean1 - mean2)}:
            check(k, mean1, mean2)


@pytest.mark.parametrize(("mean1", "mean2"), [(5e3, 4e3), (1e6, 3.0), (1e9, 1e9), (1e9, 2.5e8), (1e4, 1e9)])
def test_large_means(mean1, mean2):
    for sigmas in (-60, -4.9, -0.5, 0, 2.9, 3.1, 60):
        check(round(mean1 - mean2 + sigmas * math.sqrt(mean1 + mean2)), mean1, mean2)


@given(st.floats(-3, 2.3), st.floats(-3, 2.3), st.floats(-15, 15))
def test_random_points(log1, log2, sigmas):
    mean1, mean2 = 10**log1, 10**log2
    check(round(mean1 - mean2 + sigmas * math.sqrt(mean1 + mean2 + 1)), mean1, mean2)


def test_one_zero_mean_is_poisson_at_any_size():
    lam = np.geomspace(1e-3, 1e9, 60)[:, None]
    n = np.maximum(np.round(lam + np.array([-40, -3, 0, 3, 40]) * np.sqrt(lam + 1)), 0)
    assert_allclose(skysift.skellam_log_pvalue(n, lam, 0), skysift.log_pvalue(n, lam), rtol=1e-9, atol=1e-9)
    assert_allclose(skysift.skellam_log_pvalue(-n, 0, lam), skysift.log_pvalue(n, lam), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("arguments", [(1.5, 1, 1), (np.inf, 1, 1), (1, -1, 1), (1, 1, np.inf)])
def test_impossible_arguments_are_refused(arguments):
    with pytest.raises(skysift.InputError, match="must be"):
        skysift.skellam_log_pvalue(*arguments)


def test_the_constants_of_the_lower_bound_cover_the_von_mises_moments():
    def moment(function, v):
        weighted = [
            quad(lambda t, f=f: f(t) * np.exp(v * (np.cos(t) - 1)), 0, min(np.pi, 12 / v**0.5))[0]
            for f in (function, np.ones_like)
        ]
        return weighted[0] / weighted[1]

    spreads = np.geomspace(0.01, 1e4, 200)
    a2 = max(v**3 * moment(lambda t: (t - np.sin(t)) ** 2, v) for v in spreads)
    b2 = max(v * moment(np.square, v) for v in spreads)
    assert a2 / 2 <= 0.71 and math.sqrt(a2 * b2) + b2 / 2 <= 2.4 and b2 <= 1.7


@pytest.mark.parametrize("alpha", [1, 0.4, 0.3, 0.05, 1e-3, 1e-6, 1e-12, 1e-200])
def test_the_bounds_never_change_a_decision(alpha):
    """Counts are drawn around the threshold, where a wrong bound would show."""
    random, size = np.random.default_rng(5), 40_000
    means = 10 ** random.uniform(-4, 1, (size, 1)) ** random.choice([1, 3], (size, 1)) * random.lognormal(
        0, 1, (size, 2)
    )
    means = means * 10 ** random.choice([0, 0, 2, 6], (size, 1)) * (random.random((size, 2)) > 0.1)
    z = -ndtri(alpha / 2) * random.uniform(0.6, 1.3, size) * random.choice([-1, 1], size)
    k = np.round(means[:, 0] - means[:, 1] + z * np.sqrt(means.sum(axis=1)) + random.integers(-4, 5, size))
    counts, model = np.zeros((2, size, 4))
    counts[:, 0], counts[:, 2], model[:, 0], model[:, 2] = k.clip(0), (-k).clip(0), *means.T

    (level,), _ = haar.analyse_cells(
        np.arange(4 * size), counts.ravel(), model.ravel(), 1, (0, 4 * size), alpha
    )

    expected = skysift.skellam_log_pvalue(k, *means.T) < math.log(alpha / 2)
    assert 0.02 < expected.mean() < 0.995
    assert_array_equal(level.positions[level.values[:, 0] != 0], np.flatnonzero(expected))
    smooth = skysift.log_pvalue(abs(k), means.sum(axis=1)) < math.log(alpha / 2)
    assert_array_equal(level.positions[level.values[:, 3] != 0], np.flatnonzero(smooth))
