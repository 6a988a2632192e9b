"""The best amplitude f >= 0 of a point source at each pixel: max Σ n·ln(1 + f·c) - f·S.

c is the source's counts per unit amplitude over the model, and S the source's total on usable pixels.
Only pixels with counts enter the sum, and only where the slope at f = 0 is positive.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.discs import NOWHERE, Tree, search, search_room
from skysift.kernels.jit import helper, inline, kernel, summing
from skysift.kernels.lanes import log
from skysift.kernels.leaf_pairs import LEAF
from skysift.kernels.types import Floats, Indices

_FAINTEST = 1e-140  # a smaller model counts as this, so that c² stays finite

_SURE_LIGHT = 1e-6  # a smaller share of the PSF may be mostly rounding, if it was summed by parts


class Sparse(NamedTuple):
    """The values of an array that are not 0."""

    places: Indices  # in the flattened array
    values: Floats
    before: NDArray[np.uint32]  # for each place, how many of them come earlier

    @staticmethod
    def of(array: NDArray[Any]) -> "Sparse":
        return Sparse(*_listed(np.ascontiguousarray(array, np.float64).reshape(-1)))


class ImageFit:
    """Fits on the targets in the middle of an image. Every array has bands on its first axis."""

    def __init__(self, counts: Floats, model: Floats, weights: Floats) -> None:
        usable = model > 0
        inside, some = usable.astype(np.float64), Sparse.of(counts * usable)
        inverse = 1 / np.maximum(model.reshape(-1)[some.places], _FAINTEST)
        steps = usable.astype(np.int8)
        steps[..., :-1] -= usable[..., 1:]
        edges = Sparse.of(steps)
        self._image, self._weights = (
            (tuple(some), inverse, tuple(edges), inside),
            np.array(weights, order="C"),
        )
        self.out = np.zeros((3, *weights.shape[1:]))  # ts, amplitude and its error

    def fill(self, psf: Floats, rows: range) -> None:
        """Fit some rows of targets with one odd-sized PSF, which must fit in the image around each."""
        psf = np.array(np.broadcast_to(psf, (len(self._weights), *psf.shape[1:])), order="C")
        _fit_rows(self._image, psf, self._weights, rows.start, rows.stop, self.out)


@kernel
def _listed(flat: Floats) -> Any:
    places, before = np.flatnonzero(flat), np.zeros(flat.size + 1, np.uint32)
    for i in range(flat.size):
        before[i + 1] = before[i] + (flat[i] != 0.0)
    return places, flat[places], before


@kernel
def _fit_rows(image: Any, psf: Floats, weights: Floats, first: int, stop: int, out: Floats) -> None:
    (places, counts, before), inverse, _, inside = image
    (bands, rows, columns), (_, height, width), targets = psf.shape, inside.shape, out.shape[2]
    corner = (height - out.shape[1] - rows + 1) // 2 * width + (width - targets - columns + 1) // 2
    spans, turned = _prepared(psf)
    own, sums = np.empty((3, targets)), np.empty((3, targets))
    n, c, light = np.empty(psf.size + 8), np.empty(psf.size + 8), psf.reshape(-1)
    for y in range(first, stop):
        sums[:] = 0.0
        for band in range(bands):
            own[:] = 0.0
            for row in range(rows):
                start = corner + (band * height + y + row) * width
                _correlate(image, start, turned[band, row], spans[band, row, 0], spans[band, row, 1], own)
            for x in range(targets):
                weight = weights[band, y, x]
                sums[0, x] += weight * own[0, x]
                sums[1, x] += weight * weight * own[1, x]
                sums[2, x] += weight * own[2, x]
        for x in range(targets):
            if sums[0, x] > 0.0 and sums[2, x] < _SURE_LIGHT:
                sums[2, x] = _usable_light(inside, corner + y * width + x, psf, weights[:, y, x])
            size = np.uint64(0)
            for band in range(bands if sums[0, x] > sums[2, x] else 0):
                weight = weights[band, y, x]
                for row in range(rows):
                    start = corner + (band * height + y + row) * width + x
                    shift = (band * rows + row) * columns - start
                    low, high = np.uint64(start + spans[band, row, 0]), np.uint64(start + spans[band, row, 1])
                    for j in range(np.uint64(before[low]), np.uint64(before[high])):
                        n[size], c[size] = (
                            counts[j],
                            weight * light[np.uint64(places[j] + shift)] * inverse[j],
                        )
                        size += np.uint64(1)
            out[0, y, x], out[1, y, x], out[2, y, x] = _solve(
                n, c, np.int64(size), sums[0, x], sums[1, x], sums[2, x]
            )


@kernel
def _prepared(psf: Floats) -> Any:
    """Of each row: the range of columns that are lit, and from its end the light, its square and its sum."""
    bands, rows, columns = psf.shape
    spans, turned = np.zeros((bands, rows, 2), np.int64), np.zeros((bands, rows, 3, columns))
    for band in range(bands):
        for row in range(rows):
            low, high, running = 0, 0, 0.0
            for k in range(columns):
                if psf[band, row, k] != 0.0:
                    low, high = low if high else k, k + 1
            spans[band, row, 0], spans[band, row, 1] = low, high
            for k in range(low, high):
                light, at = psf[band, row, k], high - 1 - k
                running += light
                turned[band, row, 0, at], turned[band, row, 1, at] = light, light * light
                turned[band, row, 2, at] = running
    return spans, turned


@helper
def _correlate(image: Any, start: int, turned: Floats, low: int, high: int, sums: Floats) -> None:
    """Add a row of the PSF to each target's slope, curvature and usable light, at amplitude 0.

    Only pixels with counts add to the first two. Summed by parts, only the mask's edges add to the last.
    """
    (places, counts, before), inverse, (edges, steps, edges_before), inside = image
    slope, curvature, total, last, size = sums[0], sums[1], sums[2], start + high - 1, high - low
    if not size:
        return
    for j in range(before[start + low], before[last + slope.size]):
        x = places[j] - last
        begin, end, ratio = max(x, 0), min(x + size, slope.size), counts[j] * inverse[j]
        _add_scaled(slope[begin:end], turned[0, begin - x :], ratio)
        _add_scaled(curvature[begin:end], turned[1, begin - x :], ratio * inverse[j])
    for j in range(edges_before[start + low], edges_before[last + slope.size]):
        x = edges[j] - last
        begin = max(x + 1, 0)
        _add_scaled(total[begin : min(x + size, slope.size)], turned[2, begin - x :], steps[j])
    _add_scaled(total, inside.reshape(-1)[last:], turned[2, 0])


@helper
def _usable_light(inside: Floats, start: int, psf: Floats, weights: Floats) -> float:
    """Term by term, for the PSF whose corner is at this place of the first band."""
    (_, height, width), total = inside.shape, 0.0
    for band in range(len(psf)):
        for row in range(psf.shape[1]):
            usable = inside.reshape(-1)[start + (band * height + row) * width :]
            total += weights[band] * _usable(psf[band, row], usable, psf.shape[2])
    return total


@inline
def _add_scaled(target: Floats, source: Floats, factor: float) -> None:
    for i in range(target.size):
        target[i] += factor * source[i]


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
    points = tree[0]
    bands, room = len(counts), 0
    out, (queue, found) = np.zeros((3, leaves.size * LEAF)), search_room(tree)
    near, values, n, c = np.empty((5, 0)), np.empty((bands, 2, 0)), np.empty(0), np.empty(0)
    occupied, ends = np.empty((bands, 0), np.uint32), np.empty(bands, np.int64)
    for number in range(leaves.size):
        count = search(tree, leaves[number], chord, False, queue, found)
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
            _copy_leaf((points[0], points[1], points[2], areas), found[i], near, i * LEAF)
            for band in range(bands):
                _copy_leaf((counts[band], inverse[band]), found[i], values[band], i * LEAF)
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


@inline
def _copy_leaf(rows: Any, leaf: int, into: Floats, at: int) -> None:
    for row in range(len(rows)):
        source, target = rows[row][leaf * LEAF :], into[row, at:]
        for k in range(LEAF):
            target[k] = source[k]
