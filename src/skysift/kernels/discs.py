"""Sums over a disc around every pixel, for pixels in rows and for points on the sphere.

Nothing is ever subtracted, so a faint model keeps its digits beside a bright one, and 0 stays 0.
"""

from typing import Any, NamedTuple

import numpy as np

from skysift.kernels.jit import helper, inline, kernel
from skysift.kernels.leaf_pairs import LEAF, add_within
from skysift.kernels.types import Floats, Indices

NOWHERE = 1e3  # the coordinates of a point that is not on the sky


@kernel
def row_sums(
    values: Floats, low: Indices, high: Indices, top: int, left: int, wraps: bool, out: Floats
) -> None:
    """Add to out[t, x] the values from column left + x + low[t, j] to left + x + high[t, j] of each row j.

    Those rows are centred on top + t. Past its ends a row is 0, or with `wraps` starts again. Each row
    of values is summed once, into ever wider runs.
    """
    height, width = out.shape
    reach, room = low.shape[1] // 2, width + max(high.max() - low.min(), 0)
    run, spare, entries = np.empty(room), np.empty(room), np.empty((3, 2 * reach + 1), np.int64)
    users, starts, lengths = entries[0], entries[1], entries[2]
    for source in range(max(top - reach, 0), min(top + height + reach, values.shape[0])):
        count, first, last, end = 0, 1 << 62, -(1 << 62), -(1 << 62)
        for t in range(max(source - top - reach, 0), min(source - top + reach + 1, height)):
            j = source - top - t + reach
            if high[t, j] >= low[t, j]:
                start, length = left + low[t, j], high[t, j] - low[t, j] + 1
                users[count], starts[count], lengths[count] = t, start, length
                first, last, end = min(first, start), max(last, start), max(end, start + length)
                count += 1
        if not count or not values[source].any():
            continue
        if first >= 0 and end + width - 1 <= values.shape[1]:
            line = values[source, first:]
        else:
            line = spare[: end + width - 1 - first]
            _continued(values[source], first, wraps, line)
        run[: last + width - first] = 0.0
        length = 0
        for i in np.argsort(lengths[:count]):
            _extend(run[: min(last, end - lengths[i]) + width - first], line, length, lengths[i])
            length = lengths[i]
            _extend(out[users[i]], run[starts[i] - first :], 0, 1)


@helper
def _continued(row: Floats, start: int, wraps: bool, out: Floats) -> None:
    """Fill `out` with the row from `start`, which like its end may lie beyond the row."""
    for turn in range(start // row.size, (start + out.size - 1) // row.size + 1):
        low, high = max(start, turn * row.size), min(start + out.size, (turn + 1) * row.size)
        target, source = out[low - start : high - start], row[low - turn * row.size :]
        for x in range(target.size):
            target[x] = source[x] if wraps or turn == 0 else 0.0


@helper
def _extend(run: Floats, row: Floats, start: int, stop: int) -> None:
    """Add row[x + k] to run[x] for each k in turn. The order is fixed, so blocks agree to the last bit."""
    for k in range(start, stop - 3, 4):
        a, b, c, d = row[k:], row[k + 1 :], row[k + 2 :], row[k + 3 :]
        for x in range(run.size):
            run[x] = run[x] + a[x] + b[x] + c[x] + d[x]
    for k in range(stop - (stop - start) % 4, stop):
        a = row[k:]
        for x in range(run.size):
            run[x] += a[x]


class Tree(NamedTuple):
    """Balls around runs of 16, 64, 256… points that come in an order that keeps neighbours together."""

    points: Floats  # x, y, z by point
    balls: Floats  # x, y, z and radius by node; negative if empty. The leaves come first and the root last.
    children: Indices  # by node, the range of its children


def build_tree(points: Floats) -> Tree:
    spans, start, count = [np.zeros((points.shape[1] // LEAF, 2), np.int64)], 0, points.shape[1] // LEAF
    while count > 1:
        firsts = np.arange(start, start + count, 4)
        spans.append(np.stack([firsts, np.minimum(firsts + 4, start + count)], axis=1))
        start, count = start + count, len(firsts)
    children = np.concatenate(spans)
    return Tree(points, _balls(points, children), children)


@kernel
def _balls(points: Floats, children: Indices) -> Floats:
    balls, members = np.zeros((len(children), 4)), np.zeros((LEAF, 4))
    for node in range(len(children)):
        count = 0
        for child in range(children[node, 0], children[node, 1]):
            members[count] = balls[child]
            count += int(balls[child, 3] >= 0.0)
        for i in range(node * LEAF, min((node + 1) * LEAF, points.shape[1])):
            members[count, 0], members[count, 1], members[count, 2], members[count, 3] = (
                points[0, i],
                points[1, i],
                points[2, i],
                0.0,
            )
            count += int(points[0, i] != NOWHERE)
        balls[node, 3] = -1.0
        for axis in range(3):
            for i in range(count):
                balls[node, axis] += members[i, axis] / count
        for i in range(count):
            balls[node, 3] = max(
                balls[node, 3], (_apart(members, i, balls, node) + members[i, 3]) * (1 + 1e-9) + 1e-15
            )
    return balls


@inline
def _apart(these: Floats, i: int, those: Floats, j: int) -> float:
    return np.sqrt(
        (these[i, 0] - those[j, 0]) ** 2 + (these[i, 1] - those[j, 1]) ** 2 + (these[i, 2] - those[j, 2]) ** 2
    )


@kernel
def search_room(tree: Any) -> tuple[Indices, Indices]:
    """The queue and the list that `search` fills."""
    return np.empty(len(tree[1]) + 4, np.int64), np.empty(len(tree[1]) + 1, np.int64)


@helper
def search(tree: Any, leaf: int, chord: float, whole: bool, queue: Indices, found: Indices) -> int:
    """List the leaves with points that may be within `chord` of this leaf's.

    With `whole`, a node that is within it for all of them is listed as ~node instead. Both lists
    are always written to, and grow only where they should, since no branch here could be foreseen.
    """
    _, balls, children = tree
    queue[0], head, tail, count = len(balls) - 1, np.uint64(0), np.uint64(balls[leaf, 3] >= 0.0), np.uint64(0)
    while head < tail:
        node = np.uint64(queue[head])
        head += np.uint64(1)
        distance, slack = _apart(balls, node, balls, leaf), balls[node, 3] + balls[leaf, 3]
        near = (balls[node, 3] >= 0.0) & (distance - slack <= chord)
        inside, first, stop = whole & (distance + slack <= chord), children[node, 0], children[node, 1]
        found[count] = np.int64(node) ^ -np.int64(inside)
        count += np.uint64(near & (inside | (stop == 0)))
        for child in range(4):
            queue[tail + np.uint64(child)] = first + child
        tail += np.uint64((stop - first) * np.int64(near & (not inside)))
    return int(np.int64(count))


@kernel
def point_sums(tree: Any, first: Floats, second: Floats, leaves: Indices, chord: float) -> Floats:
    """For each point of these leaves, the sums of two arrays over the points within `chord` of it."""
    points, balls, children = tree
    totals = np.zeros((len(balls), 2))
    for node in range(len(balls)):
        for i in range(node * LEAF, min((node + 1) * LEAF, first.size)):
            totals[node, 0] += first[i]
            totals[node, 1] += second[i]
        for child in range(children[node, 0], children[node, 1]):
            totals[node, 0] += totals[child, 0]
            totals[node, 1] += totals[child, 1]
    out, (queue, found) = np.zeros((2, leaves.size * LEAF)), search_room(tree)
    rows, sums = (points[0], points[1], points[2], first, second), (out[0], out[1])
    for number in range(leaves.size):
        rim, common_first, common_second = np.uint64(0), 0.0, 0.0
        for listed in found[: search(tree, leaves[number], chord, True, queue, found)]:
            at, whole = np.uint64(max(listed, ~listed)), np.float64(listed < 0)
            common_first += whole * totals[at, 0]
            common_second += whole * totals[at, 1]
            found[rim] = listed
            rim += np.uint64((listed >= 0) & (totals[at, 0] + totals[at, 1] > 0.0))
        for node in found[: np.int64(rim)]:
            add_within(rows, leaves[number] * LEAF, node * LEAF, chord * chord, sums, number * LEAF)
        for k in range(number * LEAF, (number + 1) * LEAF):
            out[0, k] += common_first
            out[1, k] += common_second
    return out
