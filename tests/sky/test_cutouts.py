import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.nddata import Cutout2D
from astropy.wcs import WCS
from numpy.testing import assert_array_equal
from samples import make_cube
from skies import all_sky, header, on_healpix, on_image, pixel_centres

import skysift


@pytest.mark.parametrize("size", [1.1 * u.deg, (0.6 * u.deg, 84 * u.arcmin), 9 * u.deg])
def test_a_cutout_is_astropys(size):
    cards, position = header((20, 30)), SkyCoord(0.62, -0.23, unit="deg", frame="galactic").icrs
    cube = on_image(make_cube(), cards)

    part = cube.skysift.cutout(position, size)

    expected = Cutout2D(cube.counts[0].values, position, size, WCS(cards))
    assert_array_equal(part.counts[0], expected.data)
    assert (
        skysift.scan(part).skysift.wcs.pixel_to_world(1, 2).separation(expected.wcs.pixel_to_world(1, 2)).deg
        < 1e-9
    )


def test_a_cutout_runs_over_the_seam():
    cards = all_sky((18, 36))
    cube = on_image(make_cube((18, 36)), cards)

    part = cube.skysift.cutout(SkyCoord(179, 0, unit="deg", frame="galactic"), "40deg")

    rows, columns = slice(7, 11), [34, 35, 0, 1]
    assert_array_equal(part.counts, cube.counts[rows, columns])
    assert (
        part.skysift.sky_coords().separation(pixel_centres(cards, (18, 36))[rows, columns]).deg.max() < 1e-9
    )


def test_a_healpix_cutout_is_a_disc():
    cube, position = on_healpix(make_cube((3072,))), SkyCoord(10, 80, unit="deg")
    part = cube.skysift.cutout(position, "30deg")
    assert_array_equal(part.cell, np.flatnonzero(cube.skysift.sky_coords().separation(position).deg <= 15))


def test_cutouts_off_the_map_or_without_a_unit_are_refused():
    cube = on_image(make_cube(), header((20, 30)))
    with pytest.raises(skysift.InputError, match="no pixel near"):
        cube.skysift.cutout(SkyCoord(50, 50, unit="deg", frame="galactic"), "1deg")
    with pytest.raises(skysift.OptionError, match="unit"):
        cube.skysift.cutout(SkyCoord(0, 0, unit="deg", frame="galactic"), 1)


@pytest.mark.parametrize(
    ("axes", "frame"), [(("ELON", "ELAT"), "barycentricmeanecliptic"), (("SLON", "SLAT"), "supergalactic")]
)
def test_a_cutout_is_placed_in_the_images_own_frame(axes, frame):
    cube = on_image(make_cube((21, 31)), header((21, 31), 1, "TAN", (80, 5), axes))
    part = cube.skysift.cutout(SkyCoord(80, 5, unit="deg", frame=frame).icrs, "3deg")
    assert (part.x.values.tolist(), part.y.values.tolist()) == ([14, 15, 16], [9, 10, 11])
