"""Cubes to test with, and the plain SciPy version of the pixel test."""

import warnings

import numpy as np
import xarray as xr
from hypothesis import strategies as st
from scipy.stats import poisson

DIMS = ("time", "energy", "y", "x")


def make_cube(shape=(3, 20, 30), seed=0, level=2.0, masked=False):
    """Poisson counts with some excesses and deficits; `masked` hides pixels in all four ways."""
    random, dims = np.random.default_rng(seed), DIMS[-len(shape) :]
    model = (level * random.lognormal(0, 1, shape)).astype("float32")
    counts = random.poisson(model * random.choice([1, 4, 0.1], shape, p=[0.9, 0.05, 0.05])).astype("int32")
    cube = xr.Dataset({"counts": (dims, counts), "model": (dims, model)})
    if masked:
        cube["counts"] = cube.counts.where(random.random(shape) > 0.05)
        cube["model"] = cube.model.where(random.random(shape) > 0.05)
        cube["mask"] = (dims[-2:], random.random(shape[-2:]) > 0.1)
        cube["exposure"] = (dims, np.where(random.random(shape) > 0.05, 1e3, 0))
    return cube


def unmasked(cube, summed=()):
    """float64 counts and model as DataArrays, NaN where masked, summed over some dimensions."""
    use = (
        cube.counts.notnull() & cube.model.notnull() & cube.get("mask", True) & (cube.get("exposure", 1) > 0)
    )
    pair = [cube[name].astype(float).where(use).transpose(*cube.counts.dims) for name in ("counts", "model")]
    return [values.sum(summed, min_count=1) if summed else values for values in pair]


def scipy_scan(counts, model, alpha):
    """signed_logp and residual."""
    counts, model = np.asarray(counts, float), np.asarray(model, float)
    lower, upper = poisson.cdf(counts, model), poisson.sf(counts - 1, model)
    p = np.minimum(lower, upper)
    with np.errstate(divide="ignore"):
        return np.where(lower < upper, 1, -1) * np.log10(p), np.where(p >= alpha / 2, 0, counts - model)


def save(cube, path, chunks=None, **options):
    """A store as a user writes it."""
    with warnings.catch_warnings(action="ignore"):
        (cube.chunk(chunks) if chunks else cube).to_zarr(path, **options)
    return path


def chunkings(sizes, most=4):
    """Uneven Dask chunks."""

    def cuts(size):
        edges = st.sets(st.integers(1, max(size - 1, 1)), max_size=most - 1 if size > 1 else 0)
        return edges.map(lambda inner: tuple(np.diff([0, *sorted(inner), size]).tolist()))

    return st.fixed_dictionaries({dim: cuts(size) for dim, size in sizes.items()})
