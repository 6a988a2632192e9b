"""The best flux f ≥ 0 of a point source at each pixel: max Σ n·ln(1 + f·c) - f·S.

c is the source's counts per unit flux over the model, and S the source's total on usable pixels. Only pixels
with counts enter the sum, and only where the slope at f = 0 is positive.

A model that is uncertain by a share ε of itself gets a scale θ under the source, with the gamma prior
k·(ln θ - θ) and k = 1/ε². For g = f/θ the best θ is (N + k)/(M + k + g·S), where N and M are the counts and
the model there. So the fit stays one of a single number.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from skysift.kernels.drawing import PsfArrays, SourceShape, draw_shares
from skysift.kernels.jit import helper, inline, kernel, summing
from skysift.kernels.lanes import fma, log
from skysift.kernels.mesh import Mesh, find_pixels
from skysift.kernels.radial_psf import profile_table
from skysift.kernels.types import Floats, Indices

FITTED = ("ts", "flux", "flux_err", "exposure")  # the last is the mean under the PSF
_FAINTEST = 1e-140  # a smaller model counts as this, so that c² stays finite
# The sums that a fit starts from. The last three are over the pixels that the PSF reaches.
_SLOPE, _CURVATURE, _LIGHT, _USABLE, _COUNTS, _MODEL, _ERROR = range(7)


class FitPlanes(NamedTuple):
    """What sources are fitted to, with 0 wherever a pixel is not usable.

    There is a plane of counts for each band, or one for their sum.
    """

    counts: Floats  # by plane
    model: Floats
    lit: Floats  # w·exposure by band; then, with an exposure, w in each usable pixel
    uncertain: Floats  # counts, model and its uncertainty, summed over the planes; empty for an exact model


@kernel
def list_counts(planes: FitPlanes) -> Any:
    """For each band of an image, the pixels with counts: their places, counts, and w·exposure/model.

    Also, for each place, how many of them come before it.
    """
    bands, size = planes.lit.shape[1], planes.counts[0].size
    before = np.zeros(bands * size + 1, np.uint32)
    for band in range(bands):
        counts = planes.counts[min(band, len(planes.counts) - 1)].reshape(-1)
        for i in range(size):
            before[band * size + i + 1] = before[band * size + i] + (counts[i] != 0.0)
    places, listed = np.empty(before[-1] + 1, np.int64), np.empty((2, before[-1]))
    for place in range(bands * size):
        places[before[place]] = place  # the last one that is written there has counts
    counts, model, lit = planes.counts.reshape(-1), planes.model.reshape(-1), planes.lit.reshape(-1)
    for j in range(before[-1]):
        own = places[j] if len(planes.counts) == bands else places[j] % size
        listed[0, j], listed[1, j] = counts[own], lit[places[j]] / max(model[own], _FAINTEST)
    return places, listed[0], listed[1], before


@kernel
def fit_rows(
    planes: FitPlanes, listed: Any, stamps: Floats, levels: Floats, first: int, stop: int, out: Floats
) -> None:
    """Fit some rows of the targets, which are the middle of an image, into `out` (FITTED, y, x).

    `stamps` are the PSF by level of width, band, row and column. They fit in the image around each target.
    If there are several, a target takes a blend of the two on either side of its value in `levels`.
    """
    lit, uncertain, targets = planes.lit, planes.uncertain, out.shape[2]
    (_, bands, rows, columns), (height, width) = stamps.shape, lit.shape[2:]
    corner = (height - out.shape[1] - rows + 1) // 2 * width + (width - targets - columns + 1) // 2
    all_spans, ones, turned = _spans(stamps), np.ones(columns), stamps[0, :, :, ::-1].copy()
    squares = turned * turned
    is_even, is_mixed = len(stamps) == 1, len(planes.counts) < bands
    sums, stamp, spans = np.empty((7, targets)), stamps[0].copy(), all_spans[0]
    n, c, every = np.empty(stamp.size + 8), np.empty(stamp.size + 8), (lit.reshape(-1), uncertain.reshape(-1))
    for y in range(first, stop):
        sums[:] = 0.0
        start = corner + y * width
        if is_even:
            _add_totals(planes, every, start, stamp, spans, ones, sums, 0, targets)
        for band in range(bands if is_even and not is_mixed else 0):
            for row in range(rows):
                low, high = spans[row, 0], spans[row, 1]
                light, square = turned[band, row, columns - high :], squares[band, row, columns - high :]
                _add_slopes(listed, start + (band * height + row) * width, light, square, low, high, sums)
        for x in range(targets):
            if not is_even:
                level = min(int(levels[y, x]), len(stamps) - 2)
                spans = all_spans[level + (levels[y, x] > level)]
                _blend(stamps[level], stamps[level + 1], levels[y, x] - level, spans, stamp)
                _add_totals(planes, every, start, stamp, spans, ones, sums, x, x + 1)
            size = 0
            if is_mixed or not is_even:
                size = _gather(listed, start + x, height, width, stamp, spans, is_mixed, n, c)
                sums[_SLOPE, x], sums[_CURVATURE, x] = _derivatives(n, c, size, 0.0)
            elif sums[_SLOPE, x] > _scale(sums, x)[0] * sums[_LIGHT, x]:
                size = _gather(listed, start + x, height, width, stamp, spans, False, n, c)
            out[0, y, x], out[1, y, x], out[2, y, x] = _solve(n, c, size, sums, x)
            out[3, y, x] = sums[_LIGHT, x] / sums[_USABLE, x]


@kernel
def _spans(stamps: Floats) -> Indices:
    """By level and row, the range of columns that are lit in any band."""
    levels, bands, rows, columns = stamps.shape
    spans = np.zeros((levels, rows, 2), np.int64)
    for level in range(levels):
        for row in range(rows):
            low = high = 0
            for column in range(columns):
                for band in range(bands):
                    if stamps[level, band, row, column] != 0.0:
                        low, high = low if high else column, column + 1
            spans[level, row, 0], spans[level, row, 1] = low, high
    return spans


@helper
def _blend(narrow: Floats, wide: Floats, share: float, spans: Indices, out: Floats) -> None:
    for band in range(len(out)):
        for row in range(len(spans)):
            low = spans[row, 0]
            a, b, target = narrow[band, row, low:], wide[band, row, low:], out[band, row, low:]
            for i in range(spans[row, 1] - low):
                target[i] = (1.0 - share) * a[i] + share * b[i]


@helper
def _add_totals(
    planes: FitPlanes,
    flat: Any,
    start: int,
    stamp: Floats,
    spans: Indices,
    ones: Floats,
    sums: Floats,
    first: int,
    stop: int,
) -> None:
    """For some targets of a row, the sums to which every pixel adds."""
    kinds, bands, height, width = planes.lit.shape
    for row in range(len(spans)):
        low, high = spans[row, 0], spans[row, 1]
        at = start + row * width + low + first
        for kind in range(kinds):
            for band in range(bands):
                values = flat[0][at + (kind * bands + band) * height * width :]
                _correlate(values, stamp[band, row, low:high], sums[_LIGHT + kind, first:stop])
        for kind in range(len(planes.uncertain)):
            _correlate(
                flat[1][at + kind * height * width :], ones[low:high], sums[_COUNTS + kind, first:stop]
            )


@helper
def _correlate(values: Floats, taps: Floats, out: Floats) -> None:
    """Add Σ taps[k]·values[x + k] to out[x]. Four taps at a time spare most loads and stores of `out`."""
    if out.size == 1:
        out[0] += _dot(taps, values, taps.size)
        return
    for k in range(0, taps.size - 3, 4):
        a, b, c, d = values[k:], values[k + 1 :], values[k + 2 :], values[k + 3 :]
        p, q, r, s = taps[k], taps[k + 1], taps[k + 2], taps[k + 3]
        for x in range(out.size):
            out[x] = fma(s, d[x], fma(r, c[x], fma(q, b[x], fma(p, a[x], out[x]))))
    for k in range(taps.size - taps.size % 4, taps.size):
        _add_scaled(out, values[k:], taps[k])


@helper
def _add_slopes(
    listed: Any, start: int, light: Floats, square: Floats, low: int, high: int, sums: Floats
) -> None:
    """Add a row of the PSF, given from its end, to each target's slope and curvature at flux 0."""
    places, counts, ratios, before = listed
    slope, curvature, last, size = sums[_SLOPE], sums[_CURVATURE], start + high - 1, high - low
    if not size:
        return
    for j in range(before[start + low], before[last + slope.size]):
        x = places[j] - last
        begin, end, pull = max(x, 0), min(x + size, slope.size), counts[j] * ratios[j]
        _add_scaled(slope[begin:end], light[begin - x :], pull)
        _add_scaled(curvature[begin:end], square[begin - x :], pull * ratios[j])


@inline
def _add_scaled(target: Floats, source: Floats, factor: float) -> None:
    for i in range(target.size):
        target[i] = fma(factor, source[i], target[i])


@helper
def _gather(
    listed: Any,
    corner: int,
    height: int,
    width: int,
    stamp: Floats,
    spans: Indices,
    is_mixed: bool,
    n: Floats,
    c: Floats,
) -> int:
    """List n and c under a stamp. Bands that are mixed add to the same entries."""
    places, counts, ratios, before = listed
    size = np.uint64(0)
    for band in range(len(stamp)):
        adds = is_mixed and band > 0
        size = np.uint64(0) if adds else size
        for row in range(len(spans)):
            start, light = corner + (band * height + row) * width, stamp[band, row]
            low, high = np.uint64(start + spans[row, 0]), np.uint64(start + spans[row, 1])
            for j in range(np.uint64(before[low]), np.uint64(before[high])):
                ratio = light[np.uint64(places[j] - start)] * ratios[j]
                n[size], c[size] = counts[j], c[size] + ratio if adds else ratio
                size += np.uint64(1)
    return np.int64(size)  # type: ignore[return-value]


@kernel
def fit_points(
    planes: FitPlanes, psf: PsfArrays, mesh: Mesh, points: Floats, scales: Floats, reach: float
) -> Floats:
    """The same at some points of a mesh, where each source is drawn anew. The planes are by its pixels."""
    counts, model, lit, uncertain = planes
    (kinds, bands, room), is_mixed = lit.shape, len(counts) < lit.shape[1]
    out, sums, place = np.empty((4, len(points))), np.empty((7, 1)), np.zeros((3, 3))
    table, found = profile_table(len(psf.weights)), np.empty(room + 1, np.int64)
    shares, n, c = np.empty((1, len(psf.weights), 0)), np.empty(8), np.empty(8)
    for i in range(len(points)):
        for axis in range(3):
            place[0, axis] = points[i, axis]
        end = reach * scales[i]
        pixels = found[: find_pixels(mesh, place[0], end, found)]
        if pixels.size > shares.shape[2]:
            shares = np.empty((1, len(psf.weights), 2 * pixels.size))
            n, c = np.empty(2 * bands * pixels.size + 8), np.empty(2 * bands * pixels.size + 8)
        draw_shares(psf, table, mesh, pixels, SourceShape(place, scales[i], 0.0, end, end), shares)
        sums[:] = 0.0
        size = 0
        for band in range(bands):
            light, plane = shares[0, min(band, len(psf.weights) - 1)], min(band, len(counts) - 1)
            adds = is_mixed and band > 0
            size = 0 if adds else size
            for kind in range(kinds):
                sums[_LIGHT + kind, 0] += _weighted(lit[kind, band], pixels, light)
            for j in range(pixels.size):
                pixel = np.uint64(pixels[j])
                if counts[plane, pixel] != 0.0:
                    ratio = light[j] * lit[0, band, pixel] / max(model[plane, pixel], _FAINTEST)
                    n[size], c[size] = counts[plane, pixel], c[size] + ratio if adds else ratio
                    size += 1
        for kind in range(len(uncertain)):
            for pixel in pixels:
                sums[_COUNTS + kind, 0] += uncertain[kind, pixel]
        sums[_SLOPE, 0], sums[_CURVATURE, 0] = _derivatives(n, c, size, 0.0)
        out[0, i], out[1, i], out[2, i] = _solve(n, c, size, sums, 0)
        out[3, i] = sums[_LIGHT, 0] / sums[_USABLE, 0]
    return out


@summing
def _weighted(values: Floats, pixels: Indices, weights: Floats) -> float:
    total = 0.0
    for j in range(pixels.size):
        total += values[np.uint64(pixels[j])] * weights[j]
    return total


@summing
def _dot(a: Floats, b: Floats, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += a[i] * b[i]
    return total


@inline
def _scale(sums: Floats, x: int) -> tuple[float, float]:
    """θ without a source, and 1/(N + k), which is 0 for an exact model."""
    if sums[_ERROR, x] == 0.0:
        return 1.0, 0.0
    variance = (sums[_ERROR, x] / sums[_MODEL, x]) ** 2
    counts = 1.0 + variance * sums[_COUNTS, x]
    return counts / (1.0 + variance * sums[_MODEL, x]), variance / counts


@helper
def _solve(n: Floats, c: Floats, size: int, sums: Floats, x: int) -> tuple[float, float, float]:
    """ts, flux and its error.

    Newton's method on 1/Σ n·c/(1 + g·c) - 1/(θ·S), which is concave and nearly straight, so never overshoots.
    """
    slope, curvature, (scale, freedom) = sums[_SLOPE, x], sums[_CURVATURE, x], _scale(sums, x)
    total, ratio, ts = scale * sums[_LIGHT, x], 0.0, 0.0
    if slope > total > 0.0:
        padded = (size + 7) // 8 * 8
        for i in range(size, padded):
            n[i] = c[i] = 0.0
        for _ in range(200):
            step = (slope * (1.0 / total + ratio * freedom) - 1.0) * slope / (curvature - freedom * slope**2)
            if not step > 0.0:
                break
            ratio += step
            if step <= 1e-4 * ratio:
                break
            slope, curvature = _derivatives(n, c, padded, ratio)
        cost = math.log1p(ratio * total * freedom) / freedom if freedom else ratio * total
        ts = max(2.0 * (_log_ratio(n, c, padded, ratio) - cost), 0.0)
        scale /= 1.0 + ratio * total * freedom
    if freedom:  # what the scale can mimic tells nothing of the flux
        cross = slope - ratio * curvature
        curvature -= cross * cross * freedom / (1.0 - freedom * ratio * (slope + cross))
    return ts, ratio * scale, scale / np.sqrt(max(curvature, 0.0))


@summing
def _derivatives(n: Floats, c: Floats, size: int, ratio: float) -> tuple[float, float]:
    slope = curvature = 0.0
    for i in range(size):
        share = c[i] / (1.0 + ratio * c[i])
        slope += n[i] * share
        curvature += n[i] * share * share
    return slope, curvature


@summing
def _log_ratio(n: Floats, c: Floats, size: int, ratio: float) -> float:
    total = 0.0
    for i in range(size):
        total += n[i] * log(1.0 + ratio * c[i])
    return total
