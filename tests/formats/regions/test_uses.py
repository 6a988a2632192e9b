"""Region files where a mask, an exclusion or a list of positions is taken."""

import gzip

import numpy as np
import pytest
from astropy.io import fits
from grids import cube_on, healpix, image, make_wcs
from numpy.testing import assert_allclose, assert_array_equal
from regions import PixCoord, Regions

import skysift
from skysift.errors import InputError

Y, X = np.indices((60, 80))
NEAR = np.hypot(X - 30, Y - 20) < 6.2


@pytest.fixture
def counts(tmp_path):
    """Binned by 4 from physical (1001, 2001), with a source at x = 30, y = 20."""
    header = make_wcs(X.shape, 0.001, (83.6, 22.0)).to_header()
    header.update(LTM1_1=0.25, LTM2_2=0.25, LTV1=0.5 - 1000.5 / 4, LTV2=0.5 - 2000.5 / 4)
    expected = 2 + 300 * np.exp(-((X - 30) ** 2 + (Y - 20) ** 2) / 2)
    fits.writeto(tmp_path / "counts.fits", np.random.default_rng(0).poisson(expected).astype("i4"), header)
    fits.writeto(tmp_path / "model.fits", np.full(X.shape, 2.0), header)
    return tmp_path / "counts.fits"


def around_the_source(system):
    lon, lat = make_wcs(X.shape, 0.001, (83.6, 22.0)).pixel_to_world_values(30, 20)
    numbers = {"image": "31,21,6.2", "physical": "1122.5,2082.5,24.8", "icrs": f"{lon},{lat},0.0062"}
    return f"{system}\ncircle({numbers[system]}) # text={{Crab}}\n"


@pytest.mark.parametrize("system", ["image", "physical", "icrs"])
def test_regions_mask_exclude_and_match(system, counts, tmp_path):
    (regions := tmp_path / "a.reg").write_text(around_the_source(system))

    assert_array_equal(skysift.read_fits(counts, mask=regions).mask, NEAR)
    assert_array_equal(skysift.read_fits(counts, exclude=regions).mask, ~NEAR)

    cube = skysift.read_fits(counts, model=tmp_path / "model.fits", output=tmp_path / "cube.zarr")
    part = cube.isel(x=slice(10, 70), y=slice(5, None))
    learnt, expected = (
        skysift.background(part, radius="20px", exclude=exclude) for exclude in (regions, NEAR[5:, 10:70])
    )
    assert_array_equal(learnt.model, expected.model)
    (row,) = skysift.detect(part, psf="gaussian:1px", match=regions)
    assert row["match_name"] == "Crab" and row["match_distance"] < 2e-4


def test_our_own_regions_are_read_back(counts, tmp_path):
    cube = skysift.read_fits(counts, model=tmp_path / "model.fits")
    found = skysift.detect(cube, radius="3px", output=tmp_path / "found.reg")

    mask = skysift.read_fits(counts, mask=tmp_path / "found.reg").mask

    assert_array_equal(mask, np.hypot(X - found["x"][0], Y - found["y"][0]) < 3)
    assert_allclose(
        skysift.detect(cube, radius="3px", match=tmp_path / "found.reg")["match_distance"], 0, atol=1e-6
    )


def test_regions_are_known_by_their_content_however_they_were_saved(counts, tmp_path):
    text = "\ufeff" + around_the_source("image").upper().replace("\n", " \r\n")
    (tmp_path / "sources.txt").write_text(text, encoding="utf-8")
    (tmp_path / "sources.reg.gz").write_bytes(gzip.compress(text.encode()))
    for name in ("sources.txt", "sources.reg.gz"):
        assert_array_equal(skysift.read_fits(counts, mask=tmp_path / name).mask, NEAR)


def test_physical_coordinates_survive_an_export(counts, tmp_path):
    (regions := tmp_path / "a.reg").write_text(around_the_source("physical"))
    skysift.to_fits(skysift.read_fits(counts).isel(x=slice(10, None, 2)), tmp_path / "part.fits")
    assert_array_equal(skysift.read_fits(tmp_path / "part.fits", mask=regions).mask, NEAR[:, 10::2])


def test_regions_that_cannot_mean_what_they_say_are_refused(counts, tmp_path):
    (holes := tmp_path / "holes.reg").write_text("image\n-circle(31,21,6.2)")
    (physical := tmp_path / "physical.reg").write_text("circle(10,10,5)")
    assert_array_equal(skysift.read_fits(counts, mask=holes).mask, ~NEAR)

    with pytest.raises(InputError, match=r"only exclusions.*--mask"):
        skysift.read_fits(counts, exclude=holes)
    with pytest.raises(InputError, match="holds regions"):
        skysift.read_fits(counts, exposure=holes)
    with pytest.warns(match="no pixel"):
        skysift.read_fits(counts, exclude=physical)
    for geometry, message in [
        (healpix(4), "HEALPix map does not have"),
        (image((9, 9), 1), "from a FITS image"),
    ]:
        with pytest.raises(InputError, match=message):
            skysift.background(cube_on(geometry, counts=1), radius="3px", exclude=physical)


@pytest.mark.parametrize(
    "name", ["regions/ciao-physical.reg", "regions/nustar-fk5.reg", "xmm-cameras/sources.reg"]
)
def test_real_files_give_the_masks_of_the_regions_package(name, data, tmp_path):
    wcs = make_wcs((512, 512), 2.46 / 3600, (84.9, -69.7), frame="fk5")
    header, text, shift = wcs.to_header(), (data / name).read_text(), 0
    if "physical" in name:  # which the package reads only as image coordinates
        header.update(LTV1=-3800.0, LTV2=-3800.0)
        text, shift = "image\n" + text, 3800
    fits.writeto(tmp_path / "counts.fits", np.zeros((512, 512), "i2"), header)

    mask = skysift.read_fits(tmp_path / "counts.fits", mask=data / name).mask

    shapes = [r.to_pixel(wcs) if hasattr(r, "to_pixel") else r for r in Regions.parse(text, format="ds9")]
    pixels = PixCoord(*(np.indices((512, 512))[::-1] + shift))
    assert_array_equal(mask, np.any([shape.contains(pixels) for shape in shapes], axis=0))
    assert mask.sum() > 300
