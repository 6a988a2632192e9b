import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import skysift


def exact_tails(n, lam):
    """ln P(N <= n) and ln P(N >= n): the far tail as a gamma integral, the other by complement."""
    with mp.workdps(40):
        n, lam = mp.mpf(int(n)), mp.mpf(float(lam))
        if n == 0:
            return -lam, mp.mpf(0)
        log_pmf = n * mp.log(lam) - lam - mp.loggamma(n + 1)
        width = 1 / (abs(n - lam) + mp.sqrt(n))
        nodes = [width * step for step in (0, 1, 4, 16, 64, 256)]
        if n >= lam:
            far = log_pmf + mp.log(n * mp.quad(lambda u: mp.exp(-n * u - lam * mp.expm1(-u)), nodes))
        else:
            far = log_pmf + mp.log(lam * mp.quad(lambda u: mp.exp((n + 1) * u - lam * mp.expm1(u)), nodes))
        near = mp.log(1 + mp.exp(log_pmf) - mp.exp(far))
        return (near, far) if n >= lam else (far, near)


def check(pairs):
    n, lam = np.array(pairs, float).T
    lower, upper = np.array([exact_tails(*pair) for pair in pairs], float).T
    expected = np.minimum(lower, upper)
    assert_array_equal(abs(skysift.log_pvalue(n, lam) - expected) <= 1e-10 * np.maximum(1, -expected), True)

    import xarray as xr

    signed = skysift.scan(xr.Dataset({"counts": ("i", n), "model": ("i", lam)})).signed_logp
    assert_allclose(signed, np.where(lower < upper, 1, -1) * expected / np.log(10), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("n", "lam", "p"),
    [
        (10, 7, 0.1695040627613263),
        (3, 7, 0.0817654162447216),
        (5, 3.2, 0.21938748893269563),
        (10, 3.2, 0.0017618878681846238),
        (0, 3.2, 0.04076220397836622),
    ],
)
def test_reference_p_values(n, lam, p):
    assert skysift.pvalue(n, lam) == pytest.approx(p, rel=1e-12, abs=0)


def test_reference_values_where_scipy_fails():
    assert_allclose(
        skysift.log_pvalue([200, 1000, 5], [1, 100, 1000]),
        [-864.2269997746, -1406.852755266, -970.2437078462],
        rtol=1e-12,
    )
    assert skysift.pvalue(100_050_000, 1e8) == pytest.approx(2.873212092e-7, rel=1e-9, abs=0)


def test_reference_size_of_the_test():
    n = np.arange(60)
    chance = np.array([float(mp.exp(-3.2) * mp.mpf(3.2) ** k / mp.factorial(k)) for k in n])
    assert chance[skysift.threshold(n, 3.2, 0.1) != 0].sum() == pytest.approx(0.0853813, abs=5e-8)


@pytest.mark.parametrize(
    "lam", [1e-300, 1e-151, 1e-149, 1e-20, 1e-3, 0.3, 2.5, 17.3, 64.0, 999.5, 1e5, 3.3e7, 1e9]
)
def test_near_the_mean_and_far_into_both_tails(lam):
    steps = np.array([-300, -30, -5, -1, 0, 1, 5, 30, 300]) * np.sqrt(lam)
    counts = {*np.maximum(np.round(lam + steps), 0), 0, 1, 2, 40, np.ceil(lam * 3), 10**9}
    check([(n, lam) for n in counts])


@pytest.mark.parametrize("n", [1, 2, 7, 10, 11, 19, 20, 21, 45, 3000, 10**8])
def test_both_sides_of_every_switch_between_methods(n):
    switches = [0.08 * n + 0.42, n + 0.17, 0.5 * n, 2.0 * n, n, n + 0.15, n + 1]
    check([(n, switch * (1 + side)) for switch in switches for side in (-1e-13, 1e-13)])


@pytest.mark.parametrize("n", [1, 2, 9, 13, 19, 20, 500])
def test_the_sign_turns_where_the_tails_are_equal(n):
    with mp.workdps(30):
        equal = float(
            mp.findroot(
                lambda lam: mp.fsub(*exact_tails(n, lam)),
                (n + 0.1, n + 0.2),
                solver="anderson",
                tol=1e-24,
                verify=False,
            )
        )
    check([(n, equal - 1e-9), (n, equal + 1e-9)])


@given(st.floats(-4, 9), st.floats(-12, 12))
def test_random_points(log_mean, sigmas):
    lam = 10**log_mean
    check([(max(round(lam + sigmas * (lam + 1) ** 0.5), 0), lam)])


def test_a_value_does_not_depend_on_its_neighbours():
    random = np.random.default_rng(3)
    lam = 10 ** random.uniform(-3, 4, 5000)
    n = random.poisson(lam * random.choice([0.3, 1, 3], lam.size))
    order = random.permutation(lam.size)

    together = skysift.log_pvalue(n, lam)

    assert_array_equal(skysift.log_pvalue(n[order], lam[order]), together[order])
    assert_array_equal(
        [skysift.log_pvalue(*pair) for pair in zip(n[:200], lam[:200], strict=True)], together[:200]
    )
