"""Every entry that popkinmocks gave for a small galaxy."""

import dask
import numpy as np
import pytest
import xarray as xr

from skysift import Distribution

DIMS = ("t", "v", "x1", "x2", "z")


def named(letters):
    return [["x1", "x2"] if letter == "x" else letter for letter in letters]


def ours(d, quantity, which, form=None):
    letters, _, conditions = which.partition("_")
    dims, given = named(letters), [dim for part in named(conditions) for dim in np.ravel(part).tolist()]
    if quantity == "p":
        return d.p(*dims, given=given, density=form == "density")
    if quantity == "lambda1to6":
        return xr.concat([d.l_moment(*dims, order, given=given) for order in range(1, 7)], "order")
    if quantity[-1].isdigit():
        method = d.excess_moment if quantity.startswith("excess") else d.central_moment
        return method(*dims, int(quantity[-1]), given=given)
    return getattr(d, quantity)(*dims, given=given)


@pytest.mark.parametrize(
    ("start", "chunks"),
    [("log", None), ("mass", None), ("density", {"v": (4, 11)}), ("log", {"t": (2, 3), "x2": (6, 1)})],
)
def test_every_entry_agrees_to_1e_9_of_its_scale(shared, small_blocks, start, chunks):
    reference = dict(np.load(shared / "reference" / "moments.npz"))
    edges = {dim: reference[f"edges_{dim}"] for dim in DIMS}
    logs = xr.DataArray(reference["log_p_tvxz"], {dim: reference[f"centres_{dim}"] for dim in DIMS}, DIMS)
    values = logs if start == "log" else np.exp(logs)
    for dim in DIMS if start == "mass" else ():
        values = values * xr.DataArray(np.diff(edges[dim]), dims=dim)
    build = {"log": Distribution.from_log_density, "density": Distribution.from_density}.get(
        start, Distribution
    )
    values, light = values.chunk(chunks) if chunks else values, reference["light_weights"]
    both = {"mass": build(values, edges), "light": build(values, edges, xr.DataArray(light, dims=["t", "z"]))}

    keys = [key for key in reference if "__" in key]
    assert len(keys) == 288
    for key in keys:
        quantity, which, weighting, *form = key.split("__")
        with dask.config.set(scheduler="synchronous"):
            found, expected = ours(both[weighting], quantity, which, *form).values, reference[key]
        assert found.shape == expected.shape, key
        assert np.abs(found - expected).max() <= 1e-9 * np.abs(expected).max(), key
