import numpy as np
import pytest
from numpy.testing import assert_array_equal
from plain_ps import allowed, enumerated_log_tails, gridded_log_tails, statistic

from skysift.kernels.ps import signed_ps


def log_p(counts, model):
    return -abs(signed_ps(np.array(counts, float)[:, None], np.array(model, float)[:, None])[0])


@pytest.mark.parametrize("decades", [(-3, 1), (-1, 2.5), (-30, 0), (2, 5)])
def test_a_few_bands_lie_within_the_allowance_of_full_enumeration(decades):
    random = np.random.default_rng(1)
    for trial in range(120):
        model = 10 ** random.uniform(*decades, 1 + trial % (3 if decades[1] < 3 else 2))
        if trial % 7 == 0:  # equal and whole means make ties
            model[:] = np.round(model[0]) or model[0]
        scatter = random.choice([0.5, 1, 3, 10, 25]) * np.sqrt(model + 0.3)
        counts = np.round(abs(model + scatter * random.normal(size=model.size)))

        greatest, least = allowed(counts, model)

        assert least - 1e-7 <= log_p(counts, model) <= greatest + 1e-7, (counts, model)


@pytest.mark.parametrize("counts", [(1, 0, 0), (1, 1, 0), (0, 2, 1)])
def test_the_observed_spectrum_and_its_equals_count_towards_the_tail(counts):
    model = np.full(3, 0.002)
    (exact,) = enumerated_log_tails(model, [statistic(counts, model) - 1e-9])

    assert log_p(counts, model) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("decades", [(-3, 1), (-1, 3), (1, 1.3), (2, 6)])
@pytest.mark.parametrize("scatter", [1, 3, 5, 14])
def test_many_bands_lie_within_the_allowance_far_into_the_tail(decades, scatter):
    random = np.random.default_rng(scatter)
    model = 10 ** random.uniform(*decades, 9)
    counts = np.round(abs(model + scatter * np.sqrt(model + 0.3) * random.normal(size=9)))
    level = statistic(counts, model)
    allowance = 0.1 + 0.01 * level

    least, greatest = gridded_log_tails(model, level + allowance, level - allowance, min(allowance / 30, 0.5))

    assert least <= log_p(counts, model) <= greatest


@pytest.mark.parametrize("model", [np.full(60, 0.05), 1e5 * 0.5 ** np.arange(25), np.linspace(1, 20, 30)])
def test_many_bands_match_monte_carlo(model):
    counts = np.random.default_rng(2).poisson(model, (30_000, model.size))
    levels = statistic(counts, model)
    for chosen in np.argsort(-levels)[[100, 1000, 10_000, 25_000]]:
        level = levels[chosen]
        most, least = np.sum(levels >= 0.99 * level - 0.1), np.sum(levels >= 1.01 * level + 0.1)

        found = len(levels) * np.exp(log_p(counts[chosen], model))

        assert least - 4 * least**0.5 <= found <= most + 4 * most**0.5


def test_it_never_saturates():
    model = np.array([40, 3, 0.2, 0.001])
    counts = np.ceil(model * np.geomspace(3, 1e9, 200)[:, None])

    found = signed_ps(counts.T.copy(), np.tile(model[:, None], 200))

    assert (np.diff(found) > 0).all()
    assert found[-1] == pytest.approx(statistic(counts[-1], model), rel=1e-6)


def test_the_sign_and_bands_without_a_model():
    model = np.array([[100, 0.01, 0.0]] * 4).T.copy()
    counts = np.array([[80, 1, 0], [80, 3, 0], [80, 1, 50], [100, 0, 50]], float).T.copy()

    found = signed_ps(counts, model)

    assert_array_equal(np.sign(found), [-1, 1, -1, 0])
    assert found[0] == found[2] == log_p([80, 1], [100, 0.01])


def test_a_value_does_not_depend_on_its_neighbours():
    random = np.random.default_rng(3)
    model = 10 ** random.uniform(-3, 4.5, (6, 700))
    counts, order = random.poisson(model * random.choice([1, 1.2, 3], 700)) * 1.0, random.permutation(700)

    assert_array_equal(
        signed_ps(counts[:, order].copy(), model[:, order].copy()), signed_ps(counts, model)[order]
    )
