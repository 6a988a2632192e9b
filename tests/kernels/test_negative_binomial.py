import numpy as np
import pytest
from exact_tails import negative_binomial_tails
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import nbinom

from skysift.kernels.false_rate import rejection_chance
from skysift.kernels.negative_binomial import signed_log_tail, uncertain_log_tail
from skysift.kernels.pixels import ModelSigma, Pixels
from skysift.kernels.poisson import log_tail


def tails(n, lam, sigma):
    n, lam, sigma = (np.array(values, float) for values in np.broadcast_arrays(n, lam, sigma))
    return signed_log_tail(Pixels(n, lam), ModelSigma(sigma))


def law(lam, sigma):
    return nbinom(lam**2 / sigma**2, lam / (lam + sigma**2))


def check(triples):
    lower, upper = np.transpose([negative_binomial_tails(*triple) for triple in triples])
    expected = np.where(lower < upper, lower, -upper)
    errors = abs(tails(*np.transpose(triples)) - expected) / np.maximum(1, abs(expected))
    assert errors.max() < 1e-9, triples[errors.argmax()]


@pytest.mark.parametrize("lam", [1e-6, 0.2, 30.0, 1e4, 1e9])
@pytest.mark.parametrize("share", [1e-8, 1e-3, 0.3, 10])
def test_near_the_mean_and_far_into_both_tails(lam, share):
    steps = np.array([-30, -3, 0, 3, 300]) * np.sqrt(lam + (share * lam) ** 2)
    check([(n, lam, share * lam) for n in {*np.maximum(np.round(lam + steps), 0), 1, 45}])


@settings(max_examples=40)
@given(st.floats(-6, 9), st.floats(-8, 1), st.floats(-8, 8))
def test_random_points(log_mean, log_share, deviations):
    lam, sigma = 10**log_mean, 10 ** (log_mean + log_share)
    check([(round(abs(lam + deviations * (lam + sigma**2 + 1) ** 0.5)), lam, sigma)])


def test_an_uncertainty_far_above_the_model():
    check([(n, lam, sigma) for n in (1, 50, 10**6) for lam, sigma in [(1e-9, 0.1), (3, 100), (1e3, 1e7)]])


def test_every_method_and_the_switches_between_them_match_scipy():
    random = np.random.default_rng(1)
    lam = 10 ** random.uniform(-2, 3.5, 60_000)
    sigma = lam * 10 ** random.uniform(-2, 1.3, lam.size)
    n = np.round(abs(lam + random.normal(0, 3, lam.size) * np.sqrt(lam + sigma**2)))
    lower, upper = law(lam, sigma).logcdf(n), law(lam, sigma).logsf(n - 1)

    assert_allclose(tails(n, lam, sigma), np.where(lower < upper, lower, -upper), rtol=1e-9, atol=1e-9)


def test_an_exact_pixel_keeps_its_poisson_value_to_the_last_bit():
    random = np.random.default_rng(2)
    lam = 10 ** random.uniform(-3, 4, 5000)
    pixels, exact = Pixels(random.poisson(lam), lam), random.random(lam.size) < 0.5

    mixed = uncertain_log_tail(pixels, ModelSigma(np.where(exact, 0, lam / 10)))

    assert_array_equal(mixed[exact], log_tail(pixels)[exact])
    assert_allclose(uncertain_log_tail(pixels, ModelSigma(None, 1e-25)), log_tail(pixels), rtol=1e-10)


def test_a_value_does_not_depend_on_its_neighbours():
    random = np.random.default_rng(3)
    lam = 10 ** random.uniform(-3, 4, 5000)
    n, sigma = random.poisson(lam * random.choice([0.3, 1, 3], 5000)), lam * 10 ** random.uniform(-3, 2, 5000)
    order, together = random.permutation(5000), tails(n, lam, sigma)

    assert_array_equal(tails(n[order], lam[order], sigma[order]), together[order])
    assert_array_equal([tails(n[i], lam[i], sigma[i]) for i in range(300)], together[:300])


def test_absurd_values_still_give_a_probability():
    sizes = [5e-324, 1e-300, 1e-45, 1e-10, 1, 1e10, 3e38, 1e100, 1e300]
    n, lam, sigma = np.meshgrid([0, 1, 41, 1e9, 1e19, 3e38], sizes, sizes)

    assert np.isfinite(tails(n, lam, sigma)).all()


@pytest.mark.parametrize("level", [0.5, 0.025, 1e-3, 1e-7])
def test_the_chance_of_a_rejection_is_the_sum_over_rejected_counts(level):
    lam, share = (a.ravel() for a in np.meshgrid([0.003, 0.7, 3.2, 25.5, 300], [0.01, 0.2, 0.9, 3, 60]))
    lam, sigma = (a[lam * share**2 < 300] for a in (lam, lam * share))
    n, counts = np.arange(8000)[:, None], law(lam, sigma)
    rejected = np.minimum(counts.cdf(n), counts.sf(n - 1)) < level

    expected = (counts.pmf(n) * rejected).sum(axis=0) + counts.sf(n[-1])

    assert_allclose(rejection_chance(lam, np.log(level), sigma), expected, rtol=1e-8)
