import numpy as np
import pytest
import xarray as xr
from astropy.coordinates import SkyCoord
from galaxies import gaussian_psf, image_cube, sersic_image
from numpy.testing import assert_allclose
from oversampling import gaussian_pixels, king, on_plane
from scipy.signal import convolve2d
from skies import all_sky, on_healpix, on_image

from skysift.cube.contents import Contents
from skysift.models import BetaModel, Constant, Gaussian, PointSource, Sersic, Template
from skysift.models.observation import observe
from skysift.models.terms import terms
from skysift.store.arrays import Cache

SHAPE = (30, 36)
RANDOM = np.random.default_rng(0)
LOPSIDED = gaussian_psf(1.5)[2:-2] * RANDOM.uniform(0.9, 1.1, (13, 17))
LOPSIDED /= LOPSIDED.sum()
VARIABLES = {"exposure": RANDOM.uniform(1, 2, SHAPE), "model_dif": RANDOM.random(SHAPE)}
EDGES = {"energy_min": ("energy", [1.0, 2]), "energy_max": ("energy", [2.0, 7])}
ELLIPSE = {"x": 15.3, "y": 12.8, "q": 0.6, "pa": 0.7}


def evaluator(component, psf, cube):
    """The component as it applies to a cube, and the function that gives its term."""
    observation, _ = observe(Contents.of(cube), [component], psf)
    (applied,), grid = observation.components, observation.grid()
    (piece,) = observation.pieces(grid.block((0,) * len(grid.dims)), Cache())

    def term(values, counts=None):
        return next(terms([applied], piece.at, {applied.name: values}, {applied.name: list(values)}, counts))

    return applied, term


def evaluated(component, values, psf, counts=None, variables=VARIABLES):
    return evaluator(component, psf, image_cube(np.zeros(SHAPE), **variables))[1](values, counts)


def check_slopes(term, values, tolerance):
    slopes = term(values).slopes
    for key in values:
        above, below = (term(values | {key: values[key] + h}).value for h in (1e-6, -1e-6))
        expected = (above - below) / 2e-6
        assert abs(expected).max() > 0
        assert_allclose(slopes[key], expected, rtol=1e-5, atol=tolerance * abs(expected).max(), err_msg=key)


@pytest.mark.parametrize(
    ("component", "psf"),
    [
        *((Sersic(**ELLIPSE, n=n, r_eff=5, i_eff=2), psf) for n in (0.5, 1, 4) for psf in (None, LOPSIDED)),
        *((Gaussian(**ELLIPSE, sigma=3, flux=50), psf) for psf in (None, LOPSIDED, "gaussian:0.4px")),
        *((BetaModel(**ELLIPSE, r_core=core, beta=0.7, i_0=2), None) for core in (0.3, 6)),
        (PointSource(x=15.3, y=12.8, flux=50), LOPSIDED),
        (Template("dif", norm=2), None),
        (Constant(level=2), None),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_derivatives_agree_with_finite_differences(component, psf):
    cube = image_cube(np.zeros(SHAPE), **VARIABLES).expand_dims(energy=2).assign_coords(EDGES)
    applied, term = evaluator(component, psf, cube)
    check_slopes(term, applied.given, 1e-6)


@pytest.mark.parametrize("grid", ["all sky", "healpix"])
@pytest.mark.parametrize("kind", [PointSource, Gaussian])
def test_derivatives_on_the_sphere(grid, kind):
    blank = xr.Dataset({"counts": (("y", "x"), np.zeros((60, 120)))})
    cube = (
        on_image(blank, all_sky((60, 120)))
        if grid == "all sky"
        else on_healpix(xr.Dataset({"counts": ("cell", np.zeros(3072))}))
    )
    shape = {} if kind is PointSource else {"sigma": 1.2, "fixed": {"q": 1}}
    source = kind(position=SkyCoord(179, 66, unit="deg", frame="galactic"), flux=5, **shape)
    applied, term = evaluator(source, "king:4deg,3", cube)

    free = {key: value for key, value in applied.given.items() if key not in applied.fixed}
    check_slopes(lambda values: term(applied.given | values), free, 1e-3 if kind is PointSource else 0.01)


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


@pytest.mark.parametrize("psf", [0.2, 0.4, 1.0])
def test_a_gaussian_through_a_gaussian_psf_adds_their_variances(psf):
    image = Gaussian(x=15.3, y=12.8, q=1, pa=0, sigma=0.8, flux=1).render(SHAPE, f"gaussian:{psf}px")
    expected = gaussian_pixels(SHAPE, 15.3, 12.8, np.hypot(0.8, psf))
    assert_allclose(image, expected, atol=2e-3 * expected.max())


@pytest.mark.parametrize("core", [0.2, 1.5, 8])
def test_the_beta_model_is_averaged_over_pixels_and_has_its_flux(core):
    cluster = BetaModel(x=15.3, y=12.8, q=1, pa=0, r_core=core, beta=0.8, i_0=3)
    expected = cluster.flux(cluster.given)[0] * on_plane(SHAPE, 15.3, 12.8, king(core, 1.9), 61)
    assert_allclose(cluster.render(SHAPE), expected, rtol=1e-3)
