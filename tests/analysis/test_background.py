import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from samples import make_cube, save
from skies import galactic_centre, sky_cube

import skysift


def drawn(mean, seed=0, **coords):
    dims = ("time", "y", "x")[-mean.ndim :]
    return xr.Dataset({"counts": (dims, np.random.default_rng(seed).poisson(mean))}, coords)


def spot(shape, y, x, sigma=1.2):
    rows, columns = np.indices(shape)
    return np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / (2 * sigma**2)) / (2 * np.pi * sigma**2)


@pytest.mark.parametrize("template", ["model", "exposure"])
def test_the_model_is_the_template_scaled_over_a_ring(template):
    shape = np.random.default_rng(1).uniform(1, 3, (30, 40))
    cube = xr.Dataset({"counts": (("y", "x"), np.round(40 * shape)), template: (("y", "x"), shape)})
    y, x = np.indices(shape.shape).reshape(2, -1)
    apart = np.hypot(y - y[:, None], x - x[:, None])
    ring = (apart > 3) & (apart <= 12)

    result = cube.skysift.background(radius="12px")

    assert_allclose(
        result.model.values.ravel(),
        shape.ravel() * (ring @ cube.counts.values.ravel()) / (ring @ shape.ravel()),
        rtol=1e-6,
    )
    assert_array_equal(result.counts, cube.counts)


@pytest.mark.parametrize("level", [0.003, 0.1, 10])
def test_flat_skies_give_no_more_false_sources_than_the_true_model(level):
    cube = drawn(np.full((12, 200, 200), level))
    true = len(skysift.detect(cube.assign(model=("time", [level] * 12)), radius="2px", alpha=3e-3))
    estimated = len(skysift.detect(skysift.background(cube, radius="20px"), radius="2px", alpha=3e-3))
    assert 0 < estimated <= true + 2 * np.sqrt(true)


@pytest.mark.parametrize("counts", [0, 1])
def test_empty_sky_gets_a_model_above_zero_and_unexposed_sky_is_masked(counts):
    cube = xr.Dataset(
        {"counts": (("y", "x"), np.zeros((90, 90), int)), "exposure": (("y", "x"), np.ones((90, 90)))}
    )
    cube.counts[80, 80], cube.exposure[:9] = counts, 0
    result = skysift.background(cube, radius="5px")
    assert (result.model[9:] > 0).all() and skysift.scan(result).skysift.summary()["masked"] == 810


def test_sources_and_excluded_pixels_stay_out_of_the_estimate(tmp_path):
    cloud = np.zeros((100, 100), "u1")
    cloud[60:80, 55:85] = 1
    fits.writeto(tmp_path / "cloud.fits", cloud)
    cube = drawn(2 + 5000 * spot((100, 100), 25, 25) + 0.7 * cloud)

    model = skysift.background(cube, radius="20px", exclude=tmp_path / "cloud.fits").model

    assert_allclose([model[20:30, 20:30].mean(), model[60:80, 55:85].mean()], 2, rtol=0.05)


@pytest.mark.parametrize("name", ["all sky", "healpix", "aitoff"])
@pytest.mark.parametrize("options", [{}, {"sum_bands": True}, {"over": "time"}, {"bands": 1}], ids=str)
def test_every_driver_gives_the_same_on_the_sphere(name, options, tmp_path, tiny_blocks):
    cube, scale = sky_cube(name, leading=(2, 2))
    path = save(cube, tmp_path / "cube.zarr", {"time": 1, cube.counts.dims[-1]: cube.counts.shape[-1] // 2})
    options = {"radius": f"{5 * scale}deg", **options}

    expected = skysift.background(cube, **options)

    assert expected.model.count() == skysift.scan(expected).skysift.summary()["tested"] > 0
    xr.testing.assert_allclose(skysift.background(path, output=tmp_path / "out.zarr", **options), expected)
    if name == "all sky":
        xr.testing.assert_allclose(skysift.background(cube.chunk(y=9), **options), expected)
    assert skysift.verify(tmp_path / "out.zarr")["ok"]


def test_the_galactic_ridge_gives_few_false_sources_and_keeps_the_real_ones(data):
    cube = galactic_centre(data).compute()
    draws = drawn(np.broadcast_to(cube.model.sum("energy"), (30, 200, 400)), sky=cube.sky, x=cube.x, y=cube.y)

    false = skysift.detect(skysift.background(draws, radius="2deg"), radius="2px")
    real = skysift.detect(skysift.background(cube[["counts"]], radius="2deg", sum_bands=True), radius="2px")

    assert len(false) <= 30
    known = skysift.detect(cube, radius="2px")
    assert sum(np.hypot(real["x"] - row["x"], real["y"] - row["y"]).min() < 2 for row in known) >= 13


def test_a_flare_is_found_in_its_week_and_steady_sources_are_not():
    mean = np.full((12, 80, 80), 0.3)
    for number, counts in enumerate([10, 30, 100, 1000, 30000]):
        mean += counts * spot((80, 80), 15, 10 + 15 * number)
    mean[7] += 60 * spot((80, 80), 55, 40)

    table = skysift.detect(skysift.background(drawn(mean), radius="3px", over="time"), radius="2px")

    assert [(row["time"], round(row["y"]), round(row["x"])) for row in table] == [(7, 55, 40)]


def test_the_cluster_and_point_sources_of_erosita(cli, data, tmp_path):
    folder = data / "erosita-efeds"
    cli(
        "ingest",
        "--counts",
        folder / "img_*",
        "--exposure",
        folder / "expmap_*",
        "--energy-edges",
        "300,600,1100,1600,2200,3500,5000,7000eV",
        "-o",
        "cube.zarr",
    )
    cli(
        "background",
        "cube.zarr",
        "--radius",
        "6arcmin",
        "--source-radius",
        "24arcsec",
        "--sum-bands",
        "-o",
        "flat.zarr",
    )

    table = skysift.detect(tmp_path / "flat.zarr", radius="24arcsec")

    on_point_source = (
        fits.getdata(folder / "mask.fits.gz")[table["y"].round().astype(int), table["x"].round().astype(int)]
        == 0
    )
    assert on_point_source.sum() >= 12
    assert np.hypot(table["x"] - 255.5, table["y"] - 255.5)[~on_point_source].min() < 15


def test_windows_that_cannot_work_are_refused():
    with pytest.raises(skysift.OptionError, match="twice the source radius"):
        skysift.background(make_cube(), radius="3px")
    with pytest.raises(skysift.InputError, match="two or more epochs"):
        skysift.background(make_cube(), radius="3px", over="time")


def test_a_faint_part_of_the_block_changes_no_window_of_a_bright_part(tiny_blocks):
    """Only the faint part needs the widest windows, and the ripples make each window's mean differ."""
    y, x = np.indices((60, 240))
    level = np.where(x < 150, 25 * (1 + 0.15 * np.sin(x / 5) * np.sin(y / 4)), 0.1)
    cube = xr.Dataset({"counts": (("y", "x"), np.random.default_rng(0).poisson(level))})

    whole, parts = (skysift.background(cube.chunk(x=n), radius="5px").model for n in (240, 120))

    assert_allclose(whole, parts, rtol=1e-6)


def test_nothing_to_learn_from_is_refused_unless_other_epochs_have_some(tiny_blocks):
    cube = drawn(np.full((3, 40, 40), 0.2))
    with pytest.raises(skysift.InputError, match="no pixel left to learn from at time=0"):
        skysift.background(cube, radius="8px", exclude=np.ones((40, 40), bool))

    second = (xr.DataArray([0, 1, 0], dims="time") + 0 * cube.counts).astype(bool)
    for form in (cube, cube.chunk(x=13)):
        model = skysift.background(form, radius="8px", exclude=second).model
        assert_allclose(model[1], cube.counts[[0, 2]].mean(), rtol=0.01)
