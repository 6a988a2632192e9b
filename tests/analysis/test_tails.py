import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from samples import scipy_scan

import skysift

COUNTS, MODEL = np.arange(12).reshape(3, 4), np.array([0.5, 2.0, 7.0, 30.0])
EXPECTED = 10 ** -abs(scipy_scan(COUNTS, MODEL, 1)[0])


def test_scalars_give_a_float():
    assert isinstance(skysift.pvalue(3, 7), float)
    assert (skysift.threshold(30, 3.5), skysift.threshold(4, 3.5)) == (26.5, 0)


def test_arrays_and_lists_broadcast():
    assert_allclose(skysift.pvalue(COUNTS.tolist(), MODEL), EXPECTED, rtol=1e-11)
    assert skysift.pvalue(np.empty((0, 4)), MODEL).shape == (0, 4)


def test_dask_stays_lazy():
    p = skysift.pvalue(da.from_array(COUNTS, 2), da.from_array(MODEL, 3))
    assert isinstance(p, da.Array)
    assert_allclose(p, EXPECTED, rtol=1e-11)


@pytest.mark.parametrize("lazy", [False, True])
def test_data_arrays_broadcast_by_name(lazy):
    counts = xr.DataArray(COUNTS.T, {"x": [5, 6, 7, 8]}, ("x", "y"), attrs={"units": "counts"})
    p = skysift.pvalue(counts.chunk(2) if lazy else counts, xr.DataArray(MODEL, {"x": [5, 6, 7, 8]}))
    assert (p.chunks is not None, p.dims, p.attrs) == (lazy, ("x", "y"), {})
    assert_allclose(p, EXPECTED.T, rtol=1e-11)


def test_unlike_coordinates_are_never_aligned_by_dropping_pixels():
    with pytest.raises(skysift.InputError, match="different grids"):
        skysift.pvalue(
            xr.DataArray([1, 2], {"x": [0.1, 0.2]}), xr.DataArray([1.0, 2], {"x": [0.1, 0.2 + 1e-12]})
        )


def test_zero_means_masks_and_noise():
    n, lam = [0, 3, np.nan, 1, 0], [0, 0, 1, np.nan, -5e-5]
    assert_array_equal(skysift.log_pvalue(n, lam), [0, -np.inf, np.nan, np.nan, 0])
    assert_array_equal(skysift.threshold(n, lam), [0, 3, np.nan, np.nan, 0])
    assert_array_equal(skysift.log_pvalue(np.ma.array([0, -9], mask=[0, 1]), 2), [-2, np.nan])


def test_unsigned_counts_do_not_wrap():
    assert skysift.threshold(np.uint8(0), np.uint8(200)) == -200


def test_decisions_follow_the_float64_p_value_to_the_last_bit():
    for n, lam in [(9, 1.3), (0, 16.0), (130, 80.5), (3, 2.2)]:
        edge = 2 * skysift.pvalue(n, lam)
        cube = xr.Dataset({"counts": ("i", [n]), "model": ("i", [lam])})
        for alpha, rejected in [(edge, False), (np.nextafter(edge, 1), True)]:
            assert bool(skysift.threshold(n, lam, alpha)) == rejected
            assert skysift.scan(cube, alpha=alpha).skysift.summary()["rejected"] == rejected


@pytest.mark.parametrize(
    ("n", "lam", "said"),
    [
        (-1, 1, "counts holds -1"),
        (0.5, 1, "0.5"),
        (np.inf, 1, "inf"),
        (1, -0.1, "model holds -0.1"),
        (1, np.inf, "model holds inf"),
        ("3", 1, "real numbers"),
    ],
)
def test_impossible_values_are_refused(n, lam, said):
    with pytest.raises(skysift.InputError, match=said):
        skysift.pvalue(n, lam)


def test_a_refusal_in_a_dask_chunk_gives_the_place_in_the_whole():
    counts = xr.DataArray(np.where(COUNTS == 11, -2, COUNTS), dims=("y", "x")).chunk(2)
    with pytest.raises(skysift.InputError, match="-2 at y=2, x=3"):
        skysift.pvalue(counts, 1.0).compute()
