"""Peaks among points in space, and their positions refined below a pixel."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from skysift.kernels.pixels import Floats

SUPPORT = 4.0  # in σ: the pixels that enter a centroid
_FARTHEST = 1.5  # in σ: how far a centroid may move from its peak
Indices = NDArray[np.int64]


def highest_within(
    positions: Floats, heights: NDArray[np.float32], pixels: Indices, separation: float
) -> Indices:
    """The points that no other within `separation` beats. A tie goes to the lower pixel number."""
    order = np.lexsort((pixels, -heights))
    points, pixels = positions[order], pixels[order]
    alive = np.arange(len(points))
    # Nearest neighbours knock out most, so that few are left to compare with all around them.
    while len(alive) > 64:
        nearest = cKDTree(points[alive]).query(points[alive], 9, distance_upper_bound=separation)[1]
        rivals = alive[np.minimum(nearest, len(alive) - 1)]
        beaten = (
            (nearest < len(alive)) & (rivals < alive[:, None]) & (pixels[rivals] != pixels[alive, None])
        ).any(axis=1)
        alive = alive[~beaten]
        if beaten.mean() < 0.1:
            break
    mine, other = _pairs(points[alive], points, separation)
    beaten = mine[(other < alive[mine]) & (pixels[other] != pixels[alive[mine]])]
    return order[np.delete(alive, beaten)]


def centroids(
    peaks: Floats, positions: Floats, counts: Floats, model: Floats, sigma: float
) -> tuple[Floats, Floats]:
    """The maxima of the excess smoothed by a Gaussian, and their 1σ errors along one axis.

    That is the best estimate for a faint source of that width, and has no bias for any round one.
    """
    peak, point = _pairs(peaks, positions, SUPPORT * sigma * (1 + 1e-6))
    offsets, n, excess = (positions[point] - peaks[peak]) / sigma, counts[point], (counts - model)[point]

    def total(values: Floats) -> Floats:
        return np.bincount(peak, values, len(peaks)).astype(np.float64)

    shift = np.zeros(peaks.shape)
    for _ in range(25):
        apart = offsets - shift[peak]
        squares = (apart**2).sum(axis=1)
        weights = np.exp(-squares / 2)
        flux, curvature = total(weights * excess), total(weights * excess * (1 - squares / 2))
        pull = np.stack([total(weights * excess * axis) for axis in apart.T], axis=1)
        shift += np.where(
            flux[:, None] > 0, pull / np.maximum(np.maximum(curvature, flux / 2), 1e-300)[:, None], 0
        )
        shift *= _FARTHEST / np.maximum(np.linalg.norm(shift, axis=1, keepdims=True), _FARTHEST)
    scatter = np.sqrt(total(weights**2 * n * squares / 2))
    errors = scatter / np.maximum(curvature, np.maximum(scatter / _FARTHEST, 1e-300))
    return peaks + shift * sigma, errors * sigma


def _pairs(these: Floats, those: Floats, distance: float) -> tuple[Indices, Indices]:
    found = cKDTree(these).sparse_distance_matrix(cKDTree(those), distance, output_type="ndarray")
    return found["i"], found["j"]
