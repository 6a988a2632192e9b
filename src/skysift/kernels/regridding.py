"""Moving values between grids: bounds of patches, whole pixels added to others, and interpolation.

A stencil says how to interpolate at some points. Neighbouring points often share their four source
pixels, so each point has the number of a row of `corners`, and three `weights`: along the first pair
of corners, along the second pair, and between the pairs. A point outside the source has the number -1.
"""

import math

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.jit import helper, inline, kernel
from skysift.kernels.projections import angle_from, spread_bits
from skysift.kernels.types import Floats, Indices

Numbers = NDArray[np.int32]
Weights = NDArray[np.float32]
ELSEWHERE, OUTSIDE = -1, -2  # a pixel lands in another block, or on none
_STRIP = 512


@inline
def _squared_distance(vectors: Floats, row: int, column: int, x: float, y: float, z: float) -> float:
    a, b, c = vectors[0, row, column] - x, vectors[1, row, column] - y, vectors[2, row, column] - z
    return a * a + b * b + c * c


@kernel
def bounding_balls(vectors: Floats, step: int, length: int, padding: float, balls: Floats) -> None:
    """For windows of a lattice of vectors, the centre and radius of a ball that holds each; else NaN.

    A radius is padded by a multiple of the widest gap between neighbouring points.
    """
    for i in range(balls.shape[0]):
        for j in range(balls.shape[1]):
            window = vectors[:, i * step : i * step + length, j * step : j * step + length]
            x = y = z = count = radius = gap = 0.0
            for row in range(window.shape[1]):
                for column in range(window.shape[2]):
                    a, b, c = window[0, row, column], window[1, row, column], window[2, row, column]
                    if a == a:
                        x, y, z, count = x + a, y + b, z + c, count + 1
            x, y, z = x / count, y / count, z / count
            for row in range(window.shape[1]):
                for column in range(window.shape[2]):
                    a, b, c = window[0, row, column], window[1, row, column], window[2, row, column]
                    own = _squared_distance(window, row, column, x, y, z)
                    below = _squared_distance(window, max(row - 1, 0), column, a, b, c)
                    beside = _squared_distance(window, row, max(column - 1, 0), a, b, c)
                    radius = own if own > radius else radius  # which is false for NaN
                    gap = below if below > gap else gap
                    gap = beside if beside > gap else gap
            balls[i, j, 0], balls[i, j, 1], balls[i, j, 2] = x, y, z
            balls[i, j, 3] = math.sqrt(radius) + padding * math.sqrt(gap)


@kernel
def block_places(
    x: Floats, y: Floats, shape: tuple[int, int], box: tuple[int, int, int, int], out: Numbers
) -> int:
    """Where positions lie in the flat `box` (top, bottom, left, right) of a grid. Returns how many do."""
    top, bottom, left, right = box
    inside = 0
    for i in range(out.size):
        column, row = np.floor(x[i]), np.floor(y[i])
        on_grid = (column >= 0) & (column < shape[1]) & (row >= 0) & (row < shape[0])
        in_box = (column >= left) & (column < right) & (row >= top) & (row < bottom)
        place = (row - top) * (right - left) + column - left
        out[i] = np.int32(place if in_box else (ELSEWHERE if on_grid else OUTSIDE))
        inside += in_box
    return inside


@kernel
def add_at(places: Numbers, used: NDArray[np.bool_], values: Floats, sums: Floats) -> None:
    """Add the used values of each plane (planes, n) to its sums, at those places that are not negative."""
    for plane in range(values.shape[0]):
        for i in range(places.size):
            if places[i] >= 0 and used[plane, i]:
                sums[plane, np.uint32(places[i])] += values[plane, i]


@kernel
def image_stencil(
    x: Floats,
    y: Floats,
    shape: tuple[int, int],
    wraps: bool,
    numbers: Numbers,
    weights: Weights,
    corners: Indices,
) -> int:
    """Bilinear, and level in the outer half of the edge's pixels. Returns how many corners it filled.

    Pixel edges are at whole positions, and corners are flat pixel numbers.
    """
    height, width = shape
    count, last_column, last_row = 0, -2.0, -2.0
    for i in range(x.size):
        if not (0 <= x[i] <= width and 0 <= y[i] <= height):
            numbers[i] = -1
            continue
        column, row = np.floor(x[i] - 0.5), np.floor(y[i] - 0.5)
        if column != last_column or row != last_row:
            left, right = int(column), int(column) + 1
            left = left if left >= 0 else (width - 1 if wraps else 0)
            right = right if right < width else (0 if wraps else width - 1)
            low, high = max(int(row), 0) * width, min(int(row) + 1, height - 1) * width
            corners[count, 0], corners[count, 1] = low + left, low + right
            corners[count, 2], corners[count, 3] = high + left, high + right
            count, last_column, last_row = count + 1, column, row
        numbers[i] = count - 1
        weights[0, i] = weights[1, i] = x[i] - 0.5 - column
        weights[2, i] = y[i] - 0.5 - row
    return count


@inline
def _ring_length(order: int, ring: int) -> int:
    return 4 * min(ring, (4 << order) - ring, 1 << order)


@inline
def _ring_shift(order: int, ring: int) -> float:
    """How far its first pixel's centre lies from longitude 0, in pixels."""
    nside = 1 << order
    return 0.0 if (ring >= nside) & (ring <= 3 * nside) & ((ring - nside) & 1 == 1) else 0.5


@helper
def _colatitude(order: int, ring: int) -> float:
    """Of a ring, counted from 1. Those just past the first and the last are the poles."""
    nside = 1 << order
    north = min(ring, 4 * nside - ring)
    if north < nside:
        angle = 2 * math.asin(north / (nside * math.sqrt(6)))
    else:
        angle = math.acos((2 - north / nside) * (2 / 3))
    return angle if north == ring else math.pi - angle


@helper
def _nested_cell(order: int, ring: int, place: int) -> int:
    """The pixel at a place along a ring, which may be past either of its ends."""
    nside, length = 1 << order, _ring_length(order, ring)
    place = place + length if place < 0 else (place - length if place >= length else place)
    quarter = length >> 2
    if quarter < nside:
        turn = (place >= quarter) + (place >= 2 * quarter) + (place >= 3 * quarter)
        along = place - turn * quarter
        if ring < nside:
            face, x, y = turn, nside - quarter + along, nside - 1 - along
        else:
            face, x, y = turn + 8, along, quarter - 1 - along
    else:  # as in `nested_cells`, by the two families of pixel edges
        twice = 2 * place + (1 if _ring_shift(order, ring) else 0)
        a, b = (twice + ring - nside) >> 1, (twice - ring + 3 * nside) >> 1
        face_a, face_b = a >> order, b >> order
        face = (face_a & 3) | 4 if face_a == face_b else (face_a & 3 if face_a < face_b else (face_b & 3) + 8)
        x, y = b & nside - 1, ~a & nside - 1
    return face << 2 * order | spread_bits(x) | spread_bits(y) << 1


@kernel
def healpix_stencil(
    order: int, u: Floats, v: Floats, w: Floats, numbers: Numbers, weights: Weights, corners: Indices
) -> int:
    """HEALPix's own scheme: linear along the two nearest rings, then in colatitude. Corners are NESTED."""
    nside = 1 << order
    turns, colatitudes, rings = np.empty(_STRIP), np.empty(_STRIP), np.empty(_STRIP)
    count, ring, last = 0, -1, (-1, 0.0, 0.0)
    upper = lower = 0
    top = per_radian = upper_length = lower_length = upper_shift = lower_shift = 0.0
    for start in range(0, u.size, _STRIP):
        a, b, c = u[start : start + _STRIP], v[start : start + _STRIP], w[start : start + _STRIP]
        for k in range(a.size):  # this loop vectorises, and the next cannot
            squared = a[k] * a[k] + b[k] * b[k]
            turn = angle_from(b[k], a[k]) * (0.5 / math.pi) if squared > 0 else 0.0
            turns[k], colatitudes[k] = turn + 1 if turn < 0 else turn, angle_from(math.sqrt(squared), c[k])
            reach = math.sqrt(3 * squared / (1 + abs(c[k])))
            polar = reach if c[k] > 0 else 4 - reach
            rings[k] = min(nside * (polar if reach < 1 else 2 - 1.5 * c[k]), 4 * nside - 0.5)
        for k in range(a.size):
            i = start + k
            if colatitudes[k] != colatitudes[k]:
                numbers[i] = -1
                continue
            if int(rings[k]) != ring:
                ring = int(rings[k])
                upper, lower = max(ring, 1), min(ring + 1, 4 * nside - 1)
                top = _colatitude(order, ring)
                per_radian = 1 / (_colatitude(order, ring + 1) - top)
                upper_length, upper_shift = float(_ring_length(order, upper)), _ring_shift(order, upper)
                lower_length, lower_shift = float(_ring_length(order, lower)), _ring_shift(order, lower)
            above, below = turns[k] * upper_length - upper_shift, turns[k] * lower_length - lower_shift
            first, second = np.floor(above), np.floor(below)
            if (ring, first, second) != last:
                for side in range(2):
                    # Around a pole, the ring's two far pixels take the place of the ring that is missing.
                    corners[count, side] = _nested_cell(order, upper, int(first) + side + 2 * (ring < upper))
                    corners[count, 2 + side] = _nested_cell(
                        order, lower, int(second) + side + 2 * (ring == lower)
                    )
                count, last = count + 1, (ring, first, second)
            above, below = above - first, below - second
            down = min(max((colatitudes[k] - top) * per_radian, 0.0), 1.0)
            if ring < upper:  # the pole's value is the mean of all four
                above, below, down = 0.5, (2 * below * down + (1 - down) / 2) / (1 + down), (1 + down) / 2
            elif ring == lower:
                above, below, down = (2 * above * (1 - down) + down / 2) / (2 - down), 0.5, down / 2
            numbers[i], weights[0, i], weights[1, i], weights[2, i] = count - 1, above, below, down
    return count


@helper
def _without_blanks(values: Floats, first: float, second: float, between: float) -> float:
    """The mean of the corners that are not NaN, if they have at least half of the weight."""
    total = weight = 0.0
    shares = (1 - first) * (1 - between), first * (1 - between), (1 - second) * between, second * between
    for corner in range(4):
        if values[corner] == values[corner]:
            total, weight = total + shares[corner] * values[corner], weight + shares[corner]
    return total / weight if weight >= 0.5 else np.nan


@kernel
def interpolate(numbers: Numbers, weights: Weights, values: Floats, outside: float, out: Floats) -> None:
    """`values` are those at a stencil's corners."""
    for i in range(out.size):
        if numbers[i] < 0:
            out[i] = outside
            continue
        row = np.uint32(numbers[i])
        first, second, between = (
            np.float64(weights[0, i]),
            np.float64(weights[1, i]),
            np.float64(weights[2, i]),
        )
        upper = values[row, 0] + first * (values[row, 1] - values[row, 0])
        lower = values[row, 2] + second * (values[row, 3] - values[row, 2])
        value = upper + between * (lower - upper)
        if value != value:
            value = _without_blanks(values[row], first, second, between)
        out[i] = value
