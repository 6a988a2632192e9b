"""xarray reads a fill value of 0 as NaN. A NaN that the user meant is never taken for 0 counts."""

import numpy as np
import pytest
import xarray as xr
import zarr
from samples import save

import skysift
from skysift import InputError


def stored(tmp_path, level, dtype="int32", blank=False):
    counts = np.random.default_rng(0).poisson(level, (40, 50)).astype(dtype)
    cube = xr.Dataset({"counts": (("y", "x"), counts), "model": (("y", "x"), np.full(counts.shape, level))})
    path = save(cube, tmp_path / "cube.zarr", zarr_format=2, encoding={"counts": {"_FillValue": 0}})
    if blank:
        zarr.open_array(path / "counts")[0, :7] = np.nan
    return path


def tally(cube):
    summary = skysift.scan(cube).skysift.summary()
    return summary["masked"], summary["deficit"]


@pytest.mark.parametrize("load", [True, False])
def test_nan_set_by_the_user_is_masked(tmp_path, load):
    cube = xr.open_zarr(stored(tmp_path, 30.0))
    cube = cube.load() if load else cube
    cube.counts[10:20, 10:30] = np.nan
    assert tally(cube) == (200, 0)


def test_zeros_are_data_while_nothing_was_edited(tmp_path):
    opened = xr.open_zarr(stored(tmp_path, 0.5))
    for cube in (opened, opened.compute(), opened.isel(x=slice(9)).transpose(), opened.compute().chunk(x=7)):
        assert tally(cube) == (0, 0)


def test_nan_that_could_be_either_is_refused(tmp_path):
    cube = xr.open_zarr(stored(tmp_path, 0.5)).load()
    restored = cube.fillna(0)
    cube.counts[10:20, 10:30] = restored.counts[10:20, 10:30] = np.nan
    for call in (
        skysift.scan,
        lambda c: skysift.pvalue(c.counts, c.model),
        lambda c: skysift.nll(*c.values()),
    ):
        with pytest.raises(InputError, match=r"could be masked pixels or values of 0.*open_cube"):
            call(cube)
    assert tally(restored) == (200, 0)


def test_a_stored_nan_is_not_taken_for_zero(tmp_path):
    path = stored(tmp_path, 0.5, "float32", blank=True)
    with pytest.raises(InputError, match="open_cube"):
        skysift.scan(xr.open_zarr(path))
    assert tally(path) == tally(skysift.open_cube(path)) == (7, 0)
