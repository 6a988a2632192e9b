"""Memory stays far below the size of the array, whatever is reduced."""

import tracemalloc

import dask
import dask.array
import numpy as np
import pytest
import xarray as xr

from skysift import Distribution

SHAPE, DIMS = (64, 256, 256), ("energy", "y", "x")
CALLS = {
    "to a scalar": (lambda d: d.variance("energy"), (64**2 - 1) / 12),
    "a map": (lambda d: d.l_variance("energy", given=["y", "x"]), 64 / 6),
    "two long dimensions": (lambda d: d.covariance("y", "x"), 0),
    "a mixture": (lambda d: Distribution.mixture([d], [1]).mean("energy"), 31.5),
    "every cell": (lambda d: d.p(*DIMS).sum(), 1),
}
CASES = [(call, chunks) for call in CALLS for chunks in (None, (1, 128, 256), (64, 16, 32))]
CASES.remove(("every cell", None))  # that result is itself as large as the array


@pytest.mark.parametrize(("call", "chunks"), CASES)
def test_no_copy_of_the_array_is_held(monkeypatch, small_blocks, call, chunks):
    for name in ("marginals.PART_CELLS", "statistics.HELD_SUMS"):
        monkeypatch.setattr(f"skysift.analysis.distribution.{name}", 1 << 18)
    function, expected = CALLS[call]
    function(Distribution(xr.DataArray(np.ones((2, 2, 2)), dims=DIMS).chunk())).compute()  # load the kernels
    values = dask.array.ones(SHAPE, chunks=chunks).map_blocks(np.copy) if chunks else np.ones(SHAPE)

    tracemalloc.start()
    try:
        with dask.config.set(scheduler="synchronous"):
            result = function(Distribution(xr.DataArray(values, dims=DIMS))).values
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    np.testing.assert_allclose(result, expected, atol=1e-9)
    assert peak < values.nbytes / 2
