"""From directions to the pixels of a WCS image or of HEALPix, in loops that vectorise.

Unit vectors are three arrays, worked on in place; NaN is no direction. A pixel that rounding could
decide is marked as doubtful, for the caller to settle with the reference library.
Formulas: Calabretta and Greisen 2002 (FITS WCS paper II); Górski et al. 2005 (HEALPix).
"""

import math

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.exponential import exp
from skysift.kernels.jit import inline, kernel
from skysift.kernels.lanes import fma, log, polynomial
from skysift.kernels.types import Floats

PROJECTIONS = ("TAN", "SIN", "ARC", "STG", "ZEA", "CAR", "SFL", "AIT", "MOL")
_TAN, _SIN, _ARC, _STG, _ZEA, _CAR, _SFL, _AIT, _MOL = range(len(PROJECTIONS))

# Taylor series in x², to rounding for |x| up to π/4 (sine, cosine) and tan(π/8) (arc tangent).
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(9))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(9))
_ARC_TANGENT = tuple((-1) ** k / (2 * k + 1) for k in range(20))
_TAN_EIGHTH = math.tan(math.pi / 8)
_SINGULAR = 1e-4  # this near a pole, a horizon or an antipode, rounding is magnified


@inline
def _sine_cosine(degrees: float) -> tuple[float, float]:
    quarters = np.floor(degrees * (1 / 90) + 0.5)
    x = (degrees - 90 * quarters) * (math.pi / 180)  # the subtraction is exact
    sine, cosine = x * polynomial(x * x, _SINE), polynomial(x * x, _COSINE)
    quadrant = quarters - 4 * np.floor(quarters * 0.25)
    odd = (quadrant == 1) | (quadrant == 3)
    sine, cosine = (cosine if odd else sine), (-sine if odd else cosine)
    return (-sine if quadrant >= 2 else sine), (-cosine if quadrant >= 2 else cosine)


@inline
def _angle(y: float, x: float) -> float:
    """atan2, but NaN at the origin."""
    steep = abs(y) > abs(x)
    small, large = (abs(x) if steep else abs(y)), (abs(y) if steep else abs(x))
    wide = small > _TAN_EIGHTH * large
    t = (small - large if wide else small) / (small + large if wide else large)
    angle = fma(t, polynomial(t * t, _ARC_TANGENT), math.pi / 4 if wide else 0.0)
    angle = math.pi / 2 - angle if steep else angle
    return math.copysign(math.pi - angle if x < 0 else angle, y)


@inline
def _times(m: Floats, a: float, b: float, c: float) -> tuple[float, float, float]:
    return (
        fma(m[0], a, fma(m[1], b, m[2] * c)),
        fma(m[3], a, fma(m[4], b, m[5] * c)),
        fma(m[6], a, fma(m[7], b, m[8] * c)),
    )


@kernel
def sphere_vectors(lon: Floats, lat: Floats, matrix: Floats, u: Floats, v: Floats, w: Floats) -> None:
    """The unit vectors of positions in degrees, turned by a matrix."""
    m = (*_row(matrix, 0), *_row(matrix, 1), *_row(matrix, 2))
    for i in range(lon.size):
        sin_lon, cos_lon = _sine_cosine(lon[i])
        sin_lat, cos_lat = _sine_cosine(lat[i])
        u[i], v[i], w[i] = _times(m, cos_lat * cos_lon, cos_lat * sin_lon, sin_lat)


@kernel
def tangent_vectors(x: Floats, y: Floats, matrix: Floats, u: Floats, v: Floats, w: Floats) -> None:
    """The unit vectors along matrix @ (x, y, 1), which is how a TAN projection is undone."""
    m = (*_row(matrix, 0), *_row(matrix, 1), *_row(matrix, 2))
    for i in range(x.size):
        a, b, c = _times(m, x[i], y[i], 1.0)
        shrink = 1 / math.sqrt(a * a + b * b + c * c)
        u[i], v[i], w[i] = a * shrink, b * shrink, c * shrink


@inline
def _row(matrix: Floats, i: int) -> tuple[float, float, float]:
    """As values, which stay in registers while a loop writes to other arrays."""
    return matrix[i, 0], matrix[i, 1], matrix[i, 2]


@inline
def _zenithal(stretch: float, u: float, v: float, doubtful: bool) -> tuple[float, float, float]:
    return stretch * v, -stretch * u, 1.0 if doubtful else 0.0


@inline
def _meridian(u: float, v: float) -> tuple[float, float, float]:
    """The longitude, the cosine of the latitude, and the doubt at the seam and the poles."""
    across = math.sqrt(u * u + v * v)
    return _angle(v, u), across, 1.0 if (across < _SINGULAR) | ((u < 0) & (abs(v) < 1e-12)) else 0.0


@inline
def _from_pole(cap: float) -> float:
    """The δ with δ - sin δ = π·cap, by Newton's method. Mollweide's auxiliary angle is (π - δ)/2."""
    delta = exp(log(6 * math.pi * max(cap, 1e-12)) / 3)
    for _ in range(4):
        sine, cosine = _sine_cosine(delta * (180 / math.pi))
        delta -= (delta - sine - math.pi * cap) / (1 - cosine)
    return delta


@kernel
def project(kind: int, u: Floats, v: Floats, w: Floats) -> None:
    """Native unit vectors become x and y on the plane of PROJECTIONS[kind], in radians, and the doubt."""
    if kind == _TAN:
        for i in range(u.size):
            u[i], v[i], w[i] = _zenithal(1 / w[i] if w[i] > 0 else np.nan, u[i], v[i], False)
    elif kind == _SIN:
        for i in range(u.size):
            u[i], v[i], w[i] = _zenithal(1.0 if w[i] > 0 else np.nan, u[i], v[i], abs(w[i]) < _SINGULAR)
    elif kind == _ARC:
        for i in range(u.size):
            across = math.sqrt(u[i] * u[i] + v[i] * v[i])
            stretch = _angle(across, w[i]) / across if across != 0 else 1.0
            u[i], v[i], w[i] = _zenithal(stretch, u[i], v[i], w[i] < _SINGULAR - 1)
    elif kind == _STG:
        for i in range(u.size):
            u[i], v[i], w[i] = _zenithal(2 / (1 + w[i]), u[i], v[i], w[i] < _SINGULAR - 1)
    elif kind == _ZEA:
        for i in range(u.size):
            u[i], v[i], w[i] = _zenithal(math.sqrt(2 / (1 + w[i])), u[i], v[i], w[i] < _SINGULAR - 1)
    elif kind == _AIT:
        for i in range(u.size):
            lon, across, doubt = _meridian(u[i], v[i])
            sine, cosine = _sine_cosine(lon * (90 / math.pi))
            stretch = math.sqrt(2 / (1 + across * cosine))
            u[i], v[i], w[i] = 2 * stretch * across * sine, stretch * w[i], doubt
    elif kind == _MOL:
        for i in range(u.size):
            lon, across, doubt = _meridian(u[i], v[i])
            sine, cosine = _sine_cosine(_from_pole(across * across / (1 + abs(w[i]))) * (90 / math.pi))
            y = math.copysign(math.sqrt(2) * cosine, w[i])
            # wcslib's own iteration loses digits near the poles, and there it has the last word.
            u[i], v[i], w[i] = math.sqrt(8) / math.pi * lon * sine, y, 1.0 if across < 0.05 else doubt
    else:
        for i in range(u.size):
            lon, across, doubt = _meridian(u[i], v[i])
            u[i], v[i], w[i] = lon * (across if kind == _SFL else 1.0), _angle(w[i], across), doubt


@inline
def _on_edge(position: float, tolerance: float) -> bool:
    return abs(position - np.floor(position + 0.5)) < tolerance


@kernel
def plane_pixels(matrix: Floats, tolerance: float, x: Floats, y: Floats, doubt: Floats) -> None:
    """x and y become matrix @ (x, y, 1): pixel positions, with edges at whole numbers."""
    (a, b, c), (d, e, f) = _row(matrix, 0), _row(matrix, 1)
    for i in range(x.size):
        column, row = fma(a, x[i], fma(b, y[i], c)), fma(d, x[i], fma(e, y[i], f))
        x[i], y[i] = column, row
        doubt[i] = 1.0 if _on_edge(column, tolerance) | _on_edge(row, tolerance) else doubt[i]


@inline
def _spread(bits: int) -> int:
    """Bit k moves to bit 2k."""
    bits = (bits | bits << 16) & 0x0000FFFF0000FFFF
    bits = (bits | bits << 8) & 0x00FF00FF00FF00FF
    bits = (bits | bits << 4) & 0x0F0F0F0F0F0F0F0F
    bits = (bits | bits << 2) & 0x3333333333333333
    return (bits | bits << 1) & 0x5555555555555555


@kernel
def nested_cells(order: int, u: Floats, v: Floats, w: Floats, cells: NDArray[np.int64]) -> None:
    """The NESTED pixel of each unit vector at NSIDE 2^order, or -1. `w` becomes the doubt."""
    nside = 1 << order
    tolerance = 1e-7 + nside * 1e-13
    for i in range(u.size):
        z, squared = w[i], u[i] * u[i] + v[i] * v[i]
        known = squared > 0
        turn = _angle(v[i], u[i]) * (2 / math.pi) if known else 0.0
        turn = turn + 4 if turn < 0 else turn
        quarter = np.floor(turn)
        # Pixel edges are two families of lines. Find the line below the point in each.
        polar = abs(z) > 2 / 3
        reach = math.sqrt(3 * squared / (1 + abs(z)))  # √(3(1 − |z|)), without cancellation
        rising = nside * ((turn - quarter) * reach if polar else turn + 0.5 - 0.75 * z)
        falling = nside * ((1 - turn + quarter) * reach if polar else turn + 0.5 + 0.75 * z)
        a, b = np.int64(rising if known else 0.0), np.int64(falling if known else 0.0)
        face_a, face_b = a >> order, b >> order
        face = (face_a & 3) | 4 if face_a == face_b else (face_a & 3 if face_a < face_b else (face_b & 3) + 8)
        face = (np.int64(quarter) & 3) + (0 if z > 0 else 8) if polar else face
        x = (~b if z > 0 else a) if polar else b
        y = b if polar & (z < 0) else ~a
        cell = face << 2 * order | _spread(x & nside - 1) | _spread(y & nside - 1) << 1
        cells[i] = cell if known else -1
        doubtful = _on_edge(rising, tolerance) | _on_edge(falling, tolerance) | (squared == 0)
        w[i] = 1.0 if doubtful else 0.0
