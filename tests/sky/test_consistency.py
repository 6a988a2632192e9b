"""xarray combines any Datasets of one shape. Those of different skies are refused, and the rest work."""

import numpy as np
import pytest
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.io import fits
from numpy.testing import assert_allclose
from samples import make_cube, save
from skies import header, on_healpix

import skysift
from skysift import InputError

SHAPE = (31, 31)


def pointing(folder, name, centre, **cards):
    """A source at the pixel (20, 10)."""
    counts = np.random.default_rng(0).poisson(1.0, SHAPE)
    counts[10, 20] += 200
    cards = header(SHAPE, 0.02, "TAN", centre, ("RA", "DEC"), **cards)
    files = {role: folder / f"{name}-{role}.fits" for role in ("counts", "model")}
    fits.writeto(files["counts"], counts, cards)
    fits.writeto(files["model"], np.ones(SHAPE), cards)
    return skysift.read_fits(**files, output=folder / f"{name}.zarr")


@pytest.fixture(scope="module")
def pointings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pointings")
    respelled = {"CDELT1": 1.0, "CDELT2": 1.0, "PC1_1": -0.02000001, "PC2_2": 0.02}
    return (
        pointing(folder, "first", (83.0, 22.0)),
        pointing(folder, "other", (83.0, 22.04)),
        pointing(folder, "respelled", (83.0, 22.0), **respelled),
    )


COMBINATIONS = {
    "concat": lambda a, b: xr.concat([a, b], "time"),
    "one of a concat": lambda a, b: xr.concat([a, b], "time").isel(time=1),
    "assign": lambda a, b: a.assign(model=b.model),
    "scaled": lambda a, b: a.assign(model=2 * b.model),
    "sum of models": lambda a, b: a.assign(model=(a.model + b.model) / 2),
    "mask": lambda a, b: a.assign(mask=b.model > 0),
    "sum": lambda a, b: a + b,
    "merge": lambda a, b: xr.merge([a.counts, b.model], compat="override"),
}
USES = {
    "scan": skysift.scan,
    "detect": lambda cube: skysift.detect(cube, radius="2px"),
    "fit": skysift.fit,
    "moments": lambda cube: skysift.moments(cube, of="x"),
    "wcs": lambda cube: cube.skysift.wcs,
    "plot": lambda cube: cube.skysift.plot(),
}


@pytest.mark.parametrize("combine", COMBINATIONS)
@pytest.mark.parametrize("use", USES)
def test_two_pointings_are_refused(pointings, combine, use):
    first, other, _ = pointings
    with pytest.raises(InputError, match=r"different skies.*shifted by up to 2 pixels"):
        USES[use](COMBINATIONS[combine](first, other))


@pytest.mark.parametrize("combine", COMBINATIONS)
def test_the_mixture_is_still_refused_from_a_store_which_still_opens(pointings, combine, tmp_path):
    first, other, _ = pointings
    path = save(COMBINATIONS[combine](first, other), tmp_path / "mixed.zarr")
    assert skysift.open_cube(path).counts.sum() > 0
    for form in (path, skysift.open_cube(path), xr.open_zarr(path)):
        with pytest.raises(InputError, match="different skies"):
            skysift.scan(form)


@pytest.mark.parametrize("combine", COMBINATIONS)
@pytest.mark.parametrize("second", [0, 2], ids=["itself", "another spelling"])
def test_one_grid_is_combined_freely(pointings, combine, second):
    table = skysift.detect(COMBINATIONS[combine](pointings[0], pointings[second]), radius="2px")
    assert len(table) == (2 if combine == "concat" else 1)
    assert_allclose([table["x"], table["y"]], np.tile([[20], [10]], len(table)), atol=0.1)
    if "ra" in table.colnames:
        assert_allclose(table["dec"], 22 - 5 * 0.02, atol=0.002)


def test_a_store_without_marks_gets_them_as_it_is_opened(pointings, tmp_path):
    def unmarked(cube, name):
        bare = cube.drop_attrs().assign_coords(sky=cube.sky.astype("int64"))
        return skysift.open_cube(save(bare, tmp_path / name))

    first, other = unmarked(pointings[0], "a.zarr"), unmarked(pointings[1], "b.zarr")
    for mixed in (first.assign(model=other.model), first + other):
        with pytest.raises(InputError, match="different skies"):
            skysift.scan(mixed)
    with pytest.raises(InputError, match="swapped"):
        skysift.scan(first.rename(x="y", y="x"))
    assert "sky" in (first + pointings[0]).coords


def test_swapped_names_are_refused_and_a_transposition_is_not(pointings):
    cube = pointings[0]
    for swapped in (cube.rename(x="y", y="x"), cube.assign(model=cube.model.rename(x="y", y="x"))):
        with pytest.raises(InputError, match="x and y were swapped"):
            skysift.detect(swapped, radius="2px")
    assert skysift.detect(cube.transpose("x", "y"), radius="2px")["x"][0] == pytest.approx(20, abs=0.1)


def test_results_and_single_arrays_know_their_sky(pointings):
    first, other, _ = pointings
    calls = [
        lambda: skysift.pvalue(first.counts, other.model),
        lambda: skysift.nll(first.counts, other.model),
        lambda: skysift.fit(first, exclude=other.counts > 50),
        lambda: skysift.moments(first, of="x", weights=other.model),
        lambda: skysift.scan(first.assign(model=skysift.fit(other).model)),
        lambda: skysift.scan(first.assign(mask=skysift.scan(other).residual == 0)),
    ]
    for call in calls:
        with pytest.raises(InputError, match="different skies"):
            call()
    skysift.scan(first.assign(model=other.model.drop_attrs()))


def test_healpix_maps_in_two_frames_are_refused():
    cube = make_cube((1, 768)).squeeze("y")
    galactic, equatorial = (skysift.background(on_healpix(cube, f), radius="40deg") for f in ("gal", "icrs"))
    with pytest.raises(InputError, match="the frame is icrs against galactic"):
        skysift.scan(galactic.assign(model=equatorial.model))


def test_a_cutout_over_the_seam_is_one_sky():
    part = skysift.simulate((90, 180)).skysift.cutout(SkyCoord(180, 0, unit="deg", frame="galactic"), "20deg")
    assert skysift.scan(part).skysift.summary()["tested"] == 100


@pytest.mark.parametrize("seed", range(4))
def test_any_sky_is_saved_as_netcdf(seed, tmp_path):
    cube = pointing(tmp_path, "cube", (10.0 * seed, 0.0))
    for number, dataset in enumerate((cube, skysift.scan(cube), xr.open_zarr(tmp_path / "cube.zarr"))):
        dataset.to_netcdf(tmp_path / f"{number}.nc", engine="scipy")
        with xr.open_dataset(tmp_path / f"{number}.nc") as saved:
            assert saved.skysift.wcs.wcs.crval[0] == 10.0 * seed
