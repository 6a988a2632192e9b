import astropy_healpix
import numpy as np
import pytest
from astropy.io import fits
from grids import cube_on, flat_pixels, healpix, image, make_wcs, solid_angles
from numpy.testing import assert_allclose, assert_array_equal
from samples import save

import skysift
from skysift.errors import InputError
from skysift.schema import band_coords


def smooth(geometry):
    x, y, z = geometry.sky_coords().icrs.cartesian.xyz.value
    return 3 + x + y * z


def stored(folder, name, geometry, **variables):
    return save(cube_on(geometry, **variables), folder / f"{name}.zarr", dict.fromkeys(geometry.sizes, 5000))


GRIDS = {
    "pole": image((40, 50), 0.7, (20, 87), angle=30),
    "seam": image((30, 60), 0.8, (180, 0), "CAR", "galactic"),
    "coarse": image((12, 15), 4.3, (100, -50), "ZEA", "ecliptic"),
    "healpix": healpix(16, "icrs"),
    "disc": healpix(128, "icrs", (0, -85, 10)),
}
MAPS = {"image": image((180, 360), 1, code="CAR", frame="galactic"), "healpix": healpix(64)}


@pytest.mark.parametrize("target", GRIDS.values(), ids=GRIDS)
@pytest.mark.parametrize("source", MAPS.values(), ids=MAPS)
def test_each_map_is_resampled_as_its_kind_asks(source, target, tmp_path):
    values, mask = smooth(source), np.random.default_rng(0).random(tuple(source.sizes.values())) > 0.3
    model = values * solid_angles(source)
    maps = stored(
        tmp_path,
        "maps",
        source,
        exposure=values,
        psf_scale=values,
        model=model,
        uncertainty=model / 9,
        mask=mask,
    )
    roles = dict.fromkeys(("exposure", "psf_scale", "model", "uncertainty", "mask"), maps)

    cube = skysift.read_fits(counts=stored(tmp_path, "counts", target, counts=0), resample=True, **roles)

    assert_allclose(cube.exposure, smooth(target), rtol=2e-3)
    assert_allclose(cube.psf_scale, smooth(target), rtol=2e-3)
    assert_allclose(cube.model, smooth(target) * solid_angles(target), rtol=4e-3)
    assert_allclose(cube.uncertainty, cube.model / 9, rtol=1e-6)
    assert_array_equal(cube.mask.values.ravel(), mask.ravel()[flat_pixels(source, target.sky_coords())])


def test_a_finer_model_keeps_the_counts_of_a_narrow_source(tmp_path):
    fine, coarse = image((200, 200), 0.01, angle=20), image((12, 12), 0.083)
    y, x = np.indices((200, 200))
    model = np.exp(-((x - 103.2) ** 2 + (y - 91.7) ** 2) / 4)

    cube = skysift.read_fits(
        counts=stored(tmp_path, "counts", coarse, counts=0),
        model=stored(tmp_path, "m", fine, model=model),
        resample=True,
    )

    assert_allclose(cube.model.sum(), model.sum(), rtol=1e-3)


@pytest.mark.parametrize("sky", [image((180, 360), 1, code="CAR"), healpix(64)])
def test_a_small_fine_map_on_the_whole_sky_costs_only_its_own_part(sky, tmp_path):
    field = image((400, 400), 0.01, (30.2, 40.3))
    maps = stored(tmp_path, "maps", field, model=solid_angles(field), exposure=2.0)

    with pytest.warns(match="covers about 1%"):
        cube = skysift.read_fits(
            counts=stored(tmp_path, "counts", sky, counts=0), model=maps, exposure=maps, resample=True
        )

    assert_array_equal(cube.exposure.values.ravel(), 2.0 * (flat_pixels(field, sky.sky_coords()) >= 0))
    inside = np.isfinite(cube.model.values)
    assert_allclose(cube.model.values[inside], solid_angles(sky)[inside], rtol=1e-6)
    assert inside.sum() > 6


def test_a_map_on_another_grid_needs_the_option_and_masks_what_it_lacks(tmp_path):
    counts = stored(tmp_path, "counts", image((20, 40), 0.1), counts=1)
    for name, centre in {"half": (1, 0), "far": (90, 0)}.items():
        fits.writeto(
            tmp_path / f"{name}.fits", np.ones((30, 10)), make_wcs((30, 10), 0.2, centre).to_header()
        )
    half = tmp_path / "half.fits"

    with pytest.raises(InputError, match=r"different grids.*--resample"):
        skysift.read_fits(counts=counts, exposure=half)
    with pytest.raises(InputError, match=r"far.fits.* covers none"):
        skysift.read_fits(counts=counts, exposure=tmp_path / "far.fits", resample=True)
    for role in ("exposure", "model", "mask"):
        with pytest.warns(match="covers about 50%"):
            cube = skysift.read_fits(counts=counts, resample=True, **{role: half})
        assert cube.skysift.summary()["counts_total"] == 400
    assert_array_equal(
        skysift.read_fits(counts=counts, exclude=half, resample=True).mask[0], np.arange(40) >= 20
    )


def test_counts_are_never_resampled(tmp_path):
    names = [stored(tmp_path, f"c{i}", image((5, 5), 0.1, (i, 0)), counts=1) for i in range(2)]
    with pytest.raises(InputError, match="mosaic"):
        skysift.read_fits(counts=names, resample=True)


def test_a_store_serves_as_a_dataset_or_by_its_variables(tmp_path):
    grid, values = image((6, 7), 0.1), np.arange(84.0).reshape(2, 6, 7)
    cube = cube_on(
        grid, {"energy": 2}, counts=values, model=values + 1, uncertainty=values / 5, other=values + 7
    )
    cube = cube.assign(psf_scale=(("y", "x"), values[0] + 1), mask=(("x", "y"), values[0].T % 3 > 0))
    store = save(cube.assign_coords(band_coords([1, 2], [2, 4], "keV")), tmp_path / "cube.zarr")

    whole = skysift.read_fits(store, output=tmp_path / "whole.zarr")
    skysift.to_fits(whole, tmp_path / "whole.fits")

    for found in (whole, skysift.read_fits(tmp_path / "whole.fits")):
        assert_array_equal(found.energy_max, [2, 4])
        for name in ("counts", "model", "uncertainty", "psf_scale", "mask"):
            assert_array_equal(found[name], cube[name].transpose(..., "y", "x"))
    replaced = skysift.read_fits(store, model=f"{store}[other]")
    assert_array_equal(replaced.model, values + 7)
    assert "uncertainty" not in replaced  # it was that of the old model
    with pytest.warns(match=r"mask.* is left out"):
        assert list(skysift.read_fits(counts=store)) == ["counts"]
    with pytest.raises(InputError, match=r"no exposure.*cube.zarr\["):
        skysift.read_fits(store, exposure=store)


@pytest.mark.parametrize(
    ("role", "value", "message"),
    [("uncertainty", -1.0, "holds -1"), ("psf_scale", -2.0, "holds -2"), ("psf_scale", np.inf, "holds inf")],
)
def test_impossible_uncertainties_and_scales_are_refused(role, value, message, tmp_path):
    store = stored(tmp_path, "cube", image((3, 4), 0.1), counts=1, model=1.0, bad=value)
    with pytest.raises(InputError, match=f"{role} {message}"):
        skysift.read_fits(store, **{role: f"{store}[bad]"})


def test_fermi_events_get_their_exposure_from_the_command_line(data, cli, tmp_path):
    folder = data / "fermi-2fhl"
    exposure = folder / "fermi_2fhl_exposure_cube_hpx.fits.gz"
    grid = ["--pixel-size", "0.05deg", "--center", "266.4,-28.9", "--width", "40,20deg"]
    cli(
        "bin",
        folder / "fermi_2fhl_events.fits.gz",
        *grid,
        "--energy-edges",
        "50,2000GeV",
        "-o",
        "counts.zarr",
    )

    cli(
        "ingest",
        "--counts",
        "counts.zarr",
        "--exposure",
        exposure,
        "--frame",
        "galactic",
        "--resample",
        "-o",
        "c.zarr",
    )

    cube = skysift.open_cube(tmp_path / "c.zarr").isel(x=slice(None, None, 7))
    planes = fits.getdata(exposure, 1)  # 316 GeV is half-way between the 9th and the 10th
    plane = (planes.field(8).astype(float) + planes.field(9)) / 2
    place = cube.skysift.sky_coords().galactic
    assert_allclose(
        cube.exposure.squeeze(),
        astropy_healpix.interpolate_bilinear_lonlat(place.l, place.b, plane),
        rtol=1e-4,
    )
