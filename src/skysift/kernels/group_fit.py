"""The joint maximum likelihood of a few neighbouring sources, by damped Fisher scoring.

The expected counts are θ·model + rest + Σ sources. θ is 1 for an exact model, and otherwise has the gamma
prior k·(ln θ - θ). The parameters are a flat array: `PER_SOURCE` for each source, and then θ.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from skysift.kernels.drawing import FADE, PsfArrays, SourceShape, band_shares, draw_counts, draw_shares
from skysift.kernels.jit import helper, kernel, summing
from skysift.kernels.lanes import log
from skysift.kernels.mesh import MARGIN, Mesh
from skysift.kernels.radial_psf import ProfileTable, profile_table
from skysift.kernels.types import Floats, Indices

# A source's parameters, in the order of `draw_counts`. The first two are offsets along its place's axes.
EAST, NORTH, VARIANCE, FLUX, INDEX = range(5)
PER_SOURCE = 5
EXTENT_SIGMAS = 6.0  # how much farther an extended source is drawn
_RUN = 4096  # pixels whose derivatives are held at once
_SETTLED = 2e-4  # the χ² that a full step would still gain, so values are within 0.015σ
_MOST_STEPS = 60
_RIDGE = 1e-10  # keeps two sources at one place solvable


class GroupData(NamedTuple):
    """The pixels of a fit. There is a plane for each band, or one for their sum."""

    pixels: Indices  # in the mesh
    counts: Floats  # by plane and listed pixel
    model: Floats
    rest: Floats  # the sources that are held fixed; 1 where a voxel is not usable, as are its counts
    exposure: Floats  # by band and pixel of the mesh; 0 where not usable
    log_edges: Floats
    prior: float  # k


@kernel
def fit_group(
    psf: PsfArrays,
    table: ProfileTable,
    mesh: Mesh,
    data: GroupData,
    places: Floats,
    sizes: Floats,
    start: Floats,
    low: Floats,
    high: Floats,
) -> Any:
    """Gives the best parameters within their bounds, -2·ln L, the Fisher matrix, and whether it converged.

    A parameter whose bounds are equal is fixed. A row of `sizes` is a source's PSF scale and reach.
    """
    count = start.size
    free, active = np.empty(count, np.int64), np.empty(count, np.int64)
    size = 0
    for k in range(count):
        free[size] = k
        size += low[k] < high[k]
    free = free[:size]
    values, trial, step = start.copy(), start.copy(), np.zeros(count)
    pull, fisher, factor = np.zeros(count), np.zeros((count, count)), np.empty((size, size))
    cost, damping = np.inf, 0.0
    for _ in range(_MOST_STEPS):
        new_cost, new_pull, new_fisher = _evaluate(psf, table, mesh, data, places, sizes, trial, free)
        if new_cost < cost:
            # Where the likelihood is more curved than expected, full steps would swing to and fro.
            promised = 0.0
            for i in free:
                promised += pull[i] * (trial[i] - values[i])
            damping = max(2.0 * damping, 0.3) if cost - new_cost < 0.3 * promised else 0.25 * damping
            values, cost, pull, fisher = trial.copy(), new_cost, new_pull, new_fisher
        else:
            damping = max(4.0 * damping, 0.5)
        size = 0
        for i in free:
            is_held = (values[i] <= low[i] and pull[i] <= 0.0) or (values[i] >= high[i] and pull[i] >= 0.0)
            active[size] = i
            size += fisher[i, i] > 0.0 and not is_held
        if _solve(fisher, pull, active[:size], damping, factor, step) < _SETTLED:
            return values, cost, fisher, damping < 1e3
        for i in free:
            trial[i] = values[i]
        for k in range(size):
            i = active[k]
            trial[i] = min(max(values[i] + step[k], low[i]), high[i])
    return values, cost, fisher, False


@helper
def _solve(
    fisher: Floats, pull: Floats, active: Indices, damping: float, factor: Floats, step: Floats
) -> float:
    """The damped step of the active parameters, by Cholesky's method. Returns the χ² that it should gain."""
    gain = 0.0
    for i in range(active.size):
        for j in range(i + 1):
            whole = fisher[active[i], active[j]]
            total = whole * (1.0 + _RIDGE + damping) if i == j else whole
            for k in range(j):
                total -= factor[i, k] * factor[j, k]
            factor[i, j] = math.sqrt(max(total, _RIDGE * whole)) if i == j else total / factor[j, j]
        total = pull[active[i]]
        for k in range(i):
            total -= factor[i, k] * step[k]
        step[i] = total / factor[i, i]
        gain += step[i] ** 2
    for i in range(active.size - 1, -1, -1):
        for k in range(i + 1, active.size):
            step[i] -= factor[k, i] * step[k]
        step[i] /= factor[i, i]
    return gain


@kernel
def _evaluate(
    psf: PsfArrays,
    table: ProfileTable,
    mesh: Mesh,
    data: GroupData,
    places: Floats,
    sizes: Floats,
    values: Floats,
    free: Indices,
) -> Any:
    """-2·ln L, and for the free parameters the slope of ln L and the Fisher matrix."""
    planes, bands, last = len(data.counts), len(data.exposure), values.size - 1
    pull, fisher, place = np.zeros(values.size), np.zeros((values.size, values.size)), np.empty((3, 3))
    theta, cost = values[last], 0.0
    for first in range(0, data.pixels.size, _RUN):
        pixels = data.pixels[first : first + _RUN]
        size = pixels.size
        drawn, slopes = np.empty((6, bands, size)), np.zeros((free.size, planes * size))
        counts, expected = np.empty(planes * size), np.empty(planes * size)
        for plane in range(planes):
            for j in range(size):
                counts[plane * size + j] = data.counts[plane, first + j]
                expected[plane * size + j] = (
                    theta * data.model[plane, first + j] + data.rest[plane, first + j]
                )
            if free.size and free[-1] == last:
                _add(slopes[-1, plane * size :], data.model[plane, first : first + size])
        for source in range(len(places)):
            own = values[PER_SOURCE * source :]
            _move(places[source], own[EAST], own[NORTH], mesh.on_sphere, place)
            extent = math.sqrt(own[VARIANCE])
            reach = sizes[source, 1] + EXTENT_SIGMAS * extent
            shape = SourceShape(place, sizes[source, 0], extent, reach, FADE * reach)
            spectrum = band_shares(data.log_edges, own[INDEX])
            draw_counts(psf, table, mesh, pixels, shape, own[FLUX], spectrum, data.exposure, drawn)
            for band in range(bands):
                at = min(band, planes - 1) * size
                _add(expected[at:], drawn[0, band])
                for k in range(free.size):
                    if free[k] // PER_SOURCE == source:
                        _add(slopes[k, at:], drawn[1 + free[k] % PER_SOURCE, band])
        cost += _cash(counts, expected)
        _standardise(counts, expected, slopes)
        for k in range(free.size):
            pull[free[k]] += _dot(slopes[k], counts)
            for other in range(k + 1):
                fisher[free[k], free[other]] += _dot(slopes[k], slopes[other])
                fisher[free[other], free[k]] = fisher[free[k], free[other]]
    pull[last] += data.prior * (1.0 / theta - 1.0)
    fisher[last, last] += data.prior / theta**2
    return cost + 2.0 * data.prior * (theta - 1.0 - math.log(theta)), pull, fisher


@kernel
def draw_on_pixels(
    psf: PsfArrays, mesh: Mesh, pixels: Indices, sources: Floats, spectra: Floats, total: Floats
) -> None:
    """As `draw_sources`, but on some pixels alone, by which `total` is listed."""
    table, place = profile_table(len(psf.weights)), np.zeros((3, 3))
    near, listed = np.empty(pixels.size + 1, np.int64), np.empty(pixels.size + 1, np.int64)
    shares = np.empty((1, len(psf.weights), pixels.size))
    for i in range(len(sources)):
        reach, count = sources[i, 5], 0
        for axis in range(3):
            place[0, axis] = sources[i, axis]
        for j in range(pixels.size):
            square = -((MARGIN * mesh.centres[pixels[j], 3]) ** 2)
            for axis in range(3):
                square += (mesh.centres[pixels[j], axis] - place[0, axis]) ** 2
            near[count], listed[count] = pixels[j], j
            count += square <= reach * reach
        if count:
            shape = SourceShape(place, sources[i, 3], sources[i, 4], reach, reach)
            draw_shares(psf, table, mesh, near[:count], shape, shares)
            for band in range(len(total)):
                light = shares[0, min(band, len(psf.weights) - 1)]
                for j in range(count):
                    total[band, listed[j]] += spectra[i, band] * light[j]


@helper
def _move(place: Floats, east: float, north: float, on_sphere: bool, out: Floats) -> None:
    square = 0.0
    for axis in range(3):
        out[0, axis] = place[0, axis] + east * place[1, axis] + north * place[2, axis]
        out[1, axis], out[2, axis] = place[1, axis], place[2, axis]
        square += out[0, axis] ** 2
    for axis in range(3 if on_sphere else 0):
        out[0, axis] /= math.sqrt(square)


@helper
def _standardise(counts: Floats, expected: Floats, slopes: Floats) -> None:
    """Turn the counts into residuals, and put those and the slopes in units of the noise."""
    for j in range(counts.size):
        weight = 1.0 / math.sqrt(expected[j])
        counts[j], expected[j] = (counts[j] - expected[j]) * weight, weight
    for k in range(len(slopes)):
        row = slopes[k]
        for j in range(row.size):
            row[j] *= expected[j]


@helper
def _add(target: Floats, source: Floats) -> None:
    for j in range(source.size):
        target[j] += source[j]


@summing
def _dot(a: Floats, b: Floats) -> float:
    total = 0.0
    for j in range(a.size):
        total += a[j] * b[j]
    return total


@summing
def _cash(counts: Floats, expected: Floats) -> float:
    total = 0.0
    for j in range(counts.size):
        total += expected[j] - counts[j] * log(expected[j])
    return 2.0 * total
