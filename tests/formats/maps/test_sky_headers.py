import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.wcs import WCS, DistortionLookupTable
from numpy.testing import assert_allclose, assert_array_equal
from skies import header

import skysift

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SHAPE, STEP = (55, 108), 10 / 3  # a whole sky, with rows on the poles


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def whole_sky(counts, cards):
    fits.writeto("counts.fits", counts, cards, overwrite=True)
    fits.writeto("model.fits", np.ones(counts.shape), cards, overwrite=True)
    return skysift.read_fits(counts="counts.fits", model="model.fits")


def rounded_up(shape=SHAPE, step=3.33334):
    return header(shape, step, axes=("RA", "DEC"))


def test_the_shared_map_with_a_rounded_step_masks_nothing(shared):
    cube = skysift.read_fits(
        counts=shared / "cases/car_rounded.fits.gz", model=shared / "cases/carm_rounded.fits.gz"
    )
    summary = skysift.scan(cube).skysift.summary()
    assert (summary["masked"], summary["rejected"]) == (0, 1)


@pytest.mark.parametrize("form", ["CDELT", "CD", "PC", "south up"])
@pytest.mark.parametrize("width", [108, 109])  # the second has columns on the seam too
def test_a_step_that_was_rounded_up_leaves_the_poles_on_the_sky(form, width):
    cards = rounded_up((55, width))
    if form == "south up":
        cards["CDELT2"] *= -1
    elif form != "CDELT":
        cards[f"{form}1_1"], cards[f"{form}2_2"] = cards.pop("CDELT1"), cards.pop("CDELT2")

    cube = whole_sky(np.zeros((55, width), "i2"), cards)

    assert "mask" not in cube
    expected = np.linspace(-90, 90, 55) * (-1 if form == "south up" else 1)
    assert_allclose(cube.skysift.sky_coords().dec.deg[:, 0], expected, atol=1e-9)


def test_rows_that_truly_lie_beyond_the_poles_stay_masked():
    cube = whole_sky(np.zeros(SHAPE, "i2"), rounded_up(step=3.36))
    assert_array_equal(np.flatnonzero(~cube.mask.any("x")), [0, 54])


def test_apertures_reach_over_a_pole_whose_row_was_rounded():
    counts = np.random.default_rng(0).poisson(1, SHAPE)
    y, x = np.indices(SHAPE)
    centres = SkyCoord((53.5 - x) * STEP, np.linspace(-90, 90, 55)[y], unit="deg")
    counts[-1, 20] = 2000

    result = skysift.scan(whole_sky(counts, rounded_up()), radius="8deg").compute()

    for pixel in [(54, 0), (53, 70), (52, 20)]:
        inside = centres.separation(centres[pixel]).deg < 8
        assert result.residual[pixel] == counts[inside].sum() - inside.sum()


@pytest.mark.parametrize("how", [{"radius": "5deg"}, {"radius": "1.5px"}, {"psf": "gaussian:3deg"}])
@pytest.mark.parametrize(("row", "next_row", "dec"), [(0, 1, -90), (-1, -2, 90)])
def test_a_source_on_a_pole_has_a_position(how, row, next_row, dec):
    counts = np.ones(SHAPE, "i4")
    counts[row] = 20
    counts[row, 20] = 2000
    counts[next_row] = 30
    counts[next_row, 20 + 54] = 500  # on the far side, which draws the centroid over the pole

    source = skysift.detect(whole_sky(counts, rounded_up()), **how)[0]

    assert source["dec"] == pytest.approx(dec, abs=STEP)
    assert np.isfinite([source[name] for name in ("ra", "glon", "glat", "x", "y")]).all()


def distorted(name, values, kind="cpdis", centre=(10, 20)):
    wcs = WCS(header(values.shape, 0.01, "TAN", centre, ("RA", "DEC")))
    for axis in "12":
        table = DistortionLookupTable(np.full((4, 4), 3, "f4"), (1, 1), (1, 1), (10, 10))
        setattr(wcs, f"{kind}{axis}", table)
    hdus = wcs.to_fits()
    hdus[0].data = values
    hdus.writeto(name)
    return name


@pytest.mark.parametrize("kind", ["cpdis", "det2im"])
def test_an_image_with_distortion_tables_reports_no_sky_positions(kind):
    counts = np.ones((30, 30), "i2")
    counts[12, 17] = 200
    with pytest.warns(UserWarning, match="gives no sky positions"):
        cube = skysift.read_fits(
            counts=distorted("n.fits", counts, kind), model=distorted("m.fits", np.ones((30, 30)), kind)
        )

    (source,) = skysift.detect(cube, radius="1px")
    skysift.to_fits(cube, "out.fits")

    assert (source["x"], source["y"]) == pytest.approx((17, 12))
    assert not {"ra", "dec", "glon", "glat"} & set(source.colnames)
    assert not WCS(fits.getheader("out.fits")).has_celestial
    with pytest.raises(skysift.InputError, match="no sky coordinates"):
        cube.skysift.sky_coords()


@pytest.mark.filterwarnings("ignore:.*distortion")
def test_distorted_images_are_still_told_apart_and_one_leaves_a_stack_without_a_sky():
    values = np.ones((30, 30), "i2")
    fits.writeto("plain.fits", values, header(values.shape, 0.01, "TAN", (10, 20), ("RA", "DEC")))
    distorted("here.fits", values)

    with pytest.raises(skysift.InputError, match="different grids"):
        skysift.read_fits(counts="here.fits", model=distorted("there.fits", values, centre=(11, 20)))
    assert "sky" not in skysift.read_fits(counts=["plain.fits", "here.fits"], stack="time").coords


def test_a_header_that_only_names_a_missing_distortion_file_keeps_its_sky():
    fits.writeto("a.fits", np.ones((5, 5), "i2"), header((5, 5), D2IMFILE="N/A"))
    assert skysift.read_fits("a.fits").skysift.sky_coords()[2, 2].b.deg == pytest.approx(0)
