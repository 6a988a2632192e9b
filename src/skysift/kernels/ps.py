"""The PS statistic (Bruel 2021, A&A 656, A81): the chance that a model gives a less likely spectrum.

A count's *surprise* is -ln Poisson(n; m) less the least value that it has in its band. The tail of the
sum of surprises is built up band by band, on a grid so fine that all roundings together stay within
0.1 + 0.01·L. The observed counts lie on that grid, so they always count towards their own tail.

Far out, where that grid would be long and the allowance is wide, a saddle point of the same law serves.
"""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from skysift.kernels.beta import log_shortfall
from skysift.kernels.coefficients import ERFCX_SHIFT, HALF_ERFCX, STIRLING
from skysift.kernels.exponential import exp
from skysift.kernels.jit import helper, inline, kernel, summing
from skysift.kernels.lanes import log, polynomial
from skysift.kernels.pixels import TILE
from skysift.kernels.poisson import signed_tails, tail_scratch
from skysift.kernels.types import Floats, Indices

_PIXELS = 128  # whose logarithms are taken together
_RUN = 32  # grid points that are summed in registers
_TIE = 1e-9
_FAR = 500.0  # beyond this surprise, probabilities would underflow
_SMOOTH_FAR, _SMOOTH_BANDS, _SMOOTH_MODEL = 60.0, 4, 10.0  # so many bright bands leave the law no steps
_LISTED = 1e4  # a larger model is never walked count by count
_LOG_TABLE = 1 << 14  # which that model's counts stay below
_NODES = 64


def signed_ps(counts: Floats, model: Floats) -> Floats:
    """-ln P(L' >= L) over the first axis, with the sign of Σ (n - m)/√max(1, m).

    Bands with m = 0 are left out. The arrays are checked, contiguous and of one shape.
    """
    out = np.empty(counts.shape[1:])
    _signed_ps(counts.reshape(len(counts), -1), model.reshape(len(model), -1), _logs(), out.reshape(-1))
    return out


@functools.cache
def _logs() -> Floats:
    return np.log(np.maximum(np.arange(_LOG_TABLE), 1.0))


@inline
def _log_poisson(n: float, mean: float) -> float:
    reciprocal = 1.0 / max(n, 1.0)
    deviance = n * log_shortfall((mean - n) * reciprocal, mean * reciprocal)
    rest = polynomial(reciprocal, STIRLING) - 0.5 * log(reciprocal * (0.5 / math.pi))
    return -deviance - rest if n > 0.0 else -mean


@kernel
def _signed_ps(counts: Floats, model: Floats, logs: Floats, out: Floats) -> None:
    bands = len(counts)
    tile, sides = np.empty((5, bands, _PIXELS)), np.empty(_PIXELS)
    spectrum = np.empty((5, bands))
    longest = 53 * bands + int(_FAR) + 4 * _RUN
    grid = np.ones(longest + _RUN), np.empty(longest, np.int64), np.empty(longest), np.empty(longest)
    edges = np.ones(TILE), np.ones(TILE), np.ones(TILE), tail_scratch()
    for start in range(0, out.size, _PIXELS):
        size = min(_PIXELS, out.size - start)
        sides[:] = 0.0
        for band in range(bands):
            rows = tile[0, band], tile[1, band], tile[2, band], tile[3, band], tile[4, band]
            _describe(counts[band, start:], model[band, start:], size, rows, sides)
        for i in range(size):
            used = 0
            for band in range(bands):
                for row in range(5):
                    spectrum[row, used] = tile[row, band, i]
                used += int(tile[0, band, i] > 0.0)
            depth = 0.0 - min(_log_tail(spectrum, used, logs, grid, edges), 0.0)
            out[start + i] = 0.0 - depth if sides[i] < 0.0 else depth


# The rows of a spectrum: the model, its logarithm, the likeliest count's ln P and P, and the surprise.
_MEAN, _LOG_MEAN, _LOG_PEAK, _PEAK, _SURPRISE = range(5)


@helper
def _describe(n: Floats, mean: Floats, size: int, rows: Any, sides: Floats) -> None:
    means, log_means, log_peaks, peaks, surprises = rows
    for i in range(size):
        log_peaks[i] = _log_poisson(np.floor(mean[i]), mean[i])
    for i in range(size):
        surprises[i] = max(log_peaks[i] - _log_poisson(n[i], mean[i]), 0.0)
    for i in range(size):
        means[i], log_means[i], peaks[i] = mean[i], log(max(mean[i], 1e-305)), exp(log_peaks[i])
    for i in range(size):
        sides[i] += (n[i] - mean[i]) / math.sqrt(max(mean[i], 1.0)) if mean[i] > 0.0 else 0.0


@helper
def _log_tail(spectrum: Floats, bands: int, logs: Floats, grid: Any, edges: Any) -> float:
    total = least = 0.0
    bright = 0
    for band in range(bands):
        total += spectrum[_SURPRISE, band]
        least -= spectrum[_LOG_PEAK, band]
        bright += int(spectrum[_MEAN, band] >= _SMOOTH_MODEL)
    if total < 2.0 * _TIE:
        return 0.0
    if total > _FAR or (bright >= _SMOOTH_BANDS and total > _SMOOTH_FAR + bands):
        return max(_saddle_point(spectrum, bands, total, least), -total - least)
    allowance = 0.98 * (0.1 + 0.01 * (total + least))
    step = min(2.0 * allowance / _rounded_bands(spectrum, bands, total, allowance), total / 56.0, 1.0)
    target = 0
    for band in range(bands):
        target += _observed_point(spectrum[_SURPRISE, band], step)
    if not target:
        return 0.0
    tail, shifts, masses, beyond = grid  # tail[_RUN + k] = P(the bands so far reach point k + 1)
    runs = (target + _RUN - 1) // _RUN
    tail[_RUN : _RUN + runs * _RUN] = 0.0
    for band in range(bands):
        mean = spectrum[_MEAN, band]
        if mean > _LISTED or (mean > 20.0 * total + 300.0 and total * mean > target * target):
            terms = _bin_by_tails(spectrum, band, step, target, shifts, masses, beyond, edges)
        else:
            terms = _bin_by_counts(spectrum, band, step, target, total, logs, shifts, masses, beyond)
        for run in range(runs - 1, runs - 2 if band == bands - 1 else -1, -1):
            while shifts[terms - 1] >= (run + 1) * _RUN:
                terms -= 1
            convolve_run(tail, (run + 1) * _RUN, shifts, masses, terms, beyond[terms])
    return math.log(tail[_RUN + target - 1])


@inline
def _observed_point(surprise: float, step: float) -> int:
    return -math.floor(0.5 - surprise / step)


@helper
def _rounded_bands(spectrum: Floats, bands: int, total: float, allowance: float) -> float:
    """How many bands can carry a rounding error, of half a step at most, in a spectrum near the observed one.

    The likeliest count has none unless another was observed, and each further band costs its first surprise.
    """
    certain = cheap = dear = 0
    for band in range(bands):
        first = -spectrum[_LOG_MEAN, band]  # of one count, where the model is below 1
        if spectrum[_SURPRISE, band] > 0.0:
            certain += 1
        elif first < total:
            cheap += int(first < 3.0)
            dear += int(first >= 3.0)
    return certain + cheap + min(float(dear), (total + allowance) / 3.0)


@helper
def _bin_by_counts(
    spectrum: Floats,
    band: int,
    step: float,
    target: int,
    total: float,
    logs: Floats,
    shifts: Indices,
    masses: Floats,
    beyond: Floats,
) -> int:
    """List a band's law: the grid points in use, the mass at each, and the mass from each on.

    Counts are taken in order of surprise, from above and from below the likeliest.
    """
    mean, log_mean, peak = spectrum[_MEAN, band], spectrum[_LOG_MEAN, band], spectrum[_PEAK, band]
    per_step, over_mean, observed = 1.0 / step, 1.0 / mean, spectrum[_SURPRISE, band]
    origin = _observed_point(observed, step) + 0.5 - observed * per_step
    high, low = int(mean) + 1, int(mean) - 1
    high_surprise, high_mass = logs[high] - log_mean, peak * mean / high
    low_surprise = log_mean - logs[low + 1] if low >= 0 else np.inf
    low_mass = peak * (low + 1) * over_mean if low >= 0 else 0.0
    last, point, listed, at_point = 0, 0, peak, peak
    shifts[0], masses[0] = 0, peak
    while True:
        surprise = min(high_surprise, low_surprise)
        reached = int(surprise * per_step + origin)
        if surprise > total - _TIE or reached >= target:
            break
        if high_surprise <= low_surprise:
            mass = high_mass
            high += 1
            high_surprise += logs[np.uint64(high)] - log_mean
            high_mass *= mean / high
        else:
            mass = low_mass
            low_surprise = low_surprise + (log_mean - logs[np.uint64(low)]) if low else np.inf
            low_mass *= low * over_mean
            low -= 1
        last += int(reached > point)
        at_point = mass + (0.0 if reached > point else at_point)
        point = max(reached, point)
        shifts[np.uint64(last)], masses[np.uint64(last)] = point, at_point
        listed += mass
    rest = 1.0 - listed
    if rest < 1e-5:  # too few digits are left, so sum it
        rest = 0.0
        while high_mass + low_mass > 1e-10 * rest:
            rest += high_mass + low_mass
            high += 1
            high_mass *= mean / high
            low_mass *= low * over_mean if low > 0 else 0.0
            low -= 1
    beyond[last + 1] = rest
    for term in range(last, -1, -1):
        rest += masses[term]
        beyond[term] = rest
    return last + 1


@helper
def _bin_by_tails(
    spectrum: Floats,
    band: int,
    step: float,
    target: int,
    shifts: Indices,
    masses: Floats,
    beyond: Floats,
    edges: Any,
) -> int:
    """The same for a large model, from the Poisson tails at the counts where each grid point ends.

    With y = n + 1/2, -ln P = y·ln(y/m) - y + m + ln(2πm)/2 - 1/(24y), which is inverted by its series.
    """
    mean, observed = spectrum[_MEAN, band], spectrum[_SURPRISE, band]
    n, means, signed, scratch = edges
    offset = 1.0 / (24.0 * mean) - spectrum[_LOG_PEAK, band] - 0.5 * math.log(2.0 * math.pi * mean)
    first_edge = observed + (0.5 - _observed_point(observed, step)) * step + offset
    mode, beyond[0] = np.floor(mean), 1.0
    for start in range(0, target, TILE // 2):
        size = min(TILE // 2, target - start)
        for i in range(size):
            s = math.sqrt(max(first_edge + (start + i) * step, 0.0) * (2.0 / mean))
            middle = mean * polynomial(s * s, (1.0, 1.0 / 6.0, 1.0 / 270.0)) - 0.5
            half = mean * s * polynomial(s * s, (1.0, -1.0 / 72.0, -23.0 / 17280.0))
            n[2 * i] = max(np.ceil(middle + half), mode + 1.0)
            n[2 * i + 1] = min(np.floor(middle - half), mode - 1.0)
        means[: 2 * size] = mean
        signed_tails(n, means, 2 * size, signed, scratch)
        ends = beyond[start + 1 :]
        for i in range(size):
            ends[i] = exp(-min(abs(signed[2 * i]), 700.0)) + exp(-min(abs(signed[2 * i + 1]), 700.0))
    for point in range(target):
        shifts[point], masses[point] = point, beyond[point] - beyond[point + 1]
    return target


@intrinsic
def _convolve_run(typer: Any, tail: Any, at: Any, shifts: Any, masses: Any, terms: Any, rest: Any) -> Any:
    """Set tail[at + i] to rest + Σ masses[j]·tail[at + i - shifts[j]], for a run of i held in registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.DoubleType(), _RUN)
        values, moves, weights = (
            context.make_array(signature.args[k])(context, builder, args[k]).data for k in (0, 2, 3)
        )

        def run_at(index: Any) -> Any:
            return builder.bitcast(builder.gep(values, [index]), vector.as_pointer())

        def spread(value: Any) -> Any:
            one = builder.insert_element(ir.Constant(vector, None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(ir.IntType(32), _RUN), None))

        sums = cgutils.alloca_once_value(builder, spread(args[5]))
        with cgutils.for_range(builder, args[4]) as loop:
            move, weight = (builder.load(builder.gep(array, [loop.index])) for array in (moves, weights))
            moved = builder.load(run_at(builder.sub(args[1], move)), align=8)
            product = builder.fmul(moved, spread(weight), flags=["contract"])
            builder.store(builder.fadd(builder.load(sums), product, flags=["contract"]), sums)
        builder.store(builder.load(sums), run_at(args[1]), align=8)

    return types.void(tail, types.intp, shifts, masses, types.intp, types.float64), emit


convolve_run: Any = _convolve_run  # numba supplies the first argument, which a type checker cannot know


@helper
def _saddle_point(spectrum: Floats, bands: int, total: float, least: float) -> float:
    """Lugannani and Rice's ln P, from the law P(n)^(1/T) whose mean surprise is the observed one."""
    temperature = max(total / (0.7 * bands), 1.0)
    for _ in range(60):
        log_sum = mean = variance = 0.0
        for band in range(bands):
            moments = _tilted_moments(spectrum[_MEAN, band], spectrum[_LOG_PEAK, band], temperature)
            log_sum, mean, variance = log_sum + moments[0], mean + moments[1], variance + moments[2]
        if abs(total - mean) < 0.02 * math.sqrt(variance):
            break
        temperature *= math.exp(min(max(math.log(total / mean) * mean * temperature / variance, -1.0), 1.0))
    tilt = 1.0 - 1.0 / temperature
    chernoff = log_sum - least - tilt * total - (total - mean) ** 2 / (2.0 * variance)
    z = math.sqrt(-chernoff)
    shifted = 1.0 / (z + ERFCX_SHIFT)
    correction = 1.0 / (tilt * math.sqrt(variance)) - math.sqrt(0.5) / z
    half_erfcx = polynomial((z - ERFCX_SHIFT) * shifted, HALF_ERFCX) * shifted
    return chernoff + math.log(max(half_erfcx + correction / math.sqrt(2.0 * math.pi), 1e-300))


@helper
def _tilted_moments(mean: float, log_peak: float, temperature: float) -> tuple[float, float, float]:
    """ln Σ exp(-surprise/T) over a band's counts, and the surprise's mean and variance with those weights."""
    depth = 16.0 * temperature
    high = mean + depth / 3.0 + math.sqrt(depth * (depth / 9.0 + 2.0 * mean)) + 1.0
    for _ in range(2):  # Newton's steps from Bernstein's bound towards the count of that surprise
        slope = math.log(high) - math.log(mean)
        high = max(high - (high * slope - high + mean - depth) / slope, mean + 2.0)
    low = max(np.floor(mean - math.sqrt(2.0 * depth * mean)), 0.0)
    half_stride = np.floor((high - low) / (2 * _NODES) + 0.5)
    stride = 2.0 * half_stride + 1.0
    weight, first, second = _weighted_powers(low + half_stride, stride, mean, log_peak, 1.0 / temperature)
    first /= weight
    return math.log(weight * stride), first, second / weight - first * first


@summing
def _weighted_powers(
    start: float, stride: float, mean: float, log_peak: float, coldness: float
) -> tuple[float, float, float]:
    total = first = second = 0.0
    for node in range(_NODES):
        surprise = log_peak - _log_poisson(start + node * stride, mean)
        weight = exp(-min(surprise * coldness, 600.0))
        total += weight
        first += weight * surprise
        second += weight * surprise * surprise
    return total, first, second
