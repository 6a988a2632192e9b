"""Moments and L-moments of many histograms at once, in forms that merge from one run of bins to the next.

Each histogram is a column, and its results are columns too:

- *central rows* hold a pivot, the mean's offset from it, and then μ₂, μ₃, ... The pivot is the
  centre of a heavy bin, so a far origin costs no digits and a lone bin has a variance of exactly 0.
- *L rows* hold ∫ F^j (1 − F)^(R − j) dx for j = 0...R, where F is the cumulative distribution.
  They are sums of positive terms, and they see only widths, never the origin.
"""

import functools
import math

import numpy as np
from numpy.polynomial import legendre

from skysift.kernels.jit import helper, kernel
from skysift.kernels.types import Floats

HIGHEST_L_ORDER = 24  # the alternating sum in `l_moment` loses about a bit an order
_LANES = 256  # histograms that are worked on together, and stay in the cache


def tally_central(masses: Floats, centres: Floats, total: Floats, rows: Floats) -> None:
    """Fill the total and the central rows of each column of `masses`. An empty one gets finite rows."""
    _tally_central(masses, np.array(centres, np.float64), total, rows)


def tally_l(masses: Floats, widths: Floats, gaps: Floats, total: Floats, rows: Floats) -> None:
    """Fill the total and the L rows, for mass spread evenly over each bin. A bin's gap lies before it."""
    _tally_l(masses, np.array([widths, gaps], np.float64), _quadrature(len(rows) - 1), total, rows)


def deviations(centres: Floats, rows: Floats) -> Floats:
    """How far each bin lies from each column's mean."""
    return (centres[:, None] - rows[0]) - rows[1]


def separation(first: Floats, second: Floats) -> Floats:
    """The second mean less the first, from their central rows."""
    return (second[0] - first[0]) + (second[1] - first[1])


def merge_central(first: Floats, second: Floats, a: Floats, b: Floats) -> Floats:
    """The central rows of two parts that hold the shares `a` and `b` of the mass (Pébay 2008)."""
    apart = separation(first, second)
    merged = np.zeros_like(first)
    merged[0] = np.where(a >= b, first[0], second[0])
    merged[1] = np.where(a >= b, first[1] + b * apart, second[1] - a * apart)
    for rows, share, shift in ((first, a, -b * apart), (second, b, a * apart)):
        for order in range(2, len(rows)):
            moment = shift
            for k in range(2, order + 1):
                moment = moment * shift + math.comb(order, k) * rows[k]
            merged[order] += share * moment
    return merged


def merge_l(first: Floats, second: Floats, a: Floats, b: Floats) -> Floats:
    """The L rows of two parts that hold the shares `a` and `b` of the mass, the first on the left."""
    return _as_left_part(first, a, b) + _as_left_part(second[::-1], b, a)[::-1]


def _as_left_part(rows: Floats, share: Floats, rest: Floats) -> Floats:
    """Substitute share·F for F, and so rest·F + (1 − F) for 1 − F, by de Casteljau's scheme."""
    rows = rows.copy()
    for top in range(len(rows) - 1, 0, -1):
        rows[:top] += rest * rows[1 : top + 1]
    for j in range(1, len(rows)):
        rows[j:] *= share
    return rows


def l_moment(rows: Floats, order: int) -> Floats:
    """λ = ∫ x P*(F) dF with the shifted Legendre polynomial of degree order − 1 (Hosking 1990).

    λ₁ is measured from the first edge.
    """
    while len(rows) > order + 1:
        rows = rows[:-1] + rows[1:]
    if order == 1:
        return rows[0]
    terms = (
        (-1) ** (order - 1 - j) * math.comb(order - 2, j - 1) * math.comb(order, j) / order * rows[j]
        for j in range(1, order)
    )
    return functools.reduce(np.add, terms)


def gaussian_moment(order: int) -> float:
    """μ / σ^order of a Gaussian."""
    return 0.0 if order % 2 else math.prod(map(float, range(1, order, 2)))


@functools.cache
def gaussian_l_ratio(order: int) -> float:
    """λ / λ₂ of a Gaussian. The trapezoid rule is exact to rounding for so smooth an integrand."""
    if order % 2:
        return 0.0
    x = np.linspace(-10, 10, 1001)
    rank = np.array([math.erf(value / math.sqrt(2)) for value in x])
    weighted = x * np.exp(-x * x / 2)
    return float(weighted @ legendre.Legendre.basis(order - 1)(rank) / (weighted @ rank))


@functools.cache
def _quadrature(degree: int) -> Floats:
    """Nodes and weights on [0, 1] that integrate a polynomial of this degree exactly."""
    nodes, weights = legendre.leggauss(degree // 2 + 1)
    return np.array([(nodes + 1) / 2, weights / 2])


@helper
def _fill(row: Floats, value: float) -> None:
    for lane in range(row.size):
        row[lane] = value


@helper
def _normalise(masses: Floats, start: int, total: Floats, shares: Floats) -> None:
    """The totals of the columns from `start` on, and each bin's share of them."""
    _fill(total, 0.0)
    for i in range(len(masses)):
        mass = masses[i][start:]
        for lane in range(total.size):
            total[lane] += mass[lane]
    for i in range(len(masses)):
        mass, share = masses[i][start:], shares[i]
        for lane in range(total.size):
            share[lane] = mass[lane] / total[lane] if total[lane] > 0.0 else 0.0


@helper
def _find_mean(shares: Floats, centres: Floats, pivot: Floats, offset: Floats, heaviest: Floats) -> None:
    _fill(heaviest, 0.0)
    for i in range(len(shares)):
        share, centre = shares[i], centres[i]
        for lane in range(pivot.size):
            pivot[lane] = centre if share[lane] > heaviest[lane] else pivot[lane]
            heaviest[lane] = max(share[lane], heaviest[lane])
    for i in range(len(shares)):
        share, centre = shares[i], centres[i]
        for lane in range(pivot.size):
            offset[lane] += share[lane] * (centre - pivot[lane])


@kernel
def _tally_central(masses: Floats, centres: Floats, total: Floats, rows: Floats) -> None:
    lanes = min(_LANES, total.size)
    shares, distance = np.empty((len(masses), lanes)), np.empty(lanes)
    for start in range(0, total.size, lanes):
        stop = min(start + lanes, total.size)
        _normalise(masses, start, total[start:stop], shares)
        for order in range(len(rows)):
            _fill(rows[order][start:stop], 0.0)
        pivot, offset = rows[0][start:stop], rows[1][start:stop]
        _find_mean(shares, centres, pivot, offset, distance)
        for i in range(len(masses) if len(rows) > 2 else 0):
            term, centre = shares[i], centres[i]
            for lane in range(pivot.size):
                distance[lane] = (centre - pivot[lane]) - offset[lane]
                term[lane] *= distance[lane]
            for order in range(2, len(rows)):
                moment = rows[order][start:stop]
                for lane in range(pivot.size):
                    term[lane] *= distance[lane]
                    moment[lane] += term[lane]


@helper
def _add_node(
    share: Floats, below: Floats, above: Floats, node: float, weight: float, work: Floats, sums: Floats
) -> None:
    """Add one quadrature point, the fraction `node` of the way through a bin, to the L rows `sums`."""
    degree = len(sums) - 1
    left, right, term, powers = work[0], work[1], work[2], work[3:]
    for lane in range(share.size):
        left[lane] = below[lane] + node * share[lane]
        right[lane] = above[lane] + (1.0 - node) * share[lane]
        term[lane] = weight
    for k in range(1, degree + 1):
        power, lower = powers[k], powers[k - 1]
        for lane in range(share.size):
            power[lane] = lower[lane] * right[lane]
    for j in range(degree + 1):
        power, row = powers[degree - j], sums[j]
        for lane in range(share.size):
            row[lane] += term[lane] * power[lane]
            term[lane] *= left[lane]


@kernel
def _tally_l(masses: Floats, spans: Floats, quadrature: Floats, total: Floats, rows: Floats) -> None:
    bins, lanes = len(masses), min(_LANES, total.size)
    shares, above, below = np.empty((bins, lanes)), np.empty((bins, lanes)), np.empty(lanes)
    work, sums = np.empty((len(rows) + 3, lanes)), np.empty((len(rows), lanes))
    _fill(work[3], 1.0)
    for start in range(0, total.size, lanes):
        size = min(lanes, total.size - start)
        _normalise(masses, start, total[start : start + size], shares)
        # 1 - F is summed from the right, or a faint tail would round away. With no mass it is 1.
        for lane in range(size):
            above[bins - 1, lane] = 0.0 if total[start + lane] > 0.0 else 1.0
        for i in range(bins - 1, 0, -1):
            before, after, share = above[i - 1], above[i], shares[i]
            for lane in range(size):
                before[lane] = after[lane] + share[lane]
        _fill(below, 0.0)
        _fill(sums.reshape(-1), 0.0)
        for i in range(bins):
            share, width, gap = shares[i][:size], spans[0, i], spans[1, i]
            if gap != 0.0:
                _add_node(share, below, above[i], 0.0, gap, work, sums)
            for k in range(quadrature.shape[1]):
                _add_node(share, below, above[i], quadrature[0, k], width * quadrature[1, k], work, sums)
            for lane in range(size):
                below[lane] += share[lane]
        for j in range(len(rows)):
            row = rows[j][start:]
            for lane in range(size):
                row[lane] = sums[j, lane]
