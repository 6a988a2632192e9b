"""Which points lie inside circles, ellipses, boxes and polygons, on a plane or on the sphere.

Points are (x, y, 0) or unit vectors. They are tested a tile at a time, against only those shapes whose
bounding balls reach the tile, so the cost follows the area of the shapes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.jit import helper, inline, kernel
from skysift.kernels.projections import angle_from
from skysift.kernels.types import Floats, Indices

KINDS = ("circle", "ellipse", "box", "polygon")
_CIRCLE, _ELLIPSE, _BOX, _POLYGON = range(len(KINDS))
SHAPE = np.dtype(
    [
        ("centre", "f8", 3),
        ("reach", "f8"),  # the radius of its bounding ball
        ("first_axis", "f8", 3),
        ("second_axis", "f8", 3),
        ("outer", "f8", 2),  # half of its extent along each axis; on the sphere in degrees
        ("inner", "f8", 2),  # the same of its hole
        ("sector", "f8", 2),  # where it starts and how wide it is, in degrees from the first axis
        ("vertices", "i8", 2),  # the start and stop of its rows
        ("kind", "i8"),
        ("negated", "i8"),
    ]
)
_TILE_POINTS = 1024


@inline
def _within(kind: int, u: float, v: float, a: float, b: float) -> bool:
    if kind == _CIRCLE:
        return u * u + v * v < a * a
    if kind == _BOX:
        return abs(u) < a and abs(v) < b
    return a * b > 0 and (u * b) ** 2 + (v * a) ** 2 <= (a * b) ** 2


@helper
def _in_polygon(vertices: Floats, start: int, stop: int, u: float, v: float) -> bool:
    inside, last = False, stop - 1
    for i in range(start, stop):
        u0, v0, u1, v1 = vertices[i, 0], vertices[i, 1], vertices[last, 0], vertices[last, 1]
        if (v0 > v) != (v1 > v) and u < (u1 - u0) * (v - v0) / (v1 - v0) + u0:
            inside = not inside
        last = i
    return inside


@inline
def _contains(shape: Any, vertices: Floats, on_sphere: bool, x: float, y: float, z: float) -> bool:
    x, y, z = x - shape.centre[0], y - shape.centre[1], z - shape.centre[2]
    squared = x * x + y * y + z * z
    if not squared <= shape.reach * shape.reach:
        return False
    u = x * shape.first_axis[0] + y * shape.first_axis[1] + z * shape.first_axis[2]
    v = x * shape.second_axis[0] + y * shape.second_axis[1] + z * shape.second_axis[2]
    height = 1 - squared / 2 if on_sphere else 1.0
    if shape.kind == _POLYGON:  # on the tangent plane, great circles are straight
        return _in_polygon(vertices, shape.vertices[0], shape.vertices[1], u / height, v / height)
    if on_sphere:  # true distance and direction from the centre
        across = math.sqrt(u * u + v * v)
        distance = math.degrees(angle_from(across, height))
        u, v = (u * distance / across, v * distance / across) if across > 0 else (distance, 0.0)
    if not _within(shape.kind, u, v, shape.outer[0], shape.outer[1]):
        return False
    if _within(shape.kind, u, v, shape.inner[0], shape.inner[1]):
        return False
    if shape.sector[1] >= 360:
        return True
    return (math.degrees(math.atan2(v, u)) - shape.sector[0]) % 360 < shape.sector[1]


@helper
def _bound(points: Floats, top: int, bottom: int, left: int, right: int, box: Floats) -> None:
    """The lowest and highest of each coordinate. NaN is passed over."""
    for axis in range(3):
        low, high = np.inf, -np.inf
        for row in range(top, bottom):
            for value in points[axis, row, left:right]:
                low, high = value if value < low else low, value if value > high else high
        box[0, axis], box[1, axis] = low, high


@kernel
def _around(boxes: Floats) -> Floats:
    box = np.empty((2, 3))
    for axis in range(3):
        box[0, axis], box[1, axis] = boxes[:, 0, axis].min(), boxes[:, 1, axis].max()
    return box


@inline
def _reaches(shape: Any, box: Floats) -> bool:
    squared = 0.0
    for axis in range(3):
        squared += max(box[0, axis] - shape.centre[axis], shape.centre[axis] - box[1, axis], 0.0) ** 2
    return squared <= shape.reach * shape.reach


@helper
def _select(shapes: Any, terms: Indices, among: Indices, box: Floats, chosen: Indices) -> int:
    """The terms that may reach a box. One that starts with a negated shape may reach any."""
    count = 0
    for term in among:
        if shapes[terms[term]].negated or _reaches(shapes[terms[term]], box):
            chosen[count] = term
            count += 1
    return count


@kernel
def paint(
    shapes: Any, terms: Indices, vertices: Floats, on_sphere: bool, points: Floats, out: NDArray[np.bool_]
) -> None:
    """Set `out` (y, x) where the points (3, y, x) lie in any term, and leave the rest.

    A term is the intersection of the shapes from terms[i] to terms[i + 1].
    """
    height, width = out.shape
    rows = min(height, 32)
    columns = _TILE_POINTS // rows
    boxes = np.empty((-(-height // rows), -(-width // columns), 2, 3))
    for strip, tile in np.ndindex(boxes.shape[:2]):
        bottom = min((strip + 1) * rows, height)
        _bound(points, strip * rows, bottom, tile * columns, (tile + 1) * columns, boxes[strip, tile])
    in_any, held = np.arange(terms.size - 1), np.empty((rows, columns), np.bool_)
    in_any = in_any[: _select(shapes, terms, in_any, _around(boxes.reshape(-1, 2, 3)), in_any)]
    in_strip, in_tile = np.empty_like(in_any), np.empty_like(in_any)
    for strip in range(len(boxes)):
        top, bottom = strip * rows, min((strip + 1) * rows, height)
        near = in_strip[: _select(shapes, terms, in_any, _around(boxes[strip]), in_strip)]
        for tile in range(boxes.shape[1]):
            left, right = tile * columns, min((tile + 1) * columns, width)
            for term in in_tile[: _select(shapes, terms, near, boxes[strip, tile], in_tile)]:
                held[:] = True
                for number in range(terms[term], terms[term + 1]):
                    shape = shapes[number]
                    if shape.negated and not _reaches(shape, boxes[strip, tile]):
                        continue
                    for i in range(top, bottom):
                        for j in range(left, right):
                            x, y, z = points[0, i, j], points[1, i, j], points[2, i, j]
                            if _contains(shape, vertices, on_sphere, x, y, z) == (shape.negated != 0):
                                held[i - top, j - left] = False
                for i in range(top, bottom):
                    for j in range(left, right):
                        out[i, j] |= held[i - top, j - left]
