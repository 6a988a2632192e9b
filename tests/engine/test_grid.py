import math
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from skysift.engine.grid import MOST_VOXELS, fit_grid, tiled_grid

DIMS = ("energy", "y", "x")
shapes = st.tuples(st.integers(1, 40), st.integers(1, 5000), st.integers(1, 5000))


def stored(shape, chunks):
    return SimpleNamespace(dims=DIMS, shape=shape, chunks=chunks, stored_itemsize=4)


@given(shapes, shapes, shapes, st.integers(1, 50))
def test_runs_hold_every_block_once_and_blocks_stay_small(shape, counts_chunks, model_chunks, length):
    sizes = dict(zip(DIMS, shape, strict=True))
    for grid in (
        fit_grid(sizes, [stored(shape, counts_chunks), stored(shape, model_chunks)]),
        fit_grid(sizes),
        tiled_grid(sizes),
    ):
        indices = [index for run in grid.runs(length) for index in run]
        assert sorted(indices) == list(np.ndindex(grid.counts))
        assert sum(math.prod(grid.block(index).shape) for index in indices) == math.prod(shape)
        assert math.prod(grid.block_shape) <= 2 * MOST_VOXELS


def test_a_block_is_a_chunk_where_that_is_a_good_size():
    shape = (8, 1800, 3600)
    grid = fit_grid(dict(zip(DIMS, shape, strict=True)), [stored(shape, (1, 900, 900))])
    assert grid.block_shape == (1, 900, 900)


def test_the_blocks_of_one_large_chunk_share_a_task():
    shape = (3, 4000, 4000)
    grid = fit_grid(dict(zip(DIMS, shape, strict=True)), [stored(shape, (1, 4000, 4000))])
    assert [{index[0] for index in run} for run in grid.runs(1)] == [{0}, {1}, {2}]
