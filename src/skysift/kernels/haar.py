"""Poisson Haar thresholding: test the contrasts of four sums, and rebuild a map from those that are kept.

Kept coefficients are few, so a level is a list of the windows that have any. Each has four values of
data - model, 0 where not kept: three contrasts, and the sum of all four, tested at the last level only.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from skysift.kernels.jit import helper, inline, kernel
from skysift.kernels.lanes import equal_bits, lowest_set_bit
from skysift.kernels.pixel_test import log_cut
from skysift.kernels.skellam import decide, quiet_limit
from skysift.kernels.types import Floats, Indices

_RUN = 512  # windows tested at a time


class Level(NamedTuple):
    positions: Indices
    values: Floats
    tally: Indices  # of the windows that the block answers for: those not empty, kept contrasts, kept sums


def analyse_image(
    counts: Floats, model: Floats, levels: int, filled: tuple[int, ...], own: tuple[int, int], alpha: float
) -> list[Level]:
    """Test a block that has a margin of 2^levels - 1. Both arrays are used up.

    Only rows filled[0:2] and columns filled[2:4] hold anything. The block answers for the windows that
    start at or after the row and column `own`.
    """
    positions, values, found = np.empty(counts.size, np.int64), np.empty((counts.size, 4)), []
    for level in range(levels):
        tally, rule = np.zeros(3, np.int64), _rule(alpha, level == levels - 1)
        kept = _image_level(
            counts, model, 2**level, 2**levels - 1, filled, own, rule, positions, values, tally
        )
        found.append(Level(positions[:kept].copy(), values[:kept].copy(), tally))
    return found


def image_shares(found: list[Level], room: Floats, separately: bool) -> Iterator[Floats]:
    """The block's residual, then with `separately` the share of each level and of the smooth sum."""
    margin = 2 ** len(found) - 1
    for chosen in _choices(found, separately):
        room[:-margin, :-margin] = 0
        started = False
        for level, (positions, values) in reversed(list(enumerate(chosen))):
            if started:
                _spread(room, 2**level, margin)
            _scatter(room, 2**level, positions, values)
            started |= bool(positions.size)
        yield room[margin:-margin, margin:-margin]


def analyse_cells(
    cells: Indices, counts: Floats, model: Floats, levels: int, own: tuple[int, int], alpha: float
) -> tuple[list[Level], list[Indices]]:
    """Test sorted NESTED cells, all that their coarsest parents have. Also gives each level's cells.

    The block answers for the parents whose first cell's place is in the range `own`.
    """
    found, tree = [], [cells]
    for level in range(levels):
        tally, rule = np.zeros(3, np.int64), _rule(alpha, level == levels - 1)
        positions, values, parents, counts, model, own = _cell_level(
            tree[-1], counts, model, own, rule, tally
        )
        found.append(Level(positions, values, tally))
        tree.append(parents)
    return found, tree


def cell_shares(found: list[Level], tree: list[Indices], separately: bool) -> Iterator[Floats]:
    for chosen in _choices(found, separately):
        estimate = np.zeros(len(tree[-1]))
        for cells, (positions, values) in reversed(list(zip(tree, chosen, strict=False))):
            estimate = _children(cells, estimate, positions, values)
        yield estimate


def _rule(alpha: float, last: bool) -> tuple[float, float, bool]:
    return log_cut(alpha / 2), quiet_limit(alpha / 2), last


def _choices(found: list[Level], separately: bool) -> Iterator[list[tuple[Indices, Floats]]]:
    yield [level[:2] for level in found]
    nothing, contrasts = (np.empty(0, np.int64), np.empty((0, 4))), np.array([1, 1, 1, 0])
    parts = [(i, contrasts) for i in range(len(found))] + [(len(found) - 1, 1 - contrasts)]
    for only, kinds in parts if separately else ():
        yield [(p, values * kinds) if i == only else nothing for i, (p, values, _) in enumerate(found)]


@kernel
def _image_level(
    counts: Floats,
    model: Floats,
    s: int,
    margin: int,
    filled: Any,
    own: Any,
    rule: Any,
    positions: Indices,
    values: Floats,
    tally: Indices,
) -> int:
    """Replace each value by the sum of the four that lie `s` apart, testing those that reach the block."""
    height, width = counts.shape
    side = 2 * s - 1
    left, right = max(filled[2] - side, 0), min(filled[3], width - side)
    first, last = max(margin - side, left), min(width - margin, right)
    scratch, row, kept = _scratch(), np.empty(width), 0
    for y in range(max(filled[0] - side, 0), min(filled[1], height - side)):
        n_top, n_bottom, m_top, m_bottom = counts[y], counts[y + s], model[y], model[y + s]
        reaches = margin - side <= y < height - margin
        own_from = max(own[1], first) if y >= own[0] else last
        for x in range(first, last if reaches else 0, _RUN):
            n = n_top[x:], n_top[x + s :], n_bottom[x:], n_bottom[x + s :]
            m = m_top[x:], m_top[x + s :], m_bottom[x:], m_bottom[x + s :]
            run = min(_RUN, last - x), y * width + x, own_from - x, _RUN
            kept += _test(n, m, run, rule, scratch, positions[kept:], values[kept:], tally)
        _add_four(n_top[left:], n_bottom[left:], s, right - left, row)
        _add_four(m_top[left:], m_bottom[left:], s, right - left, row)
        if reaches:
            tally[0] += _occupied(n_top[own_from:last], m_top[own_from:last])
    return kept


@helper
def _add_four(top: Floats, bottom: Floats, s: int, size: int, row: Floats) -> None:
    for x in range(size + s):  # through a copy, or the loop could not be vectorised
        row[x] = top[x] + bottom[x]
    right = row[s:]
    for x in range(size):
        top[x] = row[x] + right[x]


@helper
def _occupied(n: Floats, m: Floats) -> int:
    count = 0
    for i in range(n.size):
        count += int(n[i] + m[i] > 0.0)
    return count


@kernel
def _cell_level(cells: Indices, counts: Floats, model: Floats, own: Any, rule: Any, tally: Indices) -> Any:
    total, own_low, own_high = 0, 0, 0
    for i in range(cells.size):
        first_child = int(cells[i] >> 2 != cells[np.uint64(max(i - 1, 0))] >> 2 or i == 0)
        total, own_low, own_high = (
            total + first_child,
            own_low + first_child * (i < own[0]),
            own_high + first_child * (i < own[1]),
        )
    parents, n_sums, m_sums = np.empty(total, np.int64), np.empty(total), np.empty(total)
    positions, values, kept = np.empty(total, np.int64), np.empty((total, 4)), 0
    scratch, n, m = _scratch(), np.empty((4, _RUN)), np.empty((4, _RUN))
    at, end = np.uint64(0), np.uint64(cells.size)
    for start in range(0, total, _RUN):
        size = min(_RUN, total - start)
        n[:], m[:] = 0.0, 0.0
        for p in range(size):
            parent = parents[np.uint64(start + p)] = cells[at] >> 2
            while at < end and cells[at] >> 2 == parent:
                child = np.uint64(cells[at] & 3)
                n[child, p], m[child, p] = counts[at], model[at]
                at += np.uint64(1)
        n_sums[start : start + size] = ((n[0] + n[2]) + (n[1] + n[3]))[:size]
        m_sums[start : start + size] = ((m[0] + m[2]) + (m[1] + m[3]))[:size]
        quads, run = (
            ((n[0], n[1], n[2], n[3]), (m[0], m[1], m[2], m[3])),
            (size, start, own_low - start, own_high - start),
        )
        kept += _test(quads[0], quads[1], run, rule, scratch, positions[kept:], values[kept:], tally)
    tally[0] = _occupied(n_sums[own_low:own_high], m_sums[own_low:own_high])
    return positions[:kept].copy(), values[:kept].copy(), parents, n_sums, m_sums, (own_low, own_high)


@kernel
def _scratch() -> Any:
    return np.ones((17, _RUN + 8)), np.empty(_RUN, np.int64)


@inline
def _halves(parts: Any, i: int, kind: int) -> Any:
    """The two sums whose difference is a coefficient."""
    a, b, c, d = parts[0][i], parts[1][i], parts[2][i], parts[3][i]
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
    (plus, minus), (mean1, mean2) = _halves(n, i, kind), _halves(m, i, kind)
    excess = (plus - minus) - (mean1 - mean2)
    scale = mean1 if excess > 0.0 else (0.5 * mean1 if kind == 3 else mean2)
    return plus - minus, mean1, mean2, excess, excess * excess > quiet * scale


@helper
def _test(
    n: Any, m: Any, run: Any, rule: Any, scratch: Any, positions: Indices, values: Floats, tally: Indices
) -> int:
    """List the windows of a run that keep a coefficient, and return how many.

    `run` is its length, its first position, and the range of it that the block answers for.
    """
    (size, position, own_low, own_high), (_, quiet, last), (rows, places) = run, rule, scratch
    loud = rows[0]
    for i in range(size):
        loud[i] = (
            _contrast(n, m, i, 0, quiet)[4]
            | _contrast(n, m, i, 1, quiet)[4]
            | _contrast(n, m, i, 2, quiet)[4]
        )
    for i in range(size if last else 0):
        loud[i] = 1.0 if _contrast(n, m, i, 3, quiet)[4] else loud[i]

    # The few that could be significant are packed together, so that their bounds vectorise.
    some_n, some_m, count = (
        (rows[1], rows[2], rows[3], rows[4]),
        (rows[5], rows[6], rows[7], rows[8]),
        np.uint64(0),
    )
    for start in range(0, size, 64):
        bits = equal_bits(loud, start, 1.0) & (~np.uint64(0) >> np.uint64(max(start + 64 - size, 0)))
        while bits:
            at = places[count] = np.uint64(start) + lowest_set_bit(bits)
            some_n[0][count], some_n[1][count], some_n[2][count], some_n[3][count] = (
                n[0][at],
                n[1][at],
                n[2][at],
                n[3][at],
            )
            some_m[0][count], some_m[1][count], some_m[2][count], some_m[3][count] = (
                m[0][at],
                m[1][at],
                m[2][at],
                m[3][at],
            )
            count += np.uint64(1)
            bits &= bits - np.uint64(1)
    packed = np.int64(count)
    if not packed:
        return 0
    _keep(some_n, some_m, packed, 0, rule, rows)
    _keep(some_n, some_m, packed, 1, rule, rows)
    _keep(some_n, some_m, packed, 2, rule, rows)
    _keep(some_n, some_m, packed if last else 0, 3, rule, rows)

    kept, contrasts, sums = np.uint64(0), 0, 0
    for i in range(packed):
        h, v, d, whole = rows[13, i], rows[14, i], rows[15, i], rows[16, i] if last else 0.0
        positions[kept], values[kept, 0], values[kept, 1], values[kept, 2], values[kept, 3] = (
            position + places[i],
            h,
            v,
            d,
            whole,
        )
        some, owned = (
            int(h != 0.0) + int(v != 0.0) + int(d != 0.0),
            (own_low <= places[i]) & (places[i] < own_high),
        )
        contrasts, sums = contrasts + some * owned, sums + int(whole != 0.0) * owned
        kept += np.uint64((some > 0) | (whole != 0.0))
    tally[1] += contrasts
    tally[2] += sums
    return int(np.int64(kept))


@inline
def _keep(n: Any, m: Any, size: int, kind: int, rule: Any, rows: Floats) -> None:
    """Fill row 13 + kind with data - model where that coefficient is significant, and else 0."""
    k, up, down, verdict, out = rows[9], rows[10], rows[11], rows[12], rows[13 + kind]
    for i in range(size):
        difference, mean1, mean2, excess, doubtful = _contrast(n, m, i, kind, rule[1])
        out[i], verdict[i] = excess, -1.0 if doubtful else 0.0
        k[i] = difference if excess > 0.0 else -difference  # a deficit is the reversed contrast's excess
        up[i], down[i] = mean1 if excess > 0.0 else mean2, mean2 if excess > 0.0 else mean1
    decide(k, up, down, size, rule[0], verdict)
    for i in range(size):
        out[i] *= verdict[i]


@inline
def _parts(values: Floats, i: int) -> Any:
    """What a window's coefficients add to its parts a, b, c and d, times 4."""
    h, v, d, whole = values[i, 0], values[i, 1], values[i, 2], values[i, 3]
    return (whole + h) + (v + d), (whole + h) - (v + d), (whole - h) + (v - d), (whole - h) - (v - d)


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
def _scatter(estimate: Floats, s: int, positions: Indices, values: Floats) -> None:
    flat, down = estimate.reshape(-1), s * estimate.shape[1]
    for i in range(positions.size):
        a, b, c, d = _parts(values, i)
        flat[np.uint64(positions[i])] += a * 0.0625
        flat[np.uint64(positions[i] + s)] += b * 0.0625
        flat[np.uint64(positions[i] + down)] += c * 0.0625
        flat[np.uint64(positions[i] + down + s)] += d * 0.0625


@kernel
def _children(cells: Indices, estimate: Floats, positions: Indices, values: Floats) -> Floats:
    out = np.empty(cells.size)
    parent = listed = 0
    for i in range(cells.size):
        parent += int(i > 0 and cells[i] >> 2 != cells[i - 1] >> 2)
        listed += int(listed < positions.size and positions[listed] < parent)
        has_own = listed < positions.size and positions[listed] == parent
        out[i] = 0.25 * (estimate[parent] + (_parts(values, listed)[cells[i] & 3] if has_own else 0.0))
    return out
