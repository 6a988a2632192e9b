import numpy as np
import pytest
import xarray as xr


@pytest.fixture
def tiny_tasks(monkeypatch, small_blocks):
    """Shrink every bound, so that a small array takes the paths of a huge one."""
    bounds = {
        "marginals.BLOCK_CELLS": 100,
        "marginals.PART_CELLS": 150,
        "mass.SLAB_CELLS": 70,
        "mass._LOG_SLAB_CELLS": 70,
        "mass._RUN_CELLS": 4,
        "statistics.HELD_SUMS": 8,
    }
    for name, value in bounds.items():
        monkeypatch.setattr(f"skysift.analysis.distribution.{name}", value)


@pytest.fixture
def galaxy():
    """Masses with some NaN and one empty pixel, uneven edges, and light weights."""
    random, sizes = np.random.default_rng(3), {"t": 3, "v": 11, "x": 5, "z": 4}
    edges = {dim: np.cumsum(random.uniform(0.2, 2, size + 1)) for dim, size in sizes.items()}
    centres = {dim: (values[1:] + values[:-1]) / 2 for dim, values in edges.items()}
    mass = xr.DataArray(random.lognormal(0, 2, list(sizes.values())), centres, list(sizes))
    mass = mass.where(random.random(mass.shape) > 0.05)
    mass[{"x": 2}] = 0
    return mass, edges, xr.DataArray(random.uniform(0.1, 5, (4, 3)), dims=["z", "t"])
