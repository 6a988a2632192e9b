"""From pixels to the cells that group them by sums, and back by bilinear interpolation."""

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.jit import kernel
from skysift.kernels.types import Floats, Indices


@kernel
def sum_cells(
    planes: NDArray[np.floating], rows: Indices, columns: Indices, out: NDArray[np.float32]
) -> None:
    """Cell (y, x) holds the pixels from `rows[y]` and `columns[x]` up to those of the next cells."""
    line = np.empty(planes.shape[2])
    for plane in range(len(planes)):
        for y in range(len(rows) - 1):
            line[:] = 0.0
            for row in planes[plane, rows[y] : rows[y + 1]]:
                for x in range(line.size):
                    line[x] += row[x]
            for x in range(len(columns) - 1):
                total = 0.0
                for column in range(np.uint64(columns[x]), np.uint64(columns[x + 1])):
                    total += line[column]
                out[plane, y, x] = total


@kernel
def blend_rows(
    planes: NDArray[np.float32],
    rows: Indices,
    above: Indices,
    down: Floats,
    left: Indices,
    across: Floats,
    out: NDArray[np.float32],
) -> None:
    """Row y of `out` lies `down[y]` of the way from row `rows[above[y]]` to the next in `rows`.

    Column x lies `across[x]` of the way from column `left[x]` to the next.
    """
    line = np.empty(planes.shape[2])
    for plane in range(len(planes)):
        for y in range(len(above)):
            first, second = planes[plane, rows[above[y]]], planes[plane, rows[above[y] + 1]]
            for x in range(line.size):
                line[x] = (1.0 - down[y]) * first[x] + down[y] * second[x]
            row = out[plane, y]
            for x in range(row.size):
                at = np.uint64(left[x])  # unsigned, which spares the check for a negative index
                row[x] = (1.0 - across[x]) * line[at] + across[x] * line[at + np.uint64(1)]


@kernel
def blend_with_neighbours(
    planes: NDArray[np.float32],
    around: Indices,
    parent: Indices,
    child: Indices,
    side: int,
    steps: Indices,
    out: NDArray[np.float32],
) -> None:
    """Pixel i is the NESTED number `child[i]` in a cell of side × side pixels.

    `around[parent[i]]` are the places in `planes` of the cells that lie `steps` along x and y from its own.
    """
    weights = np.empty(steps.shape[1])
    for i in range(child.size):
        x, y, bit = 0, 0, 0
        while 1 << bit < side:
            x |= (child[i] >> 2 * bit & 1) << bit
            y |= (child[i] >> 2 * bit + 1 & 1) << bit
            bit += 1
        dx, dy = (x + 0.5) / side - 0.5, (y + 0.5) / side - 0.5
        for k in range(weights.size):
            weights[k] = max(1.0 - abs(dx - steps[0, k]), 0.0) * max(1.0 - abs(dy - steps[1, k]), 0.0)
        for plane in range(len(planes)):
            total = 0.0
            for k in range(weights.size):
                total += weights[k] * planes[plane, around[parent[i], k]]
            out[plane, i] = total
