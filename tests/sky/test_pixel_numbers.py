import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from grids import cube_on, image, make_wcs
from numpy.testing import assert_allclose

import skysift

Y, X = np.indices((96, 120))


@pytest.fixture(scope="module")
def cube():
    expected = 1 + 200 * np.exp(-((X - 50.3) ** 2 + (Y - 40.8) ** 2) / 50)
    counts = np.random.default_rng(0).poisson(expected)
    return cube_on(image(X.shape, 0.01, (30, 60), angle=20, sip=True), counts=counts, model=1.0)


@pytest.mark.parametrize(("x", "y"), [(2, 2), (3, 3), (4, 2), (3, 4)])
def test_a_coarsened_cube_keeps_its_sky(cube, x, y, tmp_path):
    coarse = cube.coarsen(x=x, y=y).sum()

    wcs = make_wcs(X.shape, 0.01, (30, 60), angle=20, sip=True)
    expected = wcs.pixel_to_world(*(axis.reshape(96 // y, y, -1, x).mean(axis=(1, 3)) for axis in (X, Y)))
    skysift.to_fits(skysift.scan(coarse, output=tmp_path / "scan.zarr"), tmp_path / "scan.fits")
    exported = WCS(fits.getheader(tmp_path / "scan.fits"))
    for found in (coarse.skysift.sky_coords(), exported.pixel_to_world(*np.indices(expected.shape)[::-1])):
        assert found.separation(expected).max() < 1e-3 * u.arcsec


def test_analyses_place_a_source_of_a_coarsened_cube_as_before(cube, tmp_path):
    coarse = cube.coarsen(x=2, y=2).sum()
    place = cube.skysift.wcs.pixel_to_world(50.3, 40.8)

    for part in (coarse, coarse.skysift.cutout(place, "0.6deg"), coarse.isel(y=slice(None, None, -1))):
        (row,) = skysift.detect(part, psf="gaussian:0.05deg")
        assert_allclose([row["x"], row["y"]], [50.3, 40.8], atol=0.1)
        assert_allclose([row["ra"], row["dec"]], [place.ra.deg, place.dec.deg], atol=2e-3)
    assert skysift.mosaic(coarse).counts.sum() == cube.counts.sum()


def test_coarsened_healpix_cells_are_refused():
    coarse = skysift.simulate((90, 180)).skysift.mosaic(nside=4).coarsen(cell=4).sum()
    with pytest.raises(skysift.InputError, match="no longer HEALPix pixel numbers"):
        coarse.skysift.sky_coords()
