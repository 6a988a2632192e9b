"""Sources on the poles of plate carrée and the rim of an Aitoff map, against plain oversampling."""

import numpy as np
import pytest
from astropy.coordinates import SkyCoord, angular_separation
from astropy.io import fits
from astropy.wcs import WCS

import skysift
from skysift.models import Gaussian, PointSource, Template

SIDE, SIGMA = 3.0, 5.0  # degrees
PLACES = [("CAR", 0, 90), ("CAR", 33, -89.2), ("AIT", 179, 86), ("AIT", 181, 75), ("AIT", 178, 35)]


def sky(folder, projection, lon, lat, fine=11):
    """A flat cube, and each pixel's share of a Gaussian. That is 0 where a centre is off the sky."""
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crpix = [f"GLON-{projection}", f"GLAT-{projection}"], [60.5, 30.5]
    wcs.wcs.cdelt = [-SIDE, SIDE]
    y, x = (np.mgrid[: 60 * fine, : 120 * fine] + 0.5) / fine - 0.5
    places = np.radians(wcs.wcs_pix2world(x, y, 0))
    light = np.exp(-0.5 * (np.degrees(angular_separation(*places, *np.radians([lon, lat]))) / SIGMA) ** 2)
    light = np.nan_to_num(light * (np.cos(places[1]) if projection == "CAR" else 1))
    shares = light.reshape(60, fine, 120, fine).sum(axis=(1, 3)) / light.sum()
    fits.writeto(file := folder / "flat.fits", np.ones((60, 120)), wcs.to_header())
    on_sky = np.isfinite(places[0, fine // 2 :: fine, fine // 2 :: fine])
    return skysift.read_fits(counts=str(file), model=str(file)).load(), shares * on_sky, on_sky


@pytest.mark.parametrize(("projection", "lon", "lat"), PLACES)
def test_a_source_keeps_its_light(projection, lon, lat, tmp_path):
    cube, shares, on_sky = sky(tmp_path, projection, lon, lat)
    at = SkyCoord(lon, lat, unit="deg", frame="galactic")

    point = PointSource(position=at, flux=1).render(cube, psf="gaussian:5deg")
    extended = Gaussian(position=at, flux=1, q=1, pa=0, sigma=4 / SIDE).render(cube, psf="gaussian:3deg")

    allowed = (
        0.05 if (projection, lat) == ("AIT", 86) else 0.015
    )  # the manual's limits, on the pole and off it
    for drawn in (np.asarray(point) * on_sky, np.asarray(extended) * on_sky):
        np.testing.assert_allclose(drawn, shares, atol=allowed * shares.max())
        assert drawn.sum() == pytest.approx(shares.sum(), rel=5e-3)


@pytest.mark.parametrize(("projection", "lon", "lat"), PLACES)
def test_a_fit_finds_a_source_by_itself(projection, lon, lat, tmp_path):
    cube, shares, _ = sky(tmp_path, projection, lon, lat)
    cube["counts"] = cube.counts.copy(data=np.random.default_rng(0).poisson(1 + 1e4 * shares))

    for source, psf in (
        (PointSource(), "gaussian:5deg"),
        (Gaussian(fixed={"q": 1, "pa": 0}), "gaussian:3deg"),
    ):
        fit = skysift.fit(cube, [source, Template()], psf=psf)

        assert fit.converged
        assert fit.total_flux == pytest.approx(1e4, abs=3.5 * fit.total_flux_error)
