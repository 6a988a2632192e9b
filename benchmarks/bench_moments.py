"""Moment maps beside the NumPy that users write: python benchmarks/bench_moments.py [PART]...

BENCH_SCALE=0.01 shrinks every array, to try the script itself.
"""

import math
import os
import sys

import dask
import dask.array
import numpy as np
import xarray as xr
from timing import SKYSIFT, best, command, removing, run, scratch, table

import skysift

DIMS = ("t", "v", "x1", "x2", "z")
POSITION = ["x1", "x2"]
SCALE = float(os.environ.get("BENCH_SCALE", 1))


def scaled(size):
    return max(round(size * SCALE), 2)


def plain_skewness(p, edges):
    """`p` holds masses, with the velocity on its first axis."""
    p, v = p / p.sum(0), (edges[1:] + edges[:-1])[:, None, None] / 2
    offset = v - (p * v).sum(0)
    squares = p * offset * offset
    return (squares * offset).sum(0) / squares.sum(0) ** 1.5


def plain_l_skewness(p, edges):
    """λ₂ = ∫ F(1 − F) dv and λ₃ = ∫ F(1 − F)(2F − 1) dv, for which Simpson's rule is exact."""
    p = p / p.sum(0)
    upper, widths = p.cumsum(0), np.diff(edges)[:, None, None]
    scale = third = 0
    for weight, rank in ((1, upper - p), (4, upper - p / 2), (1, upper)):
        term = weight * widths * rank * (1 - rank)
        scale, third = scale + term.sum(0), third + (term * (2 * rank - 1)).sum(0)
    return third / scale


def galaxy(order, dtype):
    sizes = {"t": 10, "v": 100, "x1": scaled(50), "x2": 40, "z": 10}
    random = np.random.default_rng(1)
    mass = xr.DataArray(random.random([sizes[dim] for dim in order], dtype), dims=order)
    return mass, xr.DataArray(random.uniform(0.1, 9, (10, 10)), dims=["t", "z"]), np.linspace(-750, 750, 101)


def compare(row, order, dtype, name, plain):
    mass, light, edges = galaxy(order, dtype)
    axes, left = mass.get_axis_num(["t", "z"]), [dim for dim in order if dim not in "tz"]
    weights = light.variable.set_dims(order).values
    to_front = [left.index(dim) for dim in ("v", *POSITION)]
    subscripts = [DIMS.index(dim) for dim in order]

    def ours():
        return getattr(skysift.Distribution(mass, {"v": edges}, light), name)("v", given=POSITION)

    def numpy():
        return plain((mass.values * weights).sum(axes).transpose(to_front), edges)

    def einsum():
        return plain(np.einsum(mass.values, subscripts, light.values, [0, 4], [1, 2, 3]), edges)

    np.testing.assert_allclose(ours(), numpy(), atol=1e-9)
    slow, fused, threads = (best(function, 3).wall for function in (numpy, einsum, ours))
    with dask.config.set(scheduler="synchronous"):
        one = best(ours, 7).wall
    times = (f"{seconds * 1e3:.1f}" for seconds in (slow, fused, one, threads))
    row(f"`{name}`", ",".join(order), dtype, *times, f"{slow / one:.1f}×")


def memory():
    columns = ("axes", "type", "NumPy", "with `einsum`", "one thread", "all threads", "NumPy / one thread")
    row = table("Light-weighted maps of 2e7 cells, building the Distribution included, ms", "", *columns)
    layouts = [
        (DIMS, "f8"),
        (DIMS, "f4"),
        (("t", "z", "v", *POSITION), "f8"),
        ((*POSITION, "t", "z", "v"), "f8"),
    ]
    for order, dtype in layouts:
        compare(row, order, dtype, "skewness", plain_skewness)
        compare(row, order, dtype, "l_skewness", plain_l_skewness)


def spectra():
    row = table("Maps of 2e7 counts with nothing to sum first, one thread, ms", "", "NumPy", "ours", "ratio")
    edges = np.geomspace(1, 100, 21)
    counts = 1 + np.random.default_rng(1).poisson(2, (20, scaled(1000), 1000)).astype("int32")
    d = skysift.Distribution(xr.DataArray(counts, dims=["energy", "y", "x"]), {"energy": edges})
    for method, plain in ((d.skewness, plain_skewness), (d.l_skewness, plain_l_skewness)):
        with dask.config.set(scheduler="synchronous"):
            slow = best(lambda plain=plain: plain(counts, edges), 2).wall
            ours = best(lambda method=method: method("energy", ["y", "x"]), 3).wall
        row(f"`{method.__name__}`", f"{slow * 1e3:.0f}", f"{ours * 1e3:.0f}", f"{slow / ours:.1f}×")


def stored():
    row = table("`skysift moments`, Zarr to Zarr, 8×1800×3600", "given", "wall s", "peak MB")
    with scratch() as folder:
        cube, out = folder / "cube.zarr", folder / "out.zarr"
        skysift.simulate((8, scaled(1800), 3600), output=cube)
        for given in ("y,x", "none"):
            words = (SKYSIFT, "moments", cube, "--of", "energy", "--given", given, "-o", out)
            cost = command(*words, repeats=2, before=removing(out))
            row(given, f"{cost.wall:.2f}", f"{cost.megabytes:.0f}")


LARGE = {
    "a map, chunks of whole spectra": ((-1, -1, 50, 10, -1), POSITION),
    "a map, chunks of one age and few velocities": ((1, 2, -1, -1, -1), POSITION),
    "a scalar": ((-1, -1, 50, 10, -1), []),
}


def reduce_large(case):
    """Each chunk is made afresh, so it takes memory as one that was read would."""
    (chunks, given), shape = LARGE[case], (10, 100, scaled(500), 400, 10)
    values = dask.array.ones(shape, chunks=chunks).map_blocks(np.copy)
    light = xr.DataArray(np.arange(1.0, 101).reshape(10, 10), dims=["t", "z"])
    d = skysift.Distribution(xr.DataArray(values, dims=DIMS), weights=light)
    np.testing.assert_allclose(d.l_variance("v", given), 100 / 6)


def large():
    cells = math.prod((10, 100, scaled(500), 400, 10))
    row = table(f"{cells:.0e} float64 cells in Dask, two threads", "", "wall s", "peak MB")
    for case in LARGE:
        cost = command(sys.executable, __file__, "--large", case, repeats=1, DASK_NUM_WORKERS="2")
        row(case, f"{cost.wall:.1f}", f"{cost.megabytes:.0f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--large"]:
        reduce_large(sys.argv[2])
    else:
        run(memory, spectra, stored, large)
