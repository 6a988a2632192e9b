"""The best amplitude f >= 0 of a point source at each pixel: max Σ n·ln(1 + f·c) - f·S.

c is the source's counts per unit amplitude over the model, and S the source's total on usable pixels.
Only pixels with counts enter the sum, and only where the slope at f = 0 is positive.
"""

from typing import Any

import numpy as np

from skysift.kernels.discs import LEAF, NOWHERE, Tree, copy_leaf, search
from skysift.kernels.jit import helper, inline, kernel, summing
from skysift.kernels.lanes import log
from skysift.kernels.types import Floats, Indices

_FAINTEST = 1e-140  # a smaller model counts as this, so that c² stays finite


def fit_image(counts: Floats, model: Floats, psf: Floats, weights: Floats) -> Floats:
    """ts, amplitude and its error wherever the whole PSF fits. Every array has bands on its first axis."""
    (_, rows, columns), shape = psf.shape, weights.shape[1:]
    usable = model > 0
    counts = np.where(usable, counts, 0.0)
    inverse = 1 / np.maximum(model, _FAINTEST)
    slope, curvature, total = np.zeros((3, *shape))
    for band, (light, weight) in enumerate(zip(psf, weights, strict=True)):
        ratio = counts[band] * inverse[band]
        slope += weight * _correlated(ratio, light, shape)
        curvature += weight**2 * _correlated(ratio * inverse[band], light**2, shape)
        # Summed by parts, the usable share of the PSF needs work only where the mask has an edge.
        inside, running = usable[band].astype(np.float64), light.cumsum(axis=1)
        share = _correlated(inside[:, :-1] - inside[:, 1:], running[:, :-1], shape)
        for row in range(rows):
            share += running[row, -1] * inside[row : row + shape[0], columns - 1 :]
        total += weight * share
    out = np.zeros((3, *shape))
    _fit_image(
        counts, inverse, np.array(psf, order="C"), np.array(weights, order="C"), slope, curvature, total, out
    )
    return out


def _correlated(values: Floats, light: Floats, shape: tuple[int, ...]) -> Floats:
    out = np.zeros(shape)
    _scatter(values, np.array(light[::-1, ::-1], order="C"), out)
    return out


@kernel
def _scatter(values: Floats, turned: Floats, out: Floats) -> None:
    """Correlate by adding the turned PSF once for each value that is not 0."""
    rows, columns = turned.shape
    for y in range(values.shape[0]):
        for x in range(values.shape[1]):
            if values[y, x] != 0.0:
                first, last = max(x - columns + 1, 0), min(x + 1, out.shape[1])
                for row in range(max(y - rows + 1, 0), min(y + 1, out.shape[0])):
                    _add_scaled(
                        out[row, first:last],
                        turned[row - y + rows - 1, first - x + columns - 1 :],
                        values[y, x],
                    )


@inline
def _add_scaled(target: Floats, source: Floats, factor: float) -> None:
    for i in range(target.size):
        target[i] += factor * source[i]


@kernel
def _fit_image(
    counts: Floats,
    inverse: Floats,
    psf: Floats,
    weights: Floats,
    slope: Floats,
    curvature: Floats,
    total: Floats,
    out: Floats,
) -> None:
    bands, rows, columns = psf.shape
    width = counts.shape[2]
    # The pixels with counts, row by row, and how many of them come before each pixel.
    flat = counts.reshape(-1)
    places, before = np.flatnonzero(flat), np.zeros(flat.size + 1, np.uint32)
    for i in range(flat.size):
        before[i + 1] = before[i] + (flat[i] != 0.0)
    some_n, some_inverse = flat[places], inverse.reshape(-1)[places]
    n, c, light = np.empty(psf.size + 8), np.empty(psf.size + 8), psf.reshape(-1)
    for y in range(out.shape[1]):
        for x in range(out.shape[2]):
            size = np.uint64(0)
            for band in range(bands if slope[y, x] > total[y, x] else 0):
                weight = weights[band, y, x]
                for row in range(rows):
                    start = (band * counts.shape[1] + y + row) * width + x
                    shift = (band * rows + row) * columns - start
                    for j in range(
                        np.uint64(before[np.uint64(start)]), np.uint64(before[np.uint64(start + columns)])
                    ):
                        n[size], c[size] = (
                            some_n[j],
                            weight * light[np.uint64(places[j] + shift)] * some_inverse[j],
                        )
                        size += np.uint64(1)
            out[0, y, x], out[1, y, x], out[2, y, x] = _solve(
                n, c, np.int64(size), slope[y, x], curvature[y, x], total[y, x]
            )


def fit_points(
    tree: Tree,
    areas: Floats,
    counts: Floats,
    model: Floats,
    leaves: Indices,
    profiles: Floats,
    reach: float,
    weights: Floats,
) -> Floats:
    """The same for the points of some leaves, with profiles that reach `reach` radians."""
    chord = 2 * np.sin(min(reach, np.pi) / 2)
    angles = 2 * np.arcsin(np.linspace(0, chord / 2, profiles.shape[1]))
    tables = np.array(
        [np.interp(angles, np.linspace(0, reach, len(angles)), profile) for profile in profiles]
    )
    usable = (model > 0).astype(np.float64)
    arrays = (
        areas,
        counts * usable,
        usable / np.maximum(model, _FAINTEST),
        leaves,
        np.pad(tables, [(0, 0), (0, 1)]),
    )
    return _fit_points(tuple(tree), *arrays, float(chord) * (1 + 1e-12), np.array(weights, order="C"))


@kernel
def _fit_points(
    tree: Any,
    areas: Floats,
    counts: Floats,
    inverse: Floats,
    leaves: Indices,
    tables: Floats,
    chord: float,
    weights: Floats,
) -> Floats:
    points, balls, _ = tree
    bands, room = len(counts), 0
    out, stack, found = (
        np.zeros((3, leaves.size * LEAF)),
        np.empty(256, np.int64),
        np.empty(len(balls), np.int64),
    )
    near, values, n, c = np.empty((5, 0)), np.empty((bands, 2, 0)), np.empty(0), np.empty(0)
    occupied, ends = np.empty((bands, 0), np.uint32), np.empty(bands, np.int64)
    for number in range(leaves.size):
        count = search(tree, leaves[number], chord, False, stack, found)
        size = count * LEAF
        if size > room:
            room = 2 * size
            near, values, occupied = (
                np.empty((5, room)),
                np.empty((bands, 2, room)),
                np.empty((bands, room), np.uint32),
            )
            n, c = np.empty(bands * room + 8), np.empty(bands * room + 8)
        for i in range(count):
            copy_leaf((points[0], points[1], points[2], areas), found[i], near, i * LEAF)
            for band in range(bands):
                copy_leaf((counts[band], inverse[band]), found[i], values[band], i * LEAF)
        for band in range(bands):
            ends[band] = 0
            for j in range(size):
                occupied[band, ends[band]] = j
                ends[band] += int(values[band, 0, j] > 0.0)
        for k in range(LEAF):
            i, target = leaves[number] * LEAF + k, number * LEAF + k
            packed, total, whole = 0, 0.0, 0.0
            for band in range(bands if points[0, i] != NOWHERE else 0):
                if band < len(tables):
                    whole = _light(near, size, points[0, i], points[1, i], points[2, i], tables[band], chord)
                scale = weights[band, target] / whole
                total += scale * _usable(near[4], values[band, 1], size)
                for j in occupied[band, : ends[band]]:
                    n[packed], c[packed] = values[band, 0, j], scale * near[4, j] * values[band, 1, j]
                    packed += int(c[packed] > 0.0)
            slope, curvature = _derivatives(n, c, packed, 0.0)
            out[0, target], out[1, target], out[2, target] = _solve(n, c, packed, slope, curvature, total)
    return out


@summing
def _light(near: Floats, size: int, x: float, y: float, z: float, table: Floats, chord: float) -> float:
    """Put the profile times the solid angle into the last row of `near`, and return its sum."""
    xs, ys, zs, areas, light = near[0], near[1], near[2], near[3], near[4]
    last = table.size - 2.0
    for j in range(size):
        light[j] = np.sqrt((xs[j] - x) ** 2 + (ys[j] - y) ** 2 + (zs[j] - z) ** 2) * (last / chord)
    whole = 0.0
    for j in range(size):
        place = min(light[j], last)
        below = np.uint32(place)
        value = table[below] + (place - below) * (table[below + 1] - table[below])
        light[j] = value * areas[j] * (light[j] <= last)
        whole += light[j]
    return whole


@summing
def _usable(light: Floats, inverse: Floats, size: int) -> float:
    total = 0.0
    for j in range(size):
        total += light[j] * (inverse[j] > 0.0)
    return total


@helper
def _solve(n: Floats, c: Floats, size: int, slope: float, curvature: float, total: float) -> Any:
    """Newton's method on 1/Σ n·c/(1 + f·c), which is concave and nearly straight, so it never overshoots."""
    if not slope > total > 0.0:
        return 0.0, 0.0, 1.0 / np.sqrt(curvature)
    padded = (size + 7) // 8 * 8
    for i in range(size, padded):
        n[i] = c[i] = 0.0
    amplitude = 0.0
    for _ in range(200):
        step = (slope / total - 1.0) * slope / curvature
        amplitude += step
        if step <= 1e-4 * amplitude:
            break
        slope, curvature = _derivatives(n, c, padded, amplitude)
    return (
        max(2.0 * (_log_ratio(n, c, padded, amplitude) - amplitude * total), 0.0),
        amplitude,
        1.0 / np.sqrt(curvature),
    )


@summing
def _derivatives(n: Floats, c: Floats, size: int, amplitude: float) -> Any:
    slope = curvature = 0.0
    for i in range(size):
        share = c[i] / (1.0 + amplitude * c[i])
        slope += n[i] * share
        curvature += n[i] * share * share
    return slope, curvature


@summing
def _log_ratio(n: Floats, c: Floats, size: int, amplitude: float) -> float:
    total = 0.0
    for i in range(size):
        total += n[i] * log(1.0 + amplitude * c[i])
    return total
