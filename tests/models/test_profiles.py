import numpy as np
import pytest
from galaxies import NAMES, profile, sersic_image
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import dblquad
from scipy.stats import norm

from skysift.models import Gaussian, Sersic

GALAXY = {"x": 20.3, "y": 17.8, "q": 0.4, "pa": 2.2, "n": 4.0, "r_eff": 3.0, "i_eff": 2.0}


@given(
    n=st.floats(0.5, 4),
    q=st.floats(0.2, 1),
    pa=st.floats(0, 3.14),
    r_eff=st.floats(1.5, 30),
    x=st.floats(10, 11),
)
def test_pixels_hold_the_average_of_the_profile(n, q, pa, r_eff, x):
    values = {"x": x, "y": 12.0, "q": q, "pa": pa, "n": n, "r_eff": r_eff, "i_eff": 1.0}
    expected = sersic_image((24, 20), values, orders=(10, 30, 400))

    assert_allclose(Sersic(**values).render((24, 20)), expected, rtol=3e-5, atol=1e-11)


def test_the_pixel_with_the_cusp_matches_adaptive_integration():
    corners = [(x, y) for x in (19.5, 20.5) for y in (17.5, 18.5)]
    quarters = (
        dblquad(lambda y, x: profile(x, y, **GALAXY), 20.3, x, 17.8, y, epsrel=1e-7)[0] for x, y in corners
    )

    assert Sersic(**GALAXY).render((40, 40))[18, 20] == pytest.approx(sum(map(abs, quarters)), rel=1e-6)


@pytest.mark.parametrize(
    ("n", "q", "r_eff"), [(0.3, 0.5, 4), (1, 0.03, 5), (1, 1, 0.05), (2, 0.7, 2), (6, 0.5, 0.03)]
)
def test_flux_is_the_sum_of_the_pixels_even_if_unresolved(n, q, r_eff):
    values = GALAXY | {"x": 150.2, "y": 149.7, "n": n, "q": q, "r_eff": r_eff}
    galaxy = Sersic(**values)
    assert galaxy.render((300, 300)).sum() == pytest.approx(galaxy.flux(values)[0], rel=1e-5)


def test_flux_derivatives_match_finite_differences():
    slopes = Sersic().flux(GALAXY)[1]
    for key in NAMES:
        above, below = (Sersic().flux(GALAXY | {key: GALAXY[key] + h})[0] for h in (1e-5, -1e-5))
        assert slopes.get(key, 0) == pytest.approx((above - below) / 2e-5, rel=1e-7)


def test_the_image_matches_astrophot(shared):
    reference = np.load(shared / "reference" / "sersic.npz")
    galaxy = Sersic(**dict(zip(NAMES, reference["true_params"], strict=True)))
    assert_allclose(galaxy.render((128, 128)), reference["true_model"], rtol=1e-3)


@pytest.mark.parametrize("sigma", [0.2, 3.0])
def test_a_gaussian_is_a_product_of_error_functions(sigma):
    image = Gaussian(x=9.3, y=11.6, q=0.5, pa=0, sigma=sigma, flux=7).render((25, 20))

    rows, columns = (
        np.diff(norm.cdf(np.arange(26) - 0.5, 11.6, sigma)),
        np.diff(norm.cdf(np.arange(21) - 0.5, 9.3, sigma / 2)),
    )
    assert_allclose(image, 7 * np.outer(rows, columns), rtol=1e-5, atol=1e-11)
