"""The smaller Poisson tail, exact in log space, at a cost that does not grow with the mean.

Each pixel goes to one method, chosen by its own counts n and mean alone:

- n = 0: ln p = -mean.
- The tail summed outward from n: 10 terms where they suffice, else 40.
- n >= 20 and within a factor 2 of the mean, where that sum would take about √n terms:
  Temme's uniform expansion of the incomplete gamma function (DLMF 8.12).

The pixels of each method are packed together, so that its loop has no branch and vectorises.
Every truncation is below 2e-12 of p.
"""

import math
from typing import Any

import numpy as np

from skysift.kernels.coefficients import (
    CROSSOVER,
    ERFCX_SHIFT,
    ETA,
    HALF_ERFCX,
    STIRLING,
    TEMME_0,
    TEMME_1,
    TEMME_2,
    TEMME_3,
    TEMME_4,
    TEMME_5,
    TEMME_6,
    TEMME_7,
    TEMME_FROM,
)
from skysift.kernels.jit import helper, inline, kernel
from skysift.kernels.lanes import equal_bits, fma, log, lowest_set_bit, polynomial
from skysift.kernels.pixels import TILE, Pixels, load_tile
from skysift.kernels.types import Floats

_SHORT, _LONG, _TEMME = 1, 2, 4
_SWEEP = 10  # terms per trip over the packed pixels; few enough for LLVM to unroll
_LANES = 8
_TINY = 1e-150
_LOG_TINY = math.log(_TINY)


def log_tail(pixels: Pixels) -> Floats:
    """ln min(P(N <= n), P(N >= n)) of each pixel; NaN where masked."""
    out = np.empty(pixels.counts.shape)
    pixels.run(_log_tail, out.reshape(-1))
    return out


@kernel
def _log_tail(pixels: Any, out: Floats) -> int:
    n, mean, signed = np.empty(TILE), np.empty(TILE), np.empty(TILE)
    scratch = tail_scratch()
    for start in range(0, out.size, TILE):
        size = min(TILE, out.size - start)
        bad = load_tile(pixels, start, size, n, mean)
        if bad >= 0:
            return bad
        signed_tails(n, mean, size, signed, scratch)
        for i in range(size):
            out[np.uint64(start + i)] = 0.0 - abs(signed[i])
    return -1


@kernel
def tail_scratch() -> Any:
    """The working arrays of `signed_tails`."""
    return np.ones((9, TILE + _LANES)), np.empty((2, TILE), np.uint16)


@helper
def signed_tails(n: Floats, mean: Floats, size: int, out: Floats, scratch: Any) -> None:
    """Fill `out` with -ln p, negated where the lower tail is the smaller, for a loaded tile."""
    rows, places = scratch
    for i in range(size):
        out[i] = 0.0 - mean[i]
    some_n, some_mean, result = rows[0], rows[1], rows[2]
    count = _pack(n, 0.0, False, n, mean, size, places[0], some_n, some_mean)
    if count:
        _occupied_tails(some_n, some_mean, count, result, rows, places[1])
        for i in range(count):
            out[places[0, i]] = result[i] if some_mean[i] > 0.0 else np.inf


@helper
def _occupied_tails(n: Floats, mean: Floats, size: int, out: Floats, rows: Floats, places: Any) -> None:
    methods, some_n, some_mean, result, step, bottom = rows[3], rows[4], rows[5], rows[6], rows[7], rows[8]
    present = 0
    for i in range(size):
        count, expected = n[i], mean[i]
        # The upper tail's terms fall fast enough, or the lower tail has no more terms than that.
        short = (expected <= fma(0.08, count, 0.42)) | ((count <= _SWEEP) & (expected >= count + 0.17))
        near = (count >= TEMME_FROM) & (expected > 0.5 * count) & (expected < 2.0 * count)
        chosen = _SHORT if short else (_TEMME if near else _LONG)
        methods[i] = chosen
        present |= chosen
    for method in (_SHORT, _LONG, _TEMME):
        if present == method:
            _evaluate(method, n, mean, size, out, step, bottom)
        elif present & method:
            packed = _pack(methods, float(method), True, n, mean, size, places, some_n, some_mean)
            _evaluate(method, some_n, some_mean, packed, result, step, bottom)
            for i in range(packed):
                out[places[i]] = result[i]


@inline
def _pack(
    keys: Floats,
    key: float,
    equal: bool,
    n: Floats,
    mean: Floats,
    size: int,
    places: Any,
    to_n: Floats,
    to_mean: Floats,
) -> int:
    """Gather the pixels whose key is, or is not, `key`. Walking a bit mask skips the others for free."""
    one = np.uint64(1)
    count = np.uint64(0)
    for start in range(0, size, 64):
        bits = equal_bits(keys, start, key)
        bits = (bits if equal else ~bits) & (~np.uint64(0) >> np.uint64(max(start + 64 - size, 0)))
        while bits:
            i = np.uint64(start) + lowest_set_bit(bits)
            places[count], to_n[count], to_mean[count] = i, n[i], mean[i]
            count += one
            bits &= bits - one
    return int(np.int64(count))


@inline
def _evaluate(
    method: int, n: Floats, mean: Floats, size: int, out: Floats, step: Floats, bottom: Floats
) -> None:
    # Stale pixels fill the last vector, which is cheaper than a scalar remainder.
    padded = (size + _LANES - 1) // _LANES * _LANES
    if method == _TEMME:
        _temme(n, mean, padded, out)
    else:
        _series(n, mean, padded, 1 if method == _SHORT else 4, out, step, bottom)


@inline
def _lower_is_smaller(n: float, mean: float, reciprocal: float) -> bool:
    return mean - n > polynomial(reciprocal, CROSSOVER)


@helper
def _series(
    n: Floats, mean: Floats, size: int, sweeps: int, out: Floats, step: Floats, bottom: Floats
) -> None:
    """p = P(N = n)·(1 + r1·(1 + r2·(…))), with r_k = mean/(n + k) upward and (n + 1 - k)/mean downward.

    The sum is kept as a fraction, `out` over `bottom`, so that no term needs a division.
    """
    for i in range(size):
        reciprocal = 1.0 / n[i]
        step[i] = -1.0 / mean[i] if _lower_is_smaller(n[i], mean[i], reciprocal) else reciprocal
        out[i] = bottom[i] = 1.0
    for sweep in range(sweeps, 0, -1):
        last = float(sweep * _SWEEP)
        for i in range(size):
            # r_k = (first + k·fall)/(1 + k·rise), scaled so that no product overflows.
            fall, rise = min(step[i], 0.0), max(step[i], 0.0)
            first = max(fma(mean[i], rise, -fall * (n[i] + 1.0)), 1e-20)  # subnormals are slow
            top, under = out[i], bottom[i]
            for back in range(_SWEEP):
                k = last - back
                under *= fma(k, rise, 1.0)
                top = fma(max(fma(k, fall, first), 0.0), top, under)
            out[i], bottom[i] = top, under
    for i in range(size):
        count, expected = n[i], mean[i]
        reciprocal = 1.0 / count
        tiny = expected < _TINY  # mean/n could be subnormal
        log_ratio = log(expected * (1.0 / _TINY if tiny else 1.0) * reciprocal) + (_LOG_TINY if tiny else 0.0)
        total = out[i] / bottom[i]
        log_p = fma(count, log_ratio, count - expected) - polynomial(reciprocal, STIRLING)
        log_p += 0.5 * log(total * total * reciprocal * (0.5 / math.pi))
        out[i] = log_p if step[i] < 0.0 else -log_p


@helper
def _temme(n: Floats, mean: Floats, size: int, out: Floats) -> None:
    """The tails are P(n, mean) and Q(n + 1, mean), each exp(-z²)·(erfcx(z)/2 ∓ Σ c_k(η)/a^k / √(2πa))."""
    for i in range(size):
        lower = _lower_is_smaller(n[i], mean[i], 1.0 / n[i])
        side = 1.0 if lower else -1.0
        a = n[i] + (1.0 if lower else 0.0)
        s = (mean[i] - a) / (mean[i] + a)
        root = math.sqrt(a)
        z = side * s * polynomial(s, ETA) * root * math.sqrt(0.5)
        c = (
            polynomial(s, TEMME_0),
            polynomial(s, TEMME_1),
            polynomial(s, TEMME_2),
            polynomial(s, TEMME_3),
            polynomial(s, TEMME_4),
            polynomial(s, TEMME_5),
            polynomial(s, TEMME_6),
            polynomial(s, TEMME_7),
        )
        reciprocal = 1.0 / a
        correction = side * polynomial(reciprocal, c) * root * reciprocal
        shifted = 1.0 / (z + ERFCX_SHIFT)
        scaled = fma(polynomial((z - ERFCX_SHIFT) * shifted, HALF_ERFCX), shifted, correction)
        out[i] = side * (log(scaled) - z * z)
