"""Tails of K = N1 - N2, the difference of two Poisson counts: exact values, and quick exact decisions.

Both start from one identity. Tilt the means to A = mean1·e^t and B = mean2·e^-t, and call that variable X:

    P(K >= k) = exp(A - mean1 + B - mean2 - t·k) · S,    S = Σ_{j >= 0} P(X = k + j)·e^(-t·j).

At the saddle point A - B = k, the first factor is Chernoff's bound and S is of order 1.
"""

import functools
import math
import statistics
from typing import Any

import numpy as np

from skysift.kernels.coefficients import BESSEL
from skysift.kernels.jit import helper, inline, kernel
from skysift.kernels.lanes import log, polynomial
from skysift.kernels.types import Floats

_SMALLEST = 1e-150  # the bounds raise smaller means to this, so that their product stays normal
# Below this ln p, only the tail on the count's own side of the mean can be the small one.
_ONE_SIDED = -1.0 - math.log(2.0)


def log_tail(k: Floats, mean1: Floats, mean2: Floats) -> Floats:
    """ln min(P(K <= k), P(K >= k)) for checked arrays of one shape."""
    out = np.empty(k.shape)
    _log_tails(*(np.array(values, np.float64).reshape(-1) for values in (k, mean1, mean2)), out.reshape(-1))
    return out


@kernel
def _log_tails(k: Floats, mean1: Floats, mean2: Floats, out: Floats) -> None:
    for i in range(out.size):
        out[i] = smaller_tail(k[i], mean1[i], mean2[i])


@helper
def smaller_tail(k: float, mean1: float, mean2: float) -> float:
    excess = k - (mean1 - mean2)
    if excess != excess:
        return np.nan
    # The two tails are equal within 1 of the mean.
    upper = _upper_tail(k, mean1, mean2) if excess > -1.0 else 0.0
    lower = _upper_tail(-k, mean2, mean1) if excess < 1.0 else 0.0
    return min(upper, lower, 0.0)


@helper
def _upper_tail(k: float, mean1: float, mean2: float) -> float:
    """ln P(K >= k) for k above the mean less 1. S is a Fourier integral, summed by the trapezoid rule.

    That rule's only error is to fold in the terms that lie `period` away, below 1e-10 of S here,
    and the integrand dies within 35 nodes whatever the means.
    """
    if mean1 == 0.0 and k >= 0.0:
        return -mean2 if k == 0.0 else -np.inf
    if mean2 == 0.0 and k <= 0.0:
        return 0.0
    spread = math.hypot(k, 2.0 * math.sqrt(mean1) * math.sqrt(mean2))
    t = (
        math.log(0.5 * (spread + k)) - math.log(mean1)
        if k > 0.0
        else math.log(mean2) - math.log(0.5 * (spread - k))
    )
    t = max(t, min(3.0 / math.sqrt(spread), 1.0))  # at least 3σ from the pole at t = 0
    rise = mean1 * math.expm1(t) if t < 500.0 else math.exp(math.log(mean1) + t) if mean1 else 0.0
    fall = mean2 * math.expm1(-t)
    shrink, gap = math.exp(-t), -math.expm1(-t)
    a, b = mean1 + rise, mean2 * shrink
    period = 2 * math.ceil(5.5 * math.sqrt(a + b) + 14.0)
    total = 0.5 / gap
    for node in range(1, period // 2 + 1):
        angle = 2.0 * math.pi * node / period
        versine = 2.0 * math.sin(0.5 * angle) ** 2
        if (a + b) * versine > 32.0:
            break
        sine = math.sin(angle)
        phase = (a - b) * sine - k * angle
        real, imaginary = gap + shrink * versine, shrink * sine
        term = (math.cos(phase) * real + math.sin(phase) * imaginary) / (real * real + imaginary * imaginary)
        total += math.exp(-(a + b) * versine) * term * (0.5 if 2 * node == period else 1.0)
    return rise + fall - t * k + math.log(2.0 * total / period)


@functools.lru_cache(maxsize=64)
def quiet_limit(level: float) -> float:
    """A z² such that p >= level wherever (k - mean)² <= z²·m, m being the mean of the side that is in excess.

    With k above the mean: P(N2 <= mean2) > 1/e, and P(N1 >= mean1 + d) >= Φ(-d/√mean1) by the
    Zubkov-Serov inequality. A single count's deficit obeys the same with m half its mean.
    """
    return (
        statistics.NormalDist().inv_cdf(math.e * level) ** 2 * (1 - 1e-9)
        if 0 < math.e * level < 0.5
        else -1.0
    )


@helper
def decide(k: Floats, mean1: Floats, mean2: Floats, size: int, cut: float, verdict: Floats) -> None:
    """Turn each `verdict` of -1 into 1 where ln p < cut and else 0, for counts at or above their mean.

    Bounds on S that lie a few per cent apart settle nearly all, in one loop that vectorises.
    """
    for i in range((size + 7) // 8 * 8):  # stale values fill the last vector
        low, high = _bounds(k[i], mean1[i], mean2[i])
        verdict[i] *= -1.0 if high < cut else (0.0 if (low >= cut) & (cut < _ONE_SIDED) else 1.0)
    for i in range(size):
        if verdict[i] < 0.0:
            verdict[i] = smaller_tail(k[i], mean1[i], mean2[i]) < cut


@inline
def _bounds(k: float, mean1: float, mean2: float) -> Any:
    """Lower and upper bounds on ln P(K >= k), from the saddle point, where X has mean k and variance V.

    No P(X = j) exceeds m = e^-V·I0(V), so S <= m·(1 + g) with g = 1/(e^t - 1). Putting
    cos u >= 1 - u²/2 into the Fourier integral, S falls short of that by at most the share
    (0.71k²/V² + 2.4g + 1.7g²)/V; the numbers bound two moments of the von Mises law over all V.
    Near the mean, Jensen's inequality with P(X >= k) >= 1/e gives ln S >= -1 - 1.36·t·√V instead.
    """
    up, down = max(mean1, _SMALLEST), max(mean2, _SMALLEST)
    variance = math.sqrt(k * k + 4.0 * up * down)
    top, bottom = (variance + k, 2.0 * up) if k > 0.0 else (2.0 * down, variance - k)
    t = log(top / bottom)
    chernoff = variance - up - down - t * k
    g = bottom / max(top - bottom, 1e-300 * bottom)
    shifted = 1.0 / (variance + 2.0)
    ceiling = polynomial((variance - 2.0) * shifted, BESSEL) * math.sqrt(shifted) * (1.0 + min(g, 1e100))
    share = (0.71 * (k / variance) ** 2 + g * (2.4 + 1.7 * min(g, 1e100))) / variance
    floor = max(log(max(ceiling * (1.0 - share), 1e-300)), -1.0 - 1.36 * t * math.sqrt(variance))
    slack = 1e-3 + 1e-14 * (up + down + variance)  # the polynomial's error, and rounding
    raised = (mean1 < _SMALLEST) & (k > 0.0)
    return -np.inf if raised else chernoff + floor - slack, chernoff + log(min(ceiling, 1.0)) + slack
