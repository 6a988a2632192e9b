"""Skies of steady sources, observed in ways that invent flares. NumPy alone draws them."""

import numpy as np
import xarray as xr

TROUBLES = ("none", "gaps", "partial", "future", "background flare", "all")


def source(shape, x, y, width=1.2, beta=2.5):
    """A King profile that sums to 1, with wings."""
    rows, columns = np.indices(shape)
    profile = (1 + ((columns - x) ** 2 + (rows - y) ** 2) / (2 * width**2)) ** -beta
    return profile / profile.sum()


def as_cube(counts, exposure=None):
    edges = 60000.0 + np.arange(len(counts) + 1)
    dated = {"time": edges[:-1] + 0.5, "time_min": edges[:-1], "time_max": edges[1:]}
    cube = xr.Dataset(
        {"counts": (("time", "y", "x"), counts.astype(np.int32))},
        {name: ("time", values, {"units": "MJD"}) for name, values in dated.items()},
    )
    return cube if exposure is None else cube.assign(exposure=(("time", "y", "x")[: exposure.ndim], exposure))


def steady_sky(rng, trouble, with_exposure, epochs=32, side=64, background=0.1, extra=0.0):
    """Twenty sources of 5 to 500 counts an epoch. `extra` is added to the expected counts."""
    places = rng.uniform(3, side - 3, (20, 2))
    sources = sum(
        n * source((side, side), *at) for n, at in zip(np.geomspace(5, 500, 20), places, strict=True)
    )
    live, level = np.ones(epochs), np.ones(epochs)
    if trouble in ("partial", "all"):
        live = np.where(rng.random(epochs) < 0.5, rng.uniform(0.1, 1, epochs), 1)
    if trouble in ("gaps", "all"):
        live[rng.choice(epochs, epochs // 4, replace=False)] = 0
    if trouble in ("future", "all"):
        live[epochs * 5 // 8 :] = 0
    if trouble in ("background flare", "all"):
        start = rng.integers(epochs // 2)
        level[start : start + 4] = 8
    mean = live[:, None, None] * (sources + background * level[:, None, None] + extra)
    return as_cube(rng.poisson(mean), 500 * live if with_exposure else None)
