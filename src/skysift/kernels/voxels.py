"""Voxel numbers of events, built up one axis at a time, and their sums.

A number under way is a float64, so that NaN can stand for an event that is out.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.jit import kernel
from skysift.kernels.types import Floats

_FEW_EDGES = 16


@kernel
def add_axis(
    positions: Floats, size: float, step: float, block_stride: float, stride: float, voxels: Floats
) -> int:
    """Add the share of an axis that is cut into blocks of `step`. Returns how many events fall off it."""
    lost, inverse = 0, 1 / step
    for i in range(voxels.size):
        index = np.floor(positions[i])
        block = np.floor((index + 0.5) * inverse)
        inside = (index >= 0) & (index < size)
        lost += (voxels[i] == voxels[i]) & (not inside)
        voxels[i] += block * block_stride + (index - block * step) * stride if inside else np.nan
    return lost


@kernel
def add_lookup(values: Floats, edges: Floats, shares: Floats, voxels: Floats) -> int:
    """Add shares[k], for the last edges[k] <= value. Returns how many events that turns to NaN.

    The edges rise from -inf and are padded with NaN to a power of 2. NaN values take shares[0].
    """
    slots = np.zeros(voxels.size, np.uint32)
    if edges.size <= _FEW_EDGES:  # comparing with every edge vectorises, and a search does not
        for edge in edges[1:]:
            for i in range(voxels.size if edge == edge else 0):
                slots[i] += np.uint32(edge <= values[i])
    else:  # all events take each step of the search together, so that no load waits for another
        for level in range(int(math.log2(edges.size)) - 1, -1, -1):
            for i in range(voxels.size):
                slots[i] += np.uint32(edges[slots[i] + (1 << level)] <= values[i]) << level
    lost = 0
    for i in range(voxels.size):
        share = shares[slots[i]]
        lost += (voxels[i] == voxels[i]) & (share != share)
        voxels[i] += share
    return lost


@kernel
def pack(voxels: Floats, out: NDArray[Any]) -> int:
    """Copy those that are not NaN to the start of `out`, which has room for all. Returns how many."""
    count = np.uint64(0)
    for voxel in voxels:
        out[count] = np.int64(voxel if voxel == voxel else 0.0)  # always writing spares a branch
        count += np.uint64(voxel == voxel)
    return int(count)


@kernel
def count_voxels(voxels: NDArray[Any], first: int, counts: NDArray[Any]) -> bool:
    """Add 1 to counts[voxel - first] for each. False if one lies outside `counts`."""
    for voxel in voxels:
        index = np.uint64(np.int64(voxel) - first)
        if index >= np.uint64(counts.size):
            return False
        counts[index] += 1
    return True
