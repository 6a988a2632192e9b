import pickle

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from samples import chunkings, make_cube, save, scipy_scan, unmasked

import skysift

SIZES = {"time": 2, "energy": 3, "y": 9, "x": 14}


def check(result, cube, alpha, summed=()):
    counts, model = unmasked(cube, summed)
    signed, residual = scipy_scan(counts, model, alpha)
    assert result.signed_logp.dims == counts.dims
    assert_allclose(result.signed_logp, signed, rtol=1e-6, atol=1e-6)
    assert_allclose(result.residual, residual, rtol=1e-6)
    summary = result.skysift.summary()
    expected = {
        "tested": counts.count(),
        "masked": counts.isnull().sum(),
        "rejected": (abs(residual) > 0).sum(),
        "excess": (residual > 0).sum(),
        "deficit": (residual < 0).sum(),
        "counts_total": counts.sum(),
        "model_total": model.sum(),
    }
    assert {key: summary[key] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}
    )
    for dim, key in (("energy", "bands"), ("time", "epochs")):
        rejected = counts.copy(data=abs(residual) > 0)
        each = (
            rejected.sum([d for d in counts.dims if d != dim]).values.tolist() if dim in counts.dims else []
        )
        assert [row["rejected"] for row in summary[key]] == each


@given(chunks=chunkings(SIZES), other=chunkings(SIZES), sum_bands=st.booleans(), sum_time=st.booleans())
def test_scan_matches_scipy_for_any_chunking(chunks, other, sum_bands, sum_time, small_blocks):
    cube = make_cube(tuple(SIZES.values()), masked=True)
    chunked = cube.chunk(chunks).assign(model=cube.model.chunk(other))

    result = skysift.scan(chunked, alpha=0.01, sum_bands=sum_bands, sum_time=sum_time)

    assert result.residual.chunks is not None
    check(result, cube, 0.01, ["energy"] * sum_bands + ["time"] * sum_time)


@pytest.mark.parametrize("summed", [(), ("energy",), ("time",), ("energy", "time")])
def test_every_driver_gives_the_same(summed, tmp_path, small_blocks):
    cube = make_cube(tuple(SIZES.values()), masked=True)
    path = save(cube, tmp_path / "cube.zarr", {"time": 1, "energy": 2, "y": 4, "x": 5})
    options = {"alpha": 0.01, "sum_bands": "energy" in summed, "sum_time": "time" in summed}

    in_memory = cube.skysift.scan(**options)

    assert isinstance(in_memory.residual.data, np.ndarray)
    check(in_memory, cube, 0.01, summed)
    for number, form in enumerate([cube, cube.chunk(y=2), path, skysift.open_cube(path), xr.open_zarr(path)]):
        for result in (
            skysift.scan(form, **options),
            skysift.scan(form, output=tmp_path / f"{number}.zarr", **options),
        ):
            check(result, cube, 0.01, summed)
        xr.testing.assert_equal(xr.open_zarr(tmp_path / f"{number}.zarr"), result)


@pytest.mark.parametrize(
    "dtype", ["u1", "i1", "u2", ">i2", "u4", ">i4", "i8", "u8", "f2", ">f4", "f8", "g", "?"]
)
def test_counts_of_any_type_give_the_same_and_their_sums_do_not_wrap(dtype):
    cube = make_cube(level=30)
    cube["counts"] = cube.counts.clip(0, 1 if dtype == "?" else 127)
    typed = cube.assign(counts=cube.counts.astype(dtype), model=cube.model.astype(">f8"))
    for summed in (False, True):
        xr.testing.assert_identical(
            skysift.scan(typed, sum_bands=summed), skysift.scan(cube, sum_bands=summed)
        )


def test_any_dimension_names_and_orders():
    cube = make_cube()
    other = cube.rename(y="b", x="l").transpose("b", "energy", "l")
    other["model"] = other.model.transpose("l", "b", "energy")
    assert_array_equal(
        skysift.scan(other).residual.transpose("energy", "b", "l"), skysift.scan(cube).residual
    )


def test_a_model_broadcasts_over_the_sky_and_components_add():
    cube = make_cube()[["counts"]].assign(
        model_flat=("energy", [1.0, 2, 3]), model_ramp=(("x", "energy"), np.ones((30, 3)))
    )
    check(skysift.scan(cube, alpha=0.01), cube.assign(model=cube.model_flat + cube.model_ramp), 0.01)


def test_counts_on_a_zero_model_are_unmodelled():
    result = skysift.scan(xr.Dataset({"counts": ("i", [0, 2, 5000]), "model": ("i", [0, -1e-5, 1e-3])}))
    assert_array_equal(result.signed_logp[:2], [0, np.inf])
    assert 1e4 < result.signed_logp[2] < np.inf
    assert result.residual[1] == 2
    assert [result.skysift.summary()[key] for key in ("unmodelled", "rejected")] == [1, 2]


@pytest.mark.parametrize(
    ("bands", "expected"),
    [
        ("0,2", [0, 2]),
        ("1-3", [1, 2, 3]),
        ("3:", [3, 4]),
        ([4, 0], [0, 4]),
        (-1, [4]),
        (slice(2), [0, 1]),
        (np.arange(2), [0, 1]),
        (" 0, 2 - 3 ", [0, 2, 3]),
    ],
)
def test_bands_are_selected(bands, expected):
    cube = make_cube((5, 6, 7)).assign_coords(energy=[1.0, 2, 4, 8, 16])
    result = skysift.scan(cube.chunk(energy=2), alpha=0.01, bands=bands)
    check(result, cube.isel(energy=expected), 0.01)
    assert [row["band"] for row in result.skysift.summary()["bands"]] == expected
    assert_array_equal(result.energy, cube.energy[expected])


@pytest.mark.parametrize("bands", ["5", "2-9", "3-1", "x", [], 1.5, "2:2"])
def test_bands_that_are_not_there_are_refused(bands):
    with pytest.raises(skysift.OptionError, match="bands"):
        skysift.scan(make_cube((5, 6, 7)), bands=bands)


def test_a_model_without_bands_serves_only_their_whole_sum():
    cube = make_cube((2, 3, 6, 7))
    cube = cube.assign(model=cube.model.sum("energy"), mask=xr.ones_like(cube.counts, bool))
    cube.mask[0, 1, 2, 3] = False
    for options in ({}, {"sum_time": True}, {"sum_bands": True, "bands": "0,1"}):
        with pytest.raises(skysift.InputError, match="broadcast_like"):
            skysift.scan(cube, **options)

    total = cube.assign(counts=cube.counts.sum("energy"), mask=cube.mask.all("energy"))
    for form in (cube, cube.chunk(energy=1)):
        check(skysift.scan(form, alpha=0.01, sum_bands=True), total, 0.01)
        check(skysift.scan(form, alpha=0.01, sum_bands=True, sum_time=True), total, 0.01, ["time"])


def test_a_component_without_bands_is_as_ambiguous():
    cube = make_cube()
    with pytest.raises(skysift.InputError, match="model_b"):
        skysift.scan(cube.rename(model="model_a").assign(model_b=cube.model.sum("energy")), sum_bands=True)


def test_overlapping_bands_are_not_summed():
    cube = make_cube().assign_coords(
        energy_min=("energy", [0.2, 0.6, 0.2]), energy_max=("energy", [0.6, 2.3, 2.3])
    )
    with pytest.raises(skysift.InputError, match="overlap"):
        skysift.scan(cube, sum_bands=True)
    result = skysift.scan(cube, sum_bands=True, bands=[0, 1])
    assert (result.energy_min, result.energy_max) == (0.2, 2.3)


def test_a_model_far_too_high_is_called_out_though_no_pixel_is_rejected():
    counts = xr.DataArray(np.random.default_rng(0).poisson(1e-3, (300, 300)), dims=("y", "x"))
    wrong, right = (
        skysift.scan(xr.Dataset({"counts": counts, "model": m})).skysift.summary() for m in (0.3, 1e-3)
    )
    assert wrong["rejected"] == 0 and "differ grossly" in wrong["warnings"][0]
    assert right["warnings"] == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("counts", -1), ("counts", 2.5), ("counts", np.inf), ("model", -0.01), ("model", np.inf)],
)
@pytest.mark.parametrize("options", [{}, {"sum_bands": True}, {"bands": [2]}])
def test_a_bad_value_is_refused_with_its_place_unless_it_is_masked(
    name, value, options, tmp_path, small_blocks
):
    cube = make_cube().astype(float)
    cube[name][2, 11, 17] = value
    path = save(cube, tmp_path / "cube.zarr", {"energy": 1, "y": 8, "x": 8})

    with pytest.raises(skysift.InputError, match=f"cube.zarr: {name} holds {value} at energy=2, y=11, x=17"):
        skysift.scan(path, output=tmp_path / "out.zarr", **options)

    assert [file.name for file in tmp_path.iterdir()] == ["cube.zarr"]
    assert skysift.scan(cube.assign(mask=cube.y != 11), **options).residual[..., 11, :].isnull().all()


@pytest.mark.parametrize("alpha", [0, -1, 1.01, np.nan, "much", None, True])
def test_alpha_must_be_a_probability(alpha):
    with pytest.raises(skysift.OptionError, match="alpha must be"):
        skysift.scan(make_cube(), alpha=alpha)


def test_unlike_grids_and_missing_variables_are_refused():
    cube = make_cube()
    with pytest.raises(skysift.InputError, match="different grids"):
        skysift.scan(cube.assign(model=cube.model[:, 1:].rename(y="y2")))
    with pytest.raises(skysift.InputError, match="no variable 'model'"):
        skysift.scan(cube.rename(model="background"))


def test_grids_that_xarray_joined_are_refused():
    cube = make_cube().assign_coords(x=np.arange(30) * 0.1)
    shifted = cube.model.assign_coords(x=cube.x + np.where(np.arange(30) % 3, 0, 1e-12))
    with pytest.raises(skysift.InputError, match="different grids"):
        skysift.scan(xr.merge([cube.counts, shifted], join="outer"))


def test_a_summary_survives_computing_and_pickling_but_not_selection():
    cube = make_cube()
    expected, lazy = skysift.scan(cube).skysift.summary(), skysift.scan(cube.chunk(y=7))
    for result in (pickle.loads(pickle.dumps(lazy)), lazy.compute(), lazy.copy(deep=True)):
        assert result.skysift.summary()["counts_total"] == expected["counts_total"]
    with pytest.raises(skysift.InputError, match="whole result"):
        lazy.isel(y=slice(5)).skysift.summary()


def test_a_mask_or_exposure_counts_also_as_a_coordinate(tmp_path):
    cube = make_cube(masked=True)
    other = cube.set_coords(["mask", "exposure"]).assign(model_version=("release", [3, 4]))
    for form in (other, save(other, tmp_path / "cube.zarr")):
        check(skysift.scan(form, alpha=0.01), cube, 0.01)


def test_a_stacked_cube_can_be_stored(tmp_path):
    cube = make_cube().stack(pixel=("y", "x"))
    skysift.scan(cube, output=tmp_path / "out.zarr")
    stored = xr.open_zarr(tmp_path / "out.zarr").set_index(pixel=["y", "x"])
    xr.testing.assert_equal(stored, skysift.scan(cube))
