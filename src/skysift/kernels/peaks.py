"""Peaks among points in space, and their positions refined below a pixel.

Points are hashed by the cube that they lie in, so all within a cube's side of one lie in 27 buckets.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.jit import helper, inline, kernel
from skysift.kernels.types import Floats, Indices

SUPPORT = 4.0  # in σ: the pixels that enter a centroid
_FARTHEST = 1.5  # in σ: how far a centroid may move from its peak


def highest_within(
    positions: Floats, heights: NDArray[np.float32], pixels: Indices, separation: float
) -> Indices:
    """The points that no other within `separation` beats. A tie goes to the lower pixel number."""
    # Heights are positive, so they sort as their bits do, and NumPy sorts one key far faster than two.
    by_pixel = np.argsort(pixels, kind="stable")
    keys = (~np.abs(heights[by_pixel]).view(np.uint32)).astype(np.uint64) << 32 | np.arange(
        len(pixels), dtype=np.uint64
    )
    order = by_pixel[np.sort(keys).astype(np.uint32)]
    points = np.array(positions[order] / separation, order="C")
    return order[_unbeaten(points, pixels[order], _buckets(points))]


def centroids(
    peaks: Floats, positions: Floats, counts: Floats, model: Floats, sigma: float
) -> tuple[Floats, Floats]:
    """The maxima of the excess smoothed by a Gaussian, and their 1σ errors along one axis.

    That is the best estimate for a faint source of that width, and has no bias for any round one.
    """
    side = SUPPORT * sigma * (1 + 1e-6)
    centres, points = (np.array(values / side, order="C") for values in (peaks, positions))
    found = _centroids(centres, points, np.array(counts), counts - model, _buckets(points))
    return peaks + found[:, :3] * sigma, found[:, 3] * sigma


@inline
def _bucket(point: Floats, step: int, buckets: int) -> int:
    """Of the point's own cube for step 0, and of those around it up to 26. No two of those share one."""
    x, y, z = step % 3, step // 3 % 3, step // 9
    x, y, z = (
        math.floor(point[0]) + (x + 1) % 3 - 1,
        math.floor(point[1]) + (y + 1) % 3 - 1,
        math.floor(point[2]) + (z + 1) % 3 - 1,
    )
    mixed = ((x >> 2) * 73856093) ^ ((y >> 2) * 19349663) ^ ((z >> 2) * 83492791)
    return (mixed * 64 + (x & 3) + 4 * (y & 3) + 16 * (z & 3)) & (buckets - 1)


@kernel
def _buckets(points: Floats) -> Any:
    """For each bucket its first point, and for each point the next in its bucket, or -1."""
    buckets = 64
    while buckets < 4 * len(points):
        buckets *= 2
    first, following = np.full(buckets, -1), np.empty(len(points), np.int64)
    for i in range(len(points) - 1, -1, -1):
        bucket = _bucket(points[i], 0, buckets)
        following[i], first[bucket] = first[bucket], i
    return first, following


@inline
def _square(a: Floats, b: Floats) -> float:
    return (a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2 + (a[2] - b[2]) ** 2


@helper
def _is_beaten(points: Floats, pixels: Indices, table: Any, i: int) -> bool:
    first, following = table
    for step in range(27):
        j = first[_bucket(points[i], step, first.size)]
        while 0 <= j < i:  # the points come best first
            if pixels[j] != pixels[i] and _square(points[i], points[j]) <= 1.0:
                return True
            j = following[j]
    return False


@kernel
def _unbeaten(points: Floats, pixels: Indices, table: Any) -> NDArray[np.bool_]:
    out = np.empty(len(points), np.bool_)
    for i in range(len(points)):
        out[i] = not _is_beaten(points, pixels, table, i)
    return out


@kernel
def _centroids(peaks: Floats, points: Floats, counts: Floats, excess: Floats, table: Any) -> Floats:
    """Each peak's shift and error, in σ."""
    first, following = table
    out, near = np.zeros((len(peaks), 4)), np.empty((len(points), 5))
    for peak in range(len(peaks)):
        size = 0
        for step in range(27):
            j = first[_bucket(peaks[peak], step, first.size)]
            while j >= 0:
                if _square(peaks[peak], points[j]) <= 1.0:
                    for axis in range(3):
                        near[size, axis] = (points[j, axis] - peaks[peak, axis]) * SUPPORT
                    near[size, 3], near[size, 4] = counts[j], excess[j]
                    size += 1
                j = following[j]
        _climb(near[:size], out[peak])
    return out


@helper
def _climb(near: Floats, shift: Floats) -> None:
    """Newton's method, with steps of at most twice the mean shift's."""
    for _ in range(25):
        flux = curvature = scatter = x = y = z = 0.0
        for j in range(len(near)):
            half_square = _square(near[j], shift) / 2
            weight = math.exp(-half_square)
            light = weight * near[j, 4]
            flux, curvature = flux + light, curvature + light * (1 - half_square)
            scatter += weight * weight * near[j, 3] * half_square
            x, y, z = (
                x + light * (near[j, 0] - shift[0]),
                y + light * (near[j, 1] - shift[1]),
                z + light * (near[j, 2] - shift[2]),
            )
        shift[3] = math.sqrt(scatter) / max(curvature, math.sqrt(scatter) / _FARTHEST, 1e-300)
        if flux <= 0.0:
            return
        gain = 1 / max(curvature, flux / 2)
        moved = shift[0] + gain * x, shift[1] + gain * y, shift[2] + gain * z
        back = _FARTHEST / max(math.sqrt(moved[0] ** 2 + moved[1] ** 2 + moved[2] ** 2), _FARTHEST)
        step = (
            abs(moved[0] * back - shift[0])
            + abs(moved[1] * back - shift[1])
            + abs(moved[2] * back - shift[2])
        )
        shift[0], shift[1], shift[2] = moved[0] * back, moved[1] * back, moved[2] * back
        if step < 1e-5:
            return
