"""Pixels of any geometry as quadrilaterals, and the search for those near a point.

Points are unit vectors on the sphere, or (x, y, 0) on a flat image. Distances are straight lines.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.jit import helper, inline, kernel
from skysift.kernels.types import Floats, Indices

_RUN = 32  # pixels in a leaf, and leaves in a branch
# A pixel is within a reach R if its centre is within √(R² + (MARGIN·radius)²), so that a PSF much
# narrower than a pixel finds all that it touches.
MARGIN = 1.5


class Mesh(NamedTuple):
    """Some pixels, numbered from 0. One that is not on the sky has NaN for its centre."""

    centres: Floats  # by pixel: x, y, z, the distance to its farthest corner, and its area
    vertices: Floats  # rows of x, y, z
    corners: NDArray[np.int32]  # by pixel: its vertices at (-, -), (+, -), (-, +) and (+, +)
    order: Indices  # of the pixels, so that runs of them are compact
    leaves: Floats  # a ball around each run: x, y, z and radius
    branches: Floats  # and around each run of leaves


def make_mesh(
    vertices: Floats,
    corners: NDArray[np.integer],
    order: Indices,
    on_sphere: bool,
    known: tuple[Indices, Floats, Floats | float] | None = None,
) -> Mesh:
    """`known` gives some pixels whose sides are not straight, with their true centres and areas."""
    vertices, corners = np.ascontiguousarray(vertices, np.float64), np.ascontiguousarray(corners, np.int32)
    centres = _centres(vertices, corners, on_sphere)
    if known is not None:
        pixels, points, areas = known
        shift = np.linalg.norm(points - centres[pixels, :3], axis=1)
        centres[pixels, :3], centres[pixels, 4] = points + 0 * shift[:, None], areas  # NaN stays NaN
        centres[pixels, 3] += np.nan_to_num(shift)
    leaves = _balls(centres, order, MARGIN)
    return Mesh(centres, vertices, corners, order, leaves, _balls(leaves, np.arange(len(leaves)), 1.0))


@helper
def sides(vertices: Floats, corners: NDArray[np.int32], pixel: int, axis: int) -> tuple[float, float, float]:
    """One component of a, b and d, where the pixel is centre + s·a + t·b + s·t·d for |s|, |t| ≤ ½."""
    p, q = vertices[corners[pixel, 0], axis], vertices[corners[pixel, 1], axis]
    r, s = vertices[corners[pixel, 2], axis], vertices[corners[pixel, 3], axis]
    return 0.5 * ((q - p) + (s - r)), 0.5 * ((r - p) + (s - q)), (s - r) - (q - p)


@kernel
def _centres(vertices: Floats, corners: NDArray[np.int32], on_sphere: bool) -> Floats:
    centres = np.zeros((len(corners), 5))
    for i in range(len(corners)):
        x = y = z = square = 0.0
        for k in range(4):
            vertex = corners[i, k]
            x, y, z = x + vertices[vertex, 0] / 4, y + vertices[vertex, 1] / 4, z + vertices[vertex, 2] / 4
        lift = 1.0 / math.sqrt(x * x + y * y + z * z) if on_sphere else 1.0
        x, y, z = x * lift, y * lift, z * lift
        for k in range(4):
            square = max(square, _square(vertices, corners[i, k], x, y, z))
        ax, bx, _ = sides(vertices, corners, i, 0)
        ay, by, _ = sides(vertices, corners, i, 1)
        az, bz, _ = sides(vertices, corners, i, 2)
        area = math.sqrt((ay * bz - az * by) ** 2 + (az * bx - ax * bz) ** 2 + (ax * by - ay * bx) ** 2)
        centres[i, 0], centres[i, 1], centres[i, 2] = x if area > 0.0 else np.nan, y, z
        centres[i, 3], centres[i, 4] = math.sqrt(square), area * lift  # the solid angle, to fourth order
    return centres


@kernel
def _balls(members: Floats, order: Indices, margin: float) -> Floats:
    balls = np.zeros((-(-len(order) // _RUN), 4))
    for ball in range(len(balls)):
        run = order[ball * _RUN : (ball + 1) * _RUN]
        x = y = z = count = radius = 0.0
        for i in run:
            if members[i, 0] == members[i, 0]:
                x, y, z, count = x + members[i, 0], y + members[i, 1], z + members[i, 2], count + 1.0
        x, y, z = x / count, y / count, z / count
        for i in run:
            if members[i, 0] == members[i, 0]:
                radius = max(radius, math.sqrt(_square(members, i, x, y, z)) + margin * members[i, 3])
        balls[ball, 0], balls[ball, 1], balls[ball, 2], balls[ball, 3] = x, y, z, radius
    return balls


@inline
def _square(points: Floats, i: int, x: float, y: float, z: float) -> float:
    return (points[i, 0] - x) ** 2 + (points[i, 1] - y) ** 2 + (points[i, 2] - z) ** 2


@kernel
def find_pixels(mesh: Mesh, point: Floats, reach: float, found: Indices) -> int:
    """List the pixels within `reach` of a point, and return their number. `found` has room for all, and 1."""
    centres, _, _, order, leaves, branches = mesh
    x, y, z, count = point[0], point[1], point[2], 0
    for branch in range(len(branches)):
        if not _square(branches, branch, x, y, z) <= (reach + branches[branch, 3]) ** 2:
            continue
        for leaf in range(branch * _RUN, min((branch + 1) * _RUN, len(leaves))):
            if not _square(leaves, leaf, x, y, z) <= (reach + leaves[leaf, 3]) ** 2:
                continue
            for k in range(leaf * _RUN, min((leaf + 1) * _RUN, len(order))):
                found[count] = i = np.uint64(order[k])  # kept only if it is near: no branch to foresee
                count += _square(centres, i, x, y, z) <= reach * reach + (MARGIN * centres[i, 3]) ** 2
    return count
