import astropy.units as u
import astropy_healpix
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from grids import flat_pixels, healpix, image, solid_angles
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import map_coordinates

from skysift.sky.frames import CelestialFrame
from skysift.sky.interpolation import stencil
from skysift.sky.projection import projection_of, whole_region

ICRS = CelestialFrame("icrs")
GRIDS = {
    **{
        code: image((130, 170), 2.3, (40, 55), code, "galactic", 20)
        for code in ("TAN", "SIN", "ARC", "STG", "ZEA", "CAR", "SFL", "AIT", "MOL")
    },
    "other projection": image((130, 170), 0.3, (40, 0), "CEA"),
    "distorted": image((70, 90), 0.01, (359.9, -70), angle=50, sip=True),
    "fk4": image((70, 90), 0.01, (10, 89.8), frame="fk4"),
    "all sky": image((90, 180), 2, code="CAR", frame="ecliptic"),
    "healpix 1": healpix(1),
    "healpix": healpix(32),
    "disc": healpix(1024, "icrs", (0, 80, 4)),
}
every_grid = pytest.mark.parametrize("geometry", GRIDS.values(), ids=GRIDS)


def directions(count, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(3, count))
    return vectors / np.linalg.norm(vectors, axis=0)


@every_grid
def test_centres_and_areas_are_astropys(geometry):
    vectors, areas = projection_of(geometry).vectors_and_areas(whole_region(geometry.sizes), ICRS)

    expected = geometry.sky_coords().icrs.cartesian.xyz.value
    on_sky = np.isfinite(expected[0]) & np.isfinite(vectors[0])
    assert (np.isfinite(expected[0]) != np.isfinite(vectors[0])).sum() == 0
    assert_allclose(vectors[:, on_sky], expected[:, on_sky], atol=1e-10)
    measured = solid_angles(geometry)
    regular = measured > 0.01 * np.nanmedian(measured)  # a pixel that holds a singular point has no one scale
    assert_allclose(areas[regular], measured[regular], rtol=1e-3)


@every_grid
def test_directions_fall_in_astropys_pixels(geometry):
    projection, centres = projection_of(geometry), geometry.sky_coords().ravel()
    centres = centres[np.isfinite(centres.spherical.lat)]
    angles = np.random.default_rng(0).random((2, len(centres)))
    points = centres.directional_offset_by(angles[0] * 360 * u.deg, angles[1] * 3 * projection.scale * u.rad)

    x, y = np.floor(projection.positions(points.cartesian.xyz.value.copy()))

    height, width = (1, *geometry.sizes.values())[-2:]
    found = np.where((x >= 0) & (x < width) & (y >= 0) & (y < height), y * width + x, -1)
    assert_array_equal(found, flat_pixels(geometry, points))


@every_grid
def test_each_patch_holds_its_pixels(geometry):
    projection = projection_of(geometry)
    patches, vectors = (
        method(whole_region(geometry.sizes), ICRS) for method in (projection.patches, projection.vectors)
    )

    held = np.isnan(vectors[0])
    for centre, radius, start, stop in zip(
        patches.centres, patches.radii, patches.starts, patches.stops, strict=True
    ):
        part = tuple(map(slice, start, stop))
        held[part] |= np.linalg.norm(np.moveaxis(vectors, 0, -1)[part] - centre, axis=-1) < radius
    assert held.all()


def test_a_map_with_rows_on_the_poles_covers_the_sphere_once():
    geometry = image((181, 360), 1, code="CAR")
    areas = projection_of(geometry).vectors_and_areas(whole_region(geometry.sizes), ICRS)[1]
    assert_allclose(areas[[0, -1]].sum(axis=1), 2 * np.pi * (1 - np.cos(np.radians(0.5))), rtol=1e-4)
    assert_allclose(areas.sum(), 4 * np.pi, rtol=1e-4)


@pytest.mark.parametrize("nside", [1, 2, 8, 128])
def test_healpix_is_interpolated_as_healpix_does(nside):
    values, vectors = np.random.default_rng(1).random(12 * nside**2), directions(20_000)
    vectors[:2, :2000] *= 1 / nside  # close to the poles
    vectors /= np.linalg.norm(vectors, axis=0)

    found = stencil(projection_of(healpix(nside)), vectors).interpolate(lambda window: values[window["cell"]])

    place = SkyCoord(*vectors, representation_type="cartesian").spherical
    expected = astropy_healpix.interpolate_bilinear_lonlat(place.lon, place.lat, values, order="nested")
    assert_allclose(found, expected, atol=1e-6)


def test_an_image_is_interpolated_across_its_seam():
    geometry, vectors = image((18, 36), 10, code="CAR"), directions(5000)
    values = np.random.default_rng(1).random((18, 36))

    found = stencil(projection_of(geometry), vectors).interpolate(lambda w: values[w["y"], w["x"]])

    x, y = geometry.wcs().world_to_pixel(SkyCoord(*vectors, representation_type="cartesian"))
    assert_allclose(found, map_coordinates(values, [y.clip(0, 17), x], order=1, mode="grid-wrap"), atol=1e-6)
