"""The Sérsic profile and its derivatives, averaged over each pixel.

In coordinates U, V that make the ellipse of r_eff a unit circle, the profile is f = exp(-b·(s - 1)) with
s = ρ^(1/n) and ρ² = U² + V². Every derivative is a combination of the seven `MOMENTS`.

A pixel over which f is smooth takes 2×2 Gauss-Legendre nodes. Any other is split into quarters until
4×4 nodes serve each, which follows a cusp down to a millionth of the pixel's light.
"""

import math
from typing import Any

import numpy as np

from skysift.kernels.exponential import exp
from skysift.kernels.jit import helper, inline, kernel
from skysift.kernels.lanes import fma, log
from skysift.kernels.types import Floats

MOMENTS = ("f", "fs", "fs·ln ρ²", "gU", "gV", "gV²", "gUV")  # with g = f·s/ρ²

# Cells are integrated in batches. Their rows lie at constant offsets in one array, so that LLVM
# sees that they do not overlap, and vectorises.
_BATCH = 256
_U, _V, _HALF, _NOTE, _SUMS = (row * _BATCH for row in range(5))
_COUNT = len(MOMENTS)
_COARSE, _FINE = (np.array(np.polynomial.legendre.leggauss(order)) for order in (2, 4))
_SMOOTH_COARSE, _SMOOTH_FINE = 0.2, 1.2  # the roughness up to which each rule errs by a few in a million
_FAINT = 30.0  # e-folds below i_eff, beyond which no pixel is split
_FLOOR = -500.0  # ln f never falls below this, so that a stray count is unlikely but not impossible
_DEPTH = 22


def sersic_layers(dx: Floats, dy: Floats, axes: Floats, n: float, b: float, mix: Floats) -> Floats:
    """Images of mix @ MOMENTS, for pixels centred at these offsets. (U, V) is axes @ (dx, dy)."""
    out = np.empty((len(mix), dy.size, dx.size))
    _layers(dx, dy, tuple(axes.ravel().tolist()), float(n), float(b), mix, out.reshape(len(mix), -1))
    return out


@kernel
def _layers(dx: Floats, dy: Floats, axes: Any, n: float, b: float, mix: Floats, out: Floats) -> None:
    ux, uy, vx, vy = axes
    diagonal = max(math.hypot(ux + uy, vx + vy), math.hypot(ux - uy, vx - vy))
    profile = (0.5 / n, b, diagonal, (1.0 + _FAINT / b) ** n)
    pixels, cells = np.zeros(_SUMS + _COUNT * _BATCH), np.zeros(_SUMS + _COUNT * _BATCH)
    stack = np.empty((3 * _DEPTH + 4, 3))
    row = column = 0
    for start in range(0, out.shape[1], _BATCH):
        size = min(_BATCH, out.shape[1] - start)
        for i in range(size):
            pixels[_U + i] = ux * dx[column] + uy * dy[row]
            pixels[_V + i] = vx * dx[column] + vy * dy[row]
            pixels[_HALF + i] = 0.5
            column += 1
            if column == dx.size:
                row, column = row + 1, 0
        _integrate(pixels, size, _COARSE, axes, profile)
        _refine(pixels, size, cells, stack, axes, profile)
        for layer in range(len(mix)):
            _combine(pixels, size, mix[layer], out[layer, start:])


@inline
def _stretched(u: float, v: float, half_power: float) -> tuple[float, float, float]:
    """ρ², ln ρ² and s."""
    square = fma(u, u, fma(v, v, 1e-40))
    logarithm = log(square)
    return square, logarithm, exp(max(min(half_power * logarithm, 100.0), -500.0))


@inline
def _roughness(u: float, v: float, half: float, profile: Any) -> float:
    """How much ln f changes from a cell's centre to a corner, and more near the cusp. 0 if it is faint."""
    half_power, b, diagonal, faint = profile
    square, _, s = _stretched(u, v, half_power)
    radius, reach = math.sqrt(square), half * diagonal
    rough = 2.0 * reach * (b * half_power * s + max(1.0, half_power)) / radius
    return 0.0 if radius - reach > faint else rough


@helper
def _integrate(cells: Floats, size: int, rule: Floats, axes: Any, profile: Any) -> None:
    ux, uy, vx, vy = axes
    half_power, b = profile[0], profile[1]
    for i in range(_SUMS, _SUMS + _COUNT * _BATCH):
        cells[i] = 0.0
    for row in range(rule.shape[1]):
        for column in range(rule.shape[1]):
            x, y, weight = rule[0, column], rule[0, row], rule[1, column] * rule[1, row]
            du, dv = ux * x + uy * y, vx * x + vy * y
            for i in range(min(size, _BATCH)):
                half = cells[_HALF + i]
                u, v = fma(half, du, cells[_U + i]), fma(half, dv, cells[_V + i])
                square, logarithm, s = _stretched(u, v, half_power)
                f = weight * half * half * exp(max(fma(-b, s, b), _FLOOR))
                fs = f * s
                g = fs / square
                cells[_SUMS + i] += f
                cells[_SUMS + _BATCH + i] += fs
                cells[_SUMS + 2 * _BATCH + i] += fs * logarithm
                cells[_SUMS + 3 * _BATCH + i] += g * u
                cells[_SUMS + 4 * _BATCH + i] += g * v
                cells[_SUMS + 5 * _BATCH + i] += g * v * v
                cells[_SUMS + 6 * _BATCH + i] += g * v * u


@helper
def _refine(pixels: Floats, size: int, cells: Floats, stack: Floats, axes: Any, profile: Any) -> None:
    """Integrate the rough pixels again. A pixel's note is its roughness, and a cell's is its pixel."""
    ux, uy, vx, vy = axes
    for i in range(min(size, _BATCH)):
        pixels[_NOTE + i] = _roughness(pixels[_U + i], pixels[_V + i], 0.5, profile)
    queued, per_peak = 0, math.exp(-profile[1])
    for i in range(size):
        if pixels[_NOTE + i] <= _SMOOTH_COARSE:
            continue
        least = max(5e-4 * math.sqrt(pixels[_SUMS + i] * per_peak), 0.5**_DEPTH)
        for moment in range(_COUNT):
            pixels[_SUMS + moment * _BATCH + i] = 0.0
        stack[0, 0], stack[0, 1], stack[0, 2], height = pixels[_U + i], pixels[_V + i], 0.5, 1
        while height:
            height -= 1
            u, v, half = stack[height, 0], stack[height, 1], stack[height, 2]
            rough = pixels[_NOTE + i] if half == 0.5 else _roughness(u, v, half, profile)
            if rough > _SMOOTH_FINE and half > least:
                for x in (-0.5 * half, 0.5 * half):
                    for y in (-0.5 * half, 0.5 * half):
                        stack[height, 0], stack[height, 1] = u + ux * x + uy * y, v + vx * x + vy * y
                        stack[height, 2] = 0.5 * half
                        height += 1
                continue
            cells[_U + queued], cells[_V + queued], cells[_HALF + queued] = u, v, half
            cells[_NOTE + queued] = i
            queued += 1
            if queued == _BATCH:
                _deliver(cells, queued, pixels, axes, profile)
                queued = 0
    if queued:
        _deliver(cells, queued, pixels, axes, profile)


@helper
def _deliver(cells: Floats, size: int, pixels: Floats, axes: Any, profile: Any) -> None:
    _integrate(cells, size, _FINE, axes, profile)
    for i in range(size):
        pixel = int(cells[_NOTE + i])
        for row in range(_SUMS, _SUMS + _COUNT * _BATCH, _BATCH):
            pixels[np.uint64(row + pixel)] += cells[row + i]


@helper
def _combine(pixels: Floats, size: int, shares: Floats, out: Floats) -> None:
    for i in range(size):
        out[i] = 0.0
    for moment in range(_COUNT):
        share, row = shares[moment], pixels[_SUMS + moment * _BATCH :]
        if share != 0.0:
            for i in range(size):
                out[i] = fma(share, row[i], out[i])
