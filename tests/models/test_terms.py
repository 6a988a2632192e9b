import numpy as np
import pytest
import xarray as xr
from galaxies import gaussian_psf, sersic_image
from numpy.testing import assert_allclose
from scipy.signal import convolve2d

from skysift.models import Constant, Gaussian, Patch, PointSource, Sersic, Template
from skysift.models.patch import CubeAxes
from skysift.models.terms import terms

SHAPE = (30, 36)
RANDOM = np.random.default_rng(0)
LOPSIDED = gaussian_psf(1.5)[2:-2] * RANDOM.uniform(0.9, 1.1, (13, 17))
VARIABLES = {"exposure": RANDOM.uniform(1, 2, SHAPE), "model_dif": RANDOM.random(SHAPE)}
ELLIPSE = {"x": 15.3, "y": 12.8, "q": 0.6, "pa": 0.7}


def evaluated(component, values, psf, counts=None, variables=VARIABLES):
    frame = CubeAxes.of(dict(zip("yx", SHAPE, strict=True)), xr.Dataset())
    frame = frame if psf is None else frame.with_psf(psf[None])
    at = Patch(frame, {dim: slice(0, size) for dim, size in frame.sizes.items()}, variables)
    (term,) = terms([component], at, {component.name: values}, {component.name: list(values)}, counts)
    return term


@pytest.mark.parametrize(
    ("component", "psf"),
    [
        *((Sersic(**ELLIPSE, n=n, r_eff=5, i_eff=2), psf) for n in (0.5, 1, 4) for psf in (None, LOPSIDED)),
        *((Gaussian(**ELLIPSE, sigma=3, flux=50), psf) for psf in (None, LOPSIDED)),
        (PointSource(x=15.3, y=12.8, flux=50), LOPSIDED),
        (Template("dif", norm=2), None),
        (Constant(level=2), None),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_derivatives_agree_with_finite_differences(component, psf):
    values = component.given
    slopes = evaluated(component, values, psf).slopes
    for key in values:
        above, below = (
            evaluated(component, values | {key: values[key] + h}, psf).value for h in (1e-6, -1e-6)
        )
        expected = (above - below) / 2e-6
        assert_allclose(slopes[key], expected, rtol=1e-5, atol=1e-6 * abs(expected).max(), err_msg=key)


def test_light_from_beyond_the_edge_is_convolved_in_and_then_exposed():
    values = ELLIPSE | {"x": -2.0, "n": 1.0, "r_eff": 6.0, "i_eff": 3.0}
    wide = sersic_image((42, 52), values | {"x": 6.0, "y": 18.8}, orders=(6, 20, 200))

    found = evaluated(Sersic(), values, LOPSIDED).value

    assert_allclose(found, convolve2d(wide, LOPSIDED, "valid") * VARIABLES["exposure"], rtol=1e-5)


def test_a_convolved_model_is_right_under_counts_however_faint_it_is():
    values = ELLIPSE | {"sigma": 0.8, "flux": 1.0}
    wide = Gaussian(**values | {"x": 23.3, "y": 18.8}).render((42, 52))
    expected = convolve2d(wide, LOPSIDED, "valid")

    found = evaluated(Gaussian(), values, LOPSIDED, np.ones(SHAPE), {}).value

    assert expected.min() < 1e-50
    assert_allclose(found, expected, rtol=1e-6)
    assert evaluated(Gaussian(), values, LOPSIDED).value.min() >= 0


def test_a_point_source_is_the_psf_moved_without_widening():
    image = PointSource(x=15.5, y=12.25, flux=10).render(SHAPE, psf=gaussian_psf(1.5))

    rows, columns = np.indices(SHAPE)
    expected = 10 * np.exp(-((columns - 15.5) ** 2 + (rows - 12.25) ** 2) / 4.5) / (4.5 * np.pi)
    assert_allclose(image, expected, atol=2e-4 * expected.max())
    assert image.sum() == pytest.approx(10, rel=1e-6)


def test_a_point_source_keeps_its_flux_under_an_undersampled_psf():
    image = PointSource(x=15.5, y=12.4, flux=10).render(SHAPE, psf=gaussian_psf(0.5, 2))
    assert image.min() >= 0 and image.sum() == pytest.approx(10)
