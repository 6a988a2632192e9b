"""Poisson Haar thresholding: test the contrasts of four sums, and rebuild a map from those that are kept.

Kept coefficients are few, so each level's are a list of (4·position + kind, data - model).
Kinds 0 to 2 are the contrasts; kind 3 is the sum of all four, which is tested at the last level.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.jit import helper, inline, kernel
from skysift.kernels.lanes import equal_bits, lowest_set_bit
from skysift.kernels.pixel_test import log_cut
from skysift.kernels.pixels import Floats
from skysift.kernels.skellam import decide, quiet_limit

_RUN = 512  # positions tested at a time
Indices = NDArray[np.int64]


class Level(NamedTuple):
    codes: Indices
    values: Floats
    tested: int  # windows that the block answers for and that hold any counts or model


def rule(alpha: float) -> tuple[float, float]:
    return log_cut(alpha / 2), quiet_limit(alpha / 2)


def analyse_image(
    counts: Floats, model: Floats, levels: int, own: tuple[int, int], test: tuple[float, float]
) -> list[Level]:
    """Test a block that has a margin of 2^levels - 1. Both arrays are used up.

    The block answers for the windows that start at or after the row and column `own`.
    """
    margin = 2**levels - 1
    return [
        Level(*_image_level(counts, model, 2**level, margin, own[0], own[1], *test, level == levels - 1))
        for level in range(levels)
    ]


def image_shares(found: list[Level], room: Floats, separately: bool) -> Iterator[Floats]:
    """The block's residual, then with `separately` the share of each level and of the smooth sum."""
    margin = 2 ** len(found) - 1
    for chosen in _choices(found, separately):
        room[...] = 0
        started = False
        for level, (codes, values) in reversed(list(enumerate(chosen))):
            if started:
                _spread(room, 2**level, margin)
            _scatter(room, 2**level, codes, values)
            started |= bool(codes.size)
        yield room[margin:-margin, margin:-margin]


def analyse_cells(
    cells: Indices,
    counts: Floats,
    model: Floats,
    levels: int,
    own: tuple[int, int],
    test: tuple[float, float],
) -> tuple[list[Level], list[Indices]]:
    """Test sorted NESTED cells, all that their coarsest parents have. Also gives each level's cells.

    The block answers for the parents whose first cell's place is in the range `own`.
    """
    found, tree = [], [cells]
    for level in range(levels):
        *kept, parents, counts, model = _cell_level(tree[-1], counts, model, *own, *test, level == levels - 1)
        own = owned_parents(tree[-1], parents, own)
        found.append(Level(*kept))
        tree.append(parents)
    return found, tree


def owned_parents(cells: Indices, parents: Indices, own: tuple[int, int]) -> tuple[int, int]:
    low, high = (
        int(np.searchsorted(parents, cells[end - 1] >> 2, side="right")) if end else 0 for end in own
    )
    return low, high


def cell_shares(found: list[Level], tree: list[Indices], separately: bool) -> Iterator[Floats]:
    for chosen in _choices(found, separately):
        estimate = np.zeros(len(tree[-1]))
        for cells, (codes, values) in reversed(list(zip(tree, chosen, strict=False))):
            estimate = _children(cells, estimate, codes, values)
        yield estimate


def _choices(found: list[Level], separately: bool) -> Iterator[list[tuple[Indices, Floats]]]:
    yield [(level.codes, level.values) for level in found]
    parts = [(i, False) for i in range(len(found))] + [(len(found) - 1, True)] if separately else []
    for only, smooth in parts:
        picks = [(i == only) & ((level.codes % 4 == 3) == smooth) for i, level in enumerate(found)]
        yield [(level.codes[pick], level.values[pick]) for level, pick in zip(found, picks, strict=True)]


@kernel
def _image_level(
    counts: Floats,
    model: Floats,
    s: int,
    margin: int,
    own_y: int,
    own_x: int,
    cut: float,
    quiet: float,
    last: bool,
) -> Any:
    """Replace each value by the sum of the four that lie `s` apart, testing those that reach the block."""
    height, width = counts.shape
    first, span = margin - (2 * s - 1), width - (2 * s - 1)
    codes, values, kept, tested = np.empty(4 * _RUN, np.int64), np.empty(4 * _RUN), 0, 0
    scratch, sums = _scratch(), np.empty((2, width))
    for y in range(height - (2 * s - 1)):
        n_top, n_bottom, m_top, m_bottom = counts[y], counts[y + s], model[y], model[y + s]
        for x in range(first, width - margin if first <= y < height - margin else 0, _RUN):
            n = n_top[x:], n_top[x + s :], n_bottom[x:], n_bottom[x + s :]
            m = m_top[x:], m_top[x + s :], m_bottom[x:], m_bottom[x + s :]
            if kept + 4 * _RUN > codes.size:
                codes, values = np.concatenate((codes, codes)), np.concatenate((values, values))
            size = min(_RUN, width - margin - x)
            kept = _test(n, m, size, y * width + x, cut, quiet, last, scratch, codes, values, kept)
        occupied = _add_four(
            n_top, n_bottom, m_top, m_bottom, s, span, sums, max(own_x, first), width - margin
        )
        tested += occupied if max(own_y, first) <= y < height - margin else 0
    return codes[:kept].copy(), values[:kept].copy(), tested


@helper
def _add_four(
    n_top: Floats,
    n_bottom: Floats,
    m_top: Floats,
    m_bottom: Floats,
    s: int,
    span: int,
    sums: Floats,
    low: int,
    high: int,
) -> int:
    """Sum into the top rows, and count the sums from `low` to `high` that hold anything."""
    for top, bottom, row in ((n_top, n_bottom, sums[0]), (m_top, m_bottom, sums[1])):
        for x in range(span + s):  # through a copy, or the loop could not be vectorised
            row[x] = top[x] + bottom[x]
        right = row[s:]
        for x in range(span):
            top[x] = row[x] + right[x]
    return _occupied(n_top[low:high], m_top[low:high])


@helper
def _occupied(n: Floats, m: Floats) -> int:
    count = 0
    for i in range(n.size):
        count += int(n[i] + m[i] > 0.0)
    return count


@kernel
def _cell_level(
    cells: Indices,
    counts: Floats,
    model: Floats,
    own_low: int,
    own_high: int,
    cut: float,
    quiet: float,
    last: bool,
) -> Any:
    total = 1
    for i in range(1, cells.size):
        total += int(cells[i] >> 2 != cells[i - 1] >> 2)
    parents, n_sums, m_sums = np.empty(total, np.int64), np.empty(total), np.empty(total)
    codes, values, kept, tested = np.empty(4 * _RUN, np.int64), np.empty(4 * _RUN), 0, 0
    scratch, n, m = _scratch(), np.empty((4, _RUN)), np.empty((4, _RUN))
    i = 0
    for start in range(0, total, _RUN):
        size = min(_RUN, total - start)
        n[:], m[:] = 0.0, 0.0
        for p in range(size):
            parent, owned = cells[i] >> 2, own_low <= i < own_high
            while i < cells.size and cells[i] >> 2 == parent:
                n[cells[i] & 3, p], m[cells[i] & 3, p] = counts[i], model[i]
                i += 1
            parents[start + p] = parent
            n_sums[start + p] = (n[0, p] + n[2, p]) + (n[1, p] + n[3, p])
            m_sums[start + p] = (m[0, p] + m[2, p]) + (m[1, p] + m[3, p])
            tested += int(owned and n_sums[start + p] + m_sums[start + p] > 0.0)
        if kept + 4 * _RUN > codes.size:
            codes, values = np.concatenate((codes, codes)), np.concatenate((values, values))
        quads = (n[0], n[1], n[2], n[3]), (m[0], m[1], m[2], m[3])
        kept = _test(quads[0], quads[1], size, start, cut, quiet, last, scratch, codes, values, kept)
    return codes[:kept].copy(), values[:kept].copy(), tested, parents, n_sums, m_sums


@kernel
def _scratch() -> Any:
    return np.zeros((6, 4 * _RUN)), np.empty(4 * _RUN, np.int64)


@inline
def _halves(a: float, b: float, c: float, d: float, kind: int) -> Any:
    """The two sums whose difference is a coefficient."""
    if kind == 0:
        return a + b, c + d
    if kind == 1:
        return a + c, b + d
    if kind == 2:
        return a + d, b + c
    return (a + c) + (b + d), 0.0


@inline
def _contrast(n: Any, m: Any, i: int, kind: int, quiet: float) -> Any:
    """The counts' difference, the two means, data - model, and whether it could be significant."""
    plus, minus = _halves(n[0][i], n[1][i], n[2][i], n[3][i], kind)
    mean1, mean2 = _halves(m[0][i], m[1][i], m[2][i], m[3][i], kind)
    excess = (plus - minus) - (mean1 - mean2)
    scale = mean1 if excess > 0.0 else (0.5 * mean1 if kind == 3 else mean2)
    return plus - minus, mean1, mean2, excess, excess * excess > quiet * scale


@helper
def _test(
    n: Any,
    m: Any,
    size: int,
    position: int,
    cut: float,
    quiet: float,
    last: bool,
    scratch: Any,
    codes: Indices,
    values: Floats,
    kept: int,
) -> int:
    """Append the significant coefficients of a run of windows, and return the list's new length."""
    rows, places = scratch
    loud, k, up, down, excess, verdict = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]
    for i in range(size):
        loud[i] = (
            _contrast(n, m, i, 0, quiet)[4]
            | _contrast(n, m, i, 1, quiet)[4]
            | _contrast(n, m, i, 2, quiet)[4]
        )
    if last:
        for i in range(size):
            loud[i] = 1.0 if _contrast(n, m, i, 3, quiet)[4] else loud[i]
    count = np.uint64(0)
    for start in range(0, size, 64):
        bits = equal_bits(loud, start, 1.0) & (~np.uint64(0) >> np.uint64(max(start + 64 - size, 0)))
        while bits:
            at = np.uint64(start) + lowest_set_bit(bits)
            bits &= bits - np.uint64(1)
            for kind in range(4):
                difference, mean1, mean2, excess[count], doubtful = _contrast(n, m, at, kind, quiet)
                above = excess[count] > 0.0  # a deficit is the excess of the reversed contrast
                k[count], up[count], down[count] = (
                    (difference, mean1, mean2) if above else (-difference, mean2, mean1)
                )
                places[count] = 4 * (position + np.int64(at)) + kind
                count += np.uint64(doubtful & (last | (kind < 3)))
    decide(k, up, down, np.int64(count), cut, verdict)
    for i in range(np.int64(count)):
        codes[kept], values[kept] = places[i], excess[i]
        kept += int(verdict[i] > 0.0)
    return kept


@inline
def _sign(kind: int, child: int) -> float:
    """With which sign a, b, c or d enters a coefficient."""
    return -1.0 if (0b0000_0110_1010_1100 >> (4 * kind + child)) & 1 else 1.0


@kernel
def _spread(estimate: Floats, s: int, margin: int) -> None:
    """A window gives each of its four parts a quarter, and each part averages its four windows."""
    height, width = estimate.shape
    first = margin - (s - 1)
    size = width - margin - first
    row = np.empty(size + s)
    for y in range(height - margin - 1, first - 1, -1):
        here, below, target, right = (
            estimate[y, first - s :],
            estimate[y - s, first - s :],
            estimate[y, first:],
            row[s:],
        )
        for x in range(size + s):
            row[x] = here[x] + below[x]
        for x in range(size):
            target[x] = (row[x] + right[x]) * 0.0625


@kernel
def _scatter(estimate: Floats, s: int, codes: Indices, values: Floats) -> None:
    flat, width = estimate.reshape(-1), estimate.shape[1]
    for i in range(codes.size):
        for child in range(4):
            at = np.uint64((codes[i] >> 2) + (child >> 1) * s * width + (child & 1) * s)
            flat[at] += _sign(codes[i] & 3, child) * values[i] * 0.0625


@kernel
def _children(cells: Indices, estimate: Floats, codes: Indices, values: Floats) -> Floats:
    out = np.empty(cells.size)
    parent = first = 0
    for i in range(cells.size):
        parent += int(i > 0 and cells[i] >> 2 != cells[i - 1] >> 2)
        while first < codes.size and codes[first] >> 2 < parent:
            first += 1
        total, j = estimate[parent], first
        while j < codes.size and codes[j] >> 2 == parent:
            total += _sign(codes[j] & 3, cells[i] & 3) * values[j]
            j += 1
        out[i] = 0.25 * total
    return out
