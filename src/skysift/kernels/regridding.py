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
_STRIP = 504  # points worked on at once; at 512 the parts of one array would compete for cache lines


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
def _ring(nside: float, ring: float) -> tuple[float, float]:
    """A ring's length, and how far its first centre lies from longitude 0, in pixels. Rings count from 1."""
    quarter = min(ring, 4 * nside - ring, nside)
    is_odd = (ring - nside) - 2 * np.floor((ring - nside) / 2) == 1
    return 4 * quarter, 0.0 if (quarter == nside) & is_odd else 0.5


@inline
def _colatitude(ring: float) -> float:
    """Of a ring's number over NSIDE, which runs from 0 at the north pole to 4 at the south."""
    reach = min(ring, 4 - ring)
    drop = reach * reach / 3 if reach < 1 else 1 - (2 - reach) * (2 / 3)  # 1 - |z|
    return angle_from(math.sqrt(drop * (2 - drop)), math.copysign(1 - drop, 2 - ring))


@inline
def _nested_cell(order: int, ring: int, place: int) -> int:
    """The pixel at a place along a ring, perhaps past either end. It has no branch, and vectorises."""
    nside = 1 << order
    quarter = min(ring, 4 * nside - ring, nside)
    place += (4 * quarter if place < 0 else 0) - (4 * quarter if place >= 4 * quarter else 0)
    turn = int(place >= quarter) + int(place >= 2 * quarter) + int(place >= 3 * quarter)
    along, north, polar = place - turn * quarter, ring < nside, quarter < nside
    # Between the caps, as in `nested_cells`, by the two families of pixel edges.
    twice = 2 * place + (~(ring - nside) & 1)
    a, b = (twice + ring - nside) >> 1, (twice - ring + 3 * nside) >> 1
    face_a, face_b = a >> order, b >> order
    face = (face_a & 3) | 4 if face_a == face_b else (face_a & 3 if face_a < face_b else (face_b & 3) + 8)
    face = turn + (0 if north else 8) if polar else face
    x = along + (nside - quarter if north else 0) if polar else b & nside - 1
    y = (nside if north else quarter) - 1 - along if polar else ~a & nside - 1
    return face << 2 * order | spread_bits(x) | spread_bits(y) << 1


@inline
def _between_rings(nside: float, u: float, v: float, w: float) -> tuple[float, ...]:
    """The ring above a direction, the pixels before it on that ring and the next, and the three weights."""
    squared = u * u + v * v
    turn = angle_from(v, u) * (0.5 / math.pi) if squared > 0 else 0.0
    turn = turn + 1 if turn < 0 else turn
    reach = math.sqrt(3 * squared / (1 + abs(w)))
    ring = np.floor(nside * ((reach if w > 0 else 4 - reach) if reach < 1 else 2 - 1.5 * w))
    ring = 4 * nside - 1 if ring == 4 * nside else ring
    top, bottom = _colatitude(ring / nside), _colatitude((ring + 1) / nside)
    down = min(max((angle_from(math.sqrt(squared), w) - top) / (bottom - top), 0.0), 1.0)
    length, shift = _ring(nside, max(ring, 1.0))
    above = turn * length - shift
    length, shift = _ring(nside, min(ring + 1, 4 * nside - 1))
    below = turn * length - shift
    first, second = np.floor(above), np.floor(below)
    above, below = above - first, below - second
    # A pole's value is the mean of the four pixels around it: the near two, and the far two.
    north, south = ring == 0, ring == 4 * nside - 1
    near = down if north else 1 - down
    near = (2 * above * near + (1 - near) / 2) / (1 + near)
    above, below = 0.5 if north else (near if south else above), 0.5 if south else (near if north else below)
    return ring, first, second, above, below, (1 + down) / 2 if north else (down / 2 if south else down)


@kernel
def healpix_stencil(
    order: int, u: Floats, v: Floats, w: Floats, numbers: Numbers, weights: Weights, corners: Indices
) -> int:
    """HEALPix's own scheme: linear along the two nearest rings, then in colatitude. Corners are NESTED."""
    nside, count = 1 << order, 0
    # At fixed offsets in one array, LLVM can tell that the results do not overlap, and vectorises.
    found, fresh = np.empty(6 * _STRIP), np.empty(7 * _STRIP, np.int64)
    for start in range(0, u.size, _STRIP):
        a, b, c = u[start : start + _STRIP], v[start : start + _STRIP], w[start : start + _STRIP]
        for k in range(a.size):
            ring, first, second, above, below, down = _between_rings(float(nside), a[k], b[k], c[k])
            found[k], found[_STRIP + k], found[2 * _STRIP + k] = ring, first, second
            found[3 * _STRIP + k], found[4 * _STRIP + k], found[5 * _STRIP + k] = above, below, down
        for row in range(3):
            target = weights[row, start : start + _STRIP]
            for k in range(a.size):
                target[k] = found[(3 + row) * _STRIP + k]
        new, last, own = 0, (-1.0, 0.0, 0.0), numbers[start : start + _STRIP]
        for k in range(a.size):
            if c[k] != c[k]:
                own[k] = -1
                continue
            ring, first, second = found[k], found[_STRIP + k], found[2 * _STRIP + k]
            fresh[new], fresh[_STRIP + new], fresh[2 * _STRIP + new] = ring, first, second  # spares a branch
            new += (ring != last[0]) | (first != last[1]) | (second != last[2])
            own[k], last = count + new - 1, (ring, first, second)
        for k in range(new):
            upper = fresh[k]
            one = fresh[_STRIP + k] + (2 if upper == 0 else 0)  # past a pole lie its two far pixels
            other = fresh[2 * _STRIP + k] + (2 if upper == 4 * nside - 1 else 0)
            upper, lower = max(upper, 1), min(upper + 1, 4 * nside - 1)
            fresh[3 * _STRIP + k] = _nested_cell(order, upper, one)
            fresh[4 * _STRIP + k] = _nested_cell(order, upper, one + 1)
            fresh[5 * _STRIP + k] = _nested_cell(order, lower, other)
            fresh[6 * _STRIP + k] = _nested_cell(order, lower, other + 1)
        rows = corners[count : count + new]
        for k in range(new):
            for corner in range(4):
                rows[k, corner] = fresh[(3 + corner) * _STRIP + k]
        count += new
    return count


@kernel
def close_gaps(places: Indices, shift: int, is_read: NDArray[np.bool_]) -> None:
    """Mark the runs of 2^shift that hold some places, and renumber those as if no other run were there.

    A place of -1 stays as it is.
    """
    for place in places:
        if place >= 0:
            is_read[np.uint64(place >> shift)] = True
    skipped = np.cumsum(~is_read) << shift
    for i in range(places.size):
        if places[i] >= 0:
            places[i] -= skipped[np.uint64(places[i] >> shift)]


@helper
def _without_blanks(values: tuple[float, ...], first: float, second: float, between: float) -> float:
    """The mean of the corners that are not NaN, if they have at least half of the weight."""
    total = weight = 0.0
    shares = (1 - first) * (1 - between), first * (1 - between), (1 - second) * between, second * between
    for corner in range(4):
        if values[corner] == values[corner]:
            total, weight = total + shares[corner] * values[corner], weight + shares[corner]
    return total / weight if weight >= 0.5 else np.nan


@kernel
def interpolate(
    numbers: Numbers, weights: Weights, corners: Indices, values: Floats, outside: float, out: Floats
) -> None:
    """The corners are places in `values`, whose last stands for a pixel that is missing."""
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
        a, b = values[corners[row, 0]], values[corners[row, 1]]
        c, d = values[corners[row, 2]], values[corners[row, 3]]
        upper, lower = a + first * (b - a), c + second * (d - c)
        value = upper + between * (lower - upper)
        if value != value:
            value = _without_blanks((a, b, c, d), first, second, between)
        out[i] = value
