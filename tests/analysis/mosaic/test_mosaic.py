import astropy.units as u
import dask
import numpy as np
import pytest
import xarray as xr
from astropy.coordinates import SkyCoord
from grids import cube_on, flat_pixels, healpix, image, solid_angles
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from samples import save
from scipy.optimize import minimize
from scipy.special import xlogy
from scipy.stats import poisson

import skysift
from skysift.errors import InputError
from skysift.models import PointSource, Template
from skysift.schema import band_coords


@pytest.fixture(autouse=True)
def many_blocks(monkeypatch):
    monkeypatch.setattr("skysift.analysis.mosaic.api._BLOCK_SIDE", 32)
    monkeypatch.setattr("skysift.analysis.mosaic.visits.PIECE_SIDE", 96)


def random_cube(geometry, seed=0, **leading):
    random, shape = np.random.default_rng(seed), (*leading.values(), *geometry.sizes.values())
    model = random.uniform(1, 3, shape)
    on_sky = np.isfinite(geometry.sky_coords().spherical.lat)
    usable = (random.random(shape) > 0.1) & on_sky
    exposure = random.uniform(500, 900, shape)
    return cube_on(
        geometry, leading, counts=random.poisson(model), model=model, exposure=exposure, mask=usable
    )


def plain_mosaic(pairs, target):
    """Counts, model and exposure × area of (geometry, cube) pairs, by astropy's pixels."""
    sums = np.zeros((3, np.prod(list(target.sizes.values()))))
    for geometry, cube in pairs:
        places = flat_pixels(target, geometry.sky_coords())
        used = (places >= 0) & cube.mask.values.ravel()
        for total, values in zip(
            sums, (cube.counts, cube.model, cube.exposure * solid_angles(geometry)), strict=True
        ):
            np.add.at(total, places[used], values.values.ravel()[used])
    return sums.reshape(3, *target.sizes.values())


# Across the seams of both frames, over a pole, and the whole sky.
SOURCES = [
    image((100, 130), 0.31, (180.3, 1.7), "TAN", "galactic", 33),
    image((120, 90), 0.37, (11.1, 84.2), "SIN", "icrs", -71),
    image((70, 60), 0.33, (359.2, -20.3), "TAN", "fk4", 5, sip=True),
    image((101, 203), 1.61, (13.3, 0), "MOL", "ecliptic"),
    healpix(64, "barycentricmeanecliptic"),
    healpix(128, "icrs", (190.2, -83.1, 12)),
]
TARGETS = {
    "all sky": image((90, 180), 2, code="CAR", frame="galactic"),
    "aitoff": image((84, 165), 2, code="AIT"),
    "pole": image((70, 90), 1.7, (40, 88), "TAN", angle=10),
    "other projection": image((40, 100), 1.7, (170, 0), "CEA", "galactic"),
    "healpix": healpix(32),
    "disc": healpix(32, "icrs", (0, 60, 50)),
}


@pytest.fixture(scope="module")
def pointings():
    return [(geometry, random_cube(geometry, seed)) for seed, geometry in enumerate(SOURCES)]


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_each_pixel_goes_whole_to_the_pixel_that_holds_its_centre(pointings, target):
    cubes = [cube for _, cube in pointings]

    result = skysift.mosaic(cubes, like=cube_on(target, counts=0))

    counts, model, exposure = plain_mosaic(pointings, target)
    assert_array_equal(result.counts, counts)
    assert_allclose(result.model, model)
    areas = solid_angles(target)
    assert_allclose(result.exposure.values[areas > 0], (exposure / areas)[areas > 0], rtol=2e-3)
    summary = result.skysift.summary()
    assert summary["counts_input"] == sum(int(cube.counts.sum()) for cube in cubes)
    assert summary["counts_masked"] == sum(int(cube.counts.where(~cube.mask).sum()) for cube in cubes)
    assert summary["counts_total"] == counts.sum()
    assert summary["counts_outside"] == summary["counts_input"] - summary["counts_masked"] - counts.sum()


places = st.tuples(st.floats(0, 360), st.sampled_from([-90, -89.5, -40, 0, 20, 85, 90]))
some_grid = st.one_of(
    st.builds(
        image,
        st.tuples(st.integers(1, 40), st.integers(1, 40)),
        st.just(2.0),
        places,
        st.sampled_from(["TAN", "ZEA", "STG", "CAR", "AIT"]),
        st.sampled_from(["icrs", "galactic"]),
        st.sampled_from([0, 30, 90]),
    ),
    st.builds(lambda place: healpix(32, "icrs", (*place, 9)), places),
)


@given(st.lists(some_grid, min_size=1, max_size=3))
def test_without_a_grid_no_count_is_lost(geometries):
    geometries.sort(key=lambda geometry: "cell" in geometry.sizes)  # the coarsest comes first
    cubes = [cube_on(geometry, counts=1) for geometry in geometries]
    assert skysift.mosaic(cubes).counts.sum() == sum(cube.counts.size for cube in cubes)


def test_tiles_of_one_image_are_put_back_together():
    whole = random_cube(image((70, 90), 0.01, (30, 40), angle=20), energy=3).drop_vars("mask")
    tiles = [
        whole.isel(y=y, x=x) for y in (slice(40, 70), slice(0, 40)) for x in (slice(25, 90), slice(0, 25))
    ]

    result = skysift.mosaic(tiles)

    assert_array_equal(result.counts, whole.counts)
    assert_allclose(result.exposure, whole.exposure)
    assert result.skysift.sky_coords().separation(whole.skysift.sky_coords()).max() < 1e-6 * u.arcsec


def test_centres_on_the_edges_of_the_output_all_fall_the_same_way():
    cube = cube_on(image((80, 80), 0.013, (123.4, 56.7)), counts=1)
    result = skysift.mosaic(cube, like=cube_on(image((81, 81), 0.013, (123.4, 56.7)), counts=0))
    assert_array_equal(result.counts[1:, 1:], 1)


@pytest.mark.parametrize("geometry", [image((60, 80), 0.5, (10, 70)), image((180, 360), 1, code="CAR")])
def test_a_whole_factor_rebins_exactly(geometry):
    cube = random_cube(geometry).drop_vars(["mask", "exposure"])
    size = 2 * abs(geometry.wcs().wcs.cdelt[0])

    result = cube.skysift.mosaic(pixel_size=size)

    assert_array_equal(result.counts, cube.counts.coarsen(x=2, y=2).sum())
    assert_allclose(result.exposure, 1, rtol=1e-3)


def test_stores_and_any_chunking_give_the_same_mosaic(tmp_path, cli):
    cubes = [
        random_cube(image((70, 60), 0.02, (1 - i, 3), angle=25 * i), i, time=2, energy=3) for i in range(3)
    ]
    for i, cube in enumerate(cubes):
        save(cube, tmp_path / f"p{i}.zarr", {"x": 17, "energy": 2})
    expected = skysift.mosaic(cubes)

    with dask.config.set(scheduler="sync"):
        xr.testing.assert_equal(skysift.mosaic([cube.chunk(y=9) for cube in cubes]).compute(), expected)
    summary = cli("mosaic", "p*.zarr", "-o", "all.zarr", "--json")
    xr.testing.assert_equal(skysift.open_cube(tmp_path / "all.zarr").compute(), expected)
    assert summary["counts_total"] == expected.counts.sum()

    summed = skysift.mosaic([cubes[0].chunk(), *cubes[1:]], bands=[0, 2], sum_bands=True, sum_time=True)
    assert_array_equal(summed.counts, expected.counts.isel(energy=[0, 2]).sum(["time", "energy"]))
    assert summed.skysift.summary()["counts_input"] == sum(int(c.counts[:, ::2].sum()) for c in cubes)


def test_units_uncertainties_and_psf_scales_merge():
    grid = image((4, 5), 0.1)
    first = cube_on(grid, counts=1, model=2.0, exposure=3000.0, uncertainty=0.5, psf_scale=2.0)
    second = cube_on(grid, counts=1, model=2.0, exposure=1.0, uncertainty=0.25)
    first.exposure.attrs["units"], second.exposure.attrs["units"] = "s", "ks"

    result = skysift.mosaic([first, second])

    assert result.exposure.units == "s"
    assert_allclose(result.exposure, 4000)
    assert_allclose(result.uncertainty, 0.75)
    assert_allclose(result.psf_scale, (3 * 2 + 1) / 4)


def test_counts_beyond_32_bits_are_kept(tmp_path):
    cube = cube_on(image((2, 2), 0.1), counts=np.int32(2**30))
    for output in (None, tmp_path / "sum.zarr"):
        assert skysift.mosaic(cube, pixel_size=0.2, output=output).counts.values.item() == 2**32


def pointing(seed, centre, angle, source=None):
    """Vignetted, with a gap, and with the light of a source of σ = 0.03° that the model lacks."""
    geometry = image((150, 150), 0.01, centre, angle=angle)
    y, x = np.indices((150, 150)) - 74.5
    exposure = 1000 * (1 + seed) * np.exp(-(x**2 + y**2) / 9000) * (abs(x - 20) > 1.5)
    expected = model = exposure * 1e-3
    if source is not None:
        distance = geometry.sky_coords().separation(source).deg
        expected = model + 3.0 * exposure * np.exp(-(distance**2) / 0.0018) / (0.0018 * np.pi) * 1e-4
    counts = np.random.default_rng(seed).poisson(expected)
    return cube_on(geometry, counts=counts, model=model, exposure=exposure)


POINTINGS = [((359.8, 40.1), 17), ((0.4, 40.3), 45), ((0.1, 39.7), -61)]


@pytest.mark.parametrize("pixel_size", [None, 0.017])
def test_a_source_free_mosaic_rejects_as_often_as_expected(pixel_size):
    result = skysift.mosaic([pointing(i, *place) for i, place in enumerate(POINTINGS)], pixel_size=pixel_size)

    summary = skysift.scan(result, alpha=0.05, expected_false=True).skysift.summary()

    low, high = poisson.interval(0.999, summary["expected_false"])
    assert low <= summary["rejected"] <= high and low > 100


@pytest.mark.parametrize("pixel_size", [None, 0.013])
def test_a_source_in_the_overlap_has_its_flux_and_position(pixel_size):
    source = SkyCoord(0.123, 40.047, unit="deg")
    cubes = [pointing(i, *place, source) for i, place in enumerate(POINTINGS)]

    result = skysift.mosaic(cubes, pixel_size=pixel_size)

    offsets = np.array([a.deg for a in source.spherical_offsets_to(result.skysift.sky_coords())])
    near = np.hypot(*offsets) < 0.15
    counts, model, exposure = (result[name].values[near] for name in ("counts", "model", "exposure"))
    area = (pixel_size or 0.01) ** 2

    def cash(guess):
        squared = ((offsets[:, near] - guess[1:, None] * 1e-3) ** 2).sum(axis=0)
        expected = model + guess[0] * exposure * np.exp(-squared / 0.0018) / (0.0018 * np.pi) * area
        return (expected - xlogy(counts, expected)).sum()

    flux, *millidegrees = minimize(cash, [1, 5, 5], method="Nelder-Mead").x
    assert abs(flux / 3.0 - 1) < 0.03 and np.hypot(*millidegrees) < 1
    fit = skysift.fit(result, [Template(), PointSource(position=source)], psf="gaussian:0.03deg")
    assert abs(fit.total_flux / 3.0 - 1) < 0.03
    (row,) = skysift.detect(result, psf="gaussian:0.03deg")
    assert abs(row["flux"] / 3.0 - 1) < 0.03
    found = source.spherical_offsets_to(SkyCoord(row["ra"], row["dec"], unit="deg"))
    assert (
        np.hypot(*(np.array([a.deg for a in found]) - np.array(millidegrees) / 1e3))
        < 0.3 * row["position_err"]
    )


def with_bands(cube, *edges):
    return cube.assign_coords(band_coords(edges[:-1], edges[1:], "keV"))


def test_cubes_that_do_not_go_together_are_refused():
    grid = image((4, 5), 0.1)
    cube = with_bands(random_cube(grid, energy=2), 1, 2, 4)
    seconds = cube.assign(exposure=cube.exposure.assign_attrs(units="s"))
    cases = {
        "different bands": [cube, with_bands(cube, 1, 3, 4)],
        "different epochs.*sum-time": [cube, cube.expand_dims(time=2)],
        "has none": [cube, cube.drop_vars("model")],
        "named twice": [cube, cube],
        "no sky coordinates": [cube, cube.drop_vars("sky").drop_attrs()],
        "would be smaller.*--pixel-size 0.2deg": [cube, random_cube(image((4, 5), 0.2), energy=2)],
        "cannot be converted": [seconds, cube.assign(exposure=cube.exposure.assign_attrs(units="cm2 s"))],
        "cube 2: counts holds -1": [cube, cube.assign(counts=cube.counts * 0 - 1)],
    }
    for message, cubes in cases.items():
        with pytest.raises(InputError, match=message):
            skysift.mosaic(cubes)


def test_three_xmm_cameras_add_up(data, tmp_path):
    folder = data / "xmm-cameras"
    cameras = [
        skysift.read_fits(
            counts=folder / f"{name}-counts.fits.gz",
            exposure=folder / f"{name}-exposure.fits.gz",
            output=tmp_path / f"{name}.zarr",
        )
        for name in ("pn", "mos1", "mos2")
    ]

    result = skysift.mosaic(tmp_path / "*.zarr", output=tmp_path / "out" / "all.zarr")

    assert result.skysift.summary()["counts_total"] == 51_806
    assert_array_equal(result.counts, sum(camera.counts for camera in cameras))
    masked = skysift.read_fits(tmp_path / "out" / "all.zarr", exclude=folder / "sources.reg")
    assert not masked.mask[276, 258] and 2000 < (~masked.mask).sum() < 5000


@pytest.mark.parametrize(("shape", "centre"), [((10, 200), 340), ((10, 360), 0), ((180, 360), 180)])
def test_a_wide_plate_carree_is_rebinned_in_place(shape, centre):
    cube = random_cube(image(shape, 1.0, (centre, 0), "CAR", "galactic"))
    found = skysift.mosaic(cube, pixel_size="2deg")
    assert_array_equal(found.counts, cube.counts.where(cube["mask"], 0).coarsen(x=2, y=2).sum())
