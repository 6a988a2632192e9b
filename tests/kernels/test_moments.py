import math

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from skysift.kernels import moments


def l_rows(masses, edges, degree):
    masses = np.array(masses, float).reshape(len(edges) - 1, -1)
    rows, widths = np.empty((degree + 1, masses.shape[1])), np.diff(edges)
    moments.tally_l(masses, widths, 0 * widths, np.empty(masses.shape[1]), rows)
    return rows


@pytest.mark.parametrize(
    ("masses", "edges", "expected"),
    [
        ([1] * 4, np.linspace(10, 11, 5), [1 / 6, 0, 0]),
        ([0.1, 0.7, 0.2], [0, 1, 2, 3], [0.34, 0.011, 0.0552]),
    ],
)
def test_l_moments_worked_on_paper(masses, edges, expected):
    rows = l_rows(masses, edges, 4)
    assert_allclose([moments.l_moment(rows, order)[0] for order in (2, 3, 4)], expected, atol=1e-15)


@pytest.mark.parametrize("order", [2, 5, 12, moments.HIGHEST_L_ORDER])
def test_l_moments_match_mpmath_up_to_the_highest_order(order):
    masses, edges = [0.125, 0.5, 0.0625, 0.3125], [0, 1, 1.5, 4, 9]
    ranks = np.cumsum([0, *masses])

    def quantile(u):
        i = np.searchsorted(ranks, float(u)) - 1
        return edges[i] + (u - ranks[i]) / masses[i] * (edges[i + 1] - edges[i])

    with mpmath.workdps(25):
        exact = mpmath.quad(
            lambda u: quantile(u) * mpmath.legendre(order - 1, 2 * u - 1),
            list(ranks),
            method="gauss-legendre",
        )
    assert abs(moments.l_moment(l_rows(masses, edges, order), order)[0] - exact) < 1e-9


def test_a_faint_tail_counts_in_the_l_scale_however_long():
    # In the wide bin 1 - F falls from 1e-20 to 0, which adds 1e-20 * 1e22 / 2.
    assert_allclose(moments.l_moment(l_rows([1, 1e-20], [0, 1, 1e22], 2), 2), 1 / 6 + 50, rtol=1e-12)


def test_central_moments_of_more_columns_than_one_tile():
    random = np.random.default_rng(0)
    masses, centres = random.random((7, 600)), random.normal(size=7)
    total, rows = np.empty(600), np.empty((6, 600))
    moments.tally_central(masses, centres, total, rows)
    p = masses / masses.sum(0)
    assert_allclose(total, masses.sum(0))
    assert_allclose(rows[0] + rows[1], centres @ p, atol=1e-14)
    for order in range(2, 6):
        assert_allclose(rows[order], (p * (centres[:, None] - centres @ p) ** order).sum(0), atol=1e-13)
    assert len(moments._tally_central.signatures) == 1


def test_a_gaussians_l_kurtosis_has_its_closed_form():
    assert_allclose(moments.gaussian_l_ratio(4), 30 / math.pi * math.atan(math.sqrt(2)) - 9, rtol=1e-12)
    assert moments.gaussian_l_ratio(2) == pytest.approx(1, abs=1e-14)
