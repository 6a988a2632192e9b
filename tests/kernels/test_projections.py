import astropy.units as u
import astropy_healpix
import mpmath
import numpy as np
import pytest
from astropy.wcs import Prjprm
from astropy_healpix import lonlat_to_healpix
from numpy.testing import assert_allclose, assert_array_equal

from skysift.kernels import projections
from skysift.kernels.projections import PROJECTIONS, nested_cells, project, sphere_vectors

RANDOM = np.random.default_rng(0)
LON, LAT = RANDOM.uniform(-180, 180, 50_000), RANDOM.uniform(-90, 90, 50_000)


def vectors(lon=LON):
    sphere_vectors(lon, LAT, np.eye(3), *(found := np.empty((3, lon.size))))
    return found


def test_unit_vectors_are_good_to_rounding():
    lon, lat = np.radians([4 * LON, LAT], dtype=np.longdouble)
    expected = [np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]
    assert_allclose(vectors(4 * LON), expected, rtol=0, atol=2e-15)


@pytest.mark.parametrize("code", [code for code in PROJECTIONS if code != "MOL"])
def test_projections_match_wcslib(code):
    reference = Prjprm()
    reference.code = code
    reference.set()
    x, y, doubt = found = vectors()

    project(PROJECTIONS.index(code), *found)

    sure = doubt == 0
    assert sure.mean() > 0.99
    assert_allclose(
        [x[sure], y[sure]], np.radians(reference.prjs2x(LON, LAT))[:, sure], rtol=1e-11, atol=1e-13
    )


def test_mollweide_matches_mpmath():
    """wcslib's iteration is good to only 1e-11 here."""
    x, y, doubt = found = vectors()

    project(PROJECTIONS.index("MOL"), *found)

    assert (doubt[np.abs(LAT) < 87] == 0).mean() > 0.99
    for i in np.flatnonzero(doubt == 0)[:200]:
        with mpmath.workdps(30):
            area = mpmath.pi * mpmath.sin(mpmath.radians(LAT[i]))
            angle = mpmath.findroot(
                lambda a, area=area: 2 * a + mpmath.sin(2 * a) - area, (-1.5, 1.5), "bisect"
            )
            expected = [8**0.5 * LON[i] / 180 * mpmath.cos(angle), 2**0.5 * mpmath.sin(angle)]
        assert_allclose([x[i], y[i]], np.array(expected, float), rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("order", [0, 1, 7, 15, 20, 29])
def test_nested_cells_match_astropy_healpix(order):
    found, cells = vectors(), np.empty(LON.size, np.int64)

    nested_cells(order, *found, cells)

    sure = found[2] == 0
    assert sure.mean() > 0.999
    assert_array_equal(
        cells[sure], lonlat_to_healpix(LON * u.deg, LAT * u.deg, 2**order, order="nested")[sure]
    )


@pytest.mark.parametrize("order", [0, 1, 4, 13, 29])
def test_ring_numbers_are_astropys(order):
    sky = 12 << 2 * order
    cells = np.arange(sky) if order < 5 else np.random.default_rng(order).integers(0, sky, 5000)
    projections.ring_numbers(order, cells, found := np.empty_like(cells))
    assert (found == astropy_healpix.HEALPix(1 << order).nested_to_ring(cells)).all()
