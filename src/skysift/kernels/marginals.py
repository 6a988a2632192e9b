"""Weighted sums over any axes of an array of any type and layout, in one trip through memory.

The innermost axes are cut into tiles. A tile is added up element by element over all the outer
summed axes, which vectorises however short the innermost axis is, and only then folded into place.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from skysift.kernels.jit import helper, kernel, summing
from skysift.kernels.lanes import fma, prefetch
from skysift.kernels.types import Floats

_TILE = 1024
_GROUP = 64  # values between requests for those of the next tile
_FEW = 32
_SHORT = 256  # an innermost axis below this shares its tiles with the next axis
_TYPES = [np.dtype(name) for name in ("f8", "f4", "i8", "i4", "i2", "u1")]
_SAFE_SUM = 1e-280  # above this, terms that underflowed cannot matter


class _Axis(NamedTuple):
    """A length, and the step in elements that it takes in each array."""

    size: int
    values: int
    weight: int
    out: int


def add_weighted(
    values: NDArray[Any], weight: NDArray[Any], out: Floats, least: float = 0.0, whole: bool = False
) -> bool:
    """Add values × weight to `out`, summed over the axes where `out` has length 1.

    All three have the same axes, and `weight` broadcasts. Only positive values with positive
    weights add, so NaN is masked. Return false if a value with a positive weight is infinite,
    below `least`, or fractional when it should be `whole`.
    """
    values, weight, out = _in_memory_order(values, weight, out)
    *outer, rows, row = _axes(values, weight, out)
    rows_a_tile = min(_TILE // row.size, rows.size)
    weight = weight.reshape([axis.size if axis.weight else 1 for axis in (*outer, rows, row)])
    if rows.weight or row.weight:
        # Spelt out over a tile, the weights are as contiguous as the values.
        shape = (*weight.shape[:-2], rows.size if rows.weight else rows_a_tile, row.size)
        weight = np.ascontiguousarray(np.broadcast_to(weight, shape))
        outer = [axis._replace(weight=step) for axis, step in zip(outer, _steps(weight), strict=False)]
        rows, row = rows._replace(weight=row.size if rows.weight else 0), row._replace(weight=1)
    kept, summed = (
        np.array([axis for axis in outer if bool(axis.out) == wanted], np.int64).reshape(-1, 4)
        for wanted in (True, False)
    )
    source = (_flat(values, False).view(np.uint8), _TYPES.index(values.dtype), float(least), whole)
    return _add(source, _flat(weight, False), _flat(out, True), kept, summed, rows, row, rows_a_tile)


def add_logs(logs: Floats, out: Floats) -> None:
    """As `add_weighted`, where both hold logarithms. `logs` has no NaN or +inf."""
    one = np.ones((1,) * logs.ndim)

    def sums_below(peak: Any) -> Floats:
        sums = np.zeros(out.shape)
        add_weighted(np.exp(logs - peak), one, sums)
        return sums

    if logs.shape != out.shape:
        # One shift usually serves every sum. NumPy is slow to find a shift for each.
        lowest = np.finfo(np.float64).min
        peak = logs.max(initial=lowest)
        if (sums := sums_below(peak)).min() < _SAFE_SUM:
            axes = tuple(axis for axis, size in enumerate(out.shape) if size == 1)
            sums = sums_below(peak := logs.max(axes, keepdims=True, initial=lowest))
        with np.errstate(divide="ignore"):
            logs = np.log(sums) + peak
    np.logaddexp(out, logs, out=out)


def _in_memory_order(values: NDArray[Any], weight: NDArray[Any], out: Floats) -> tuple[Any, Floats, Floats]:
    """The arrays with the fastest axis of `values` last. It is copied only if the kernel cannot read it."""
    order = sorted(
        range(values.ndim), key=lambda i: (values.shape[i] > 1, -(abs(values.strides[i]) or np.inf))
    )
    values, weight, out = (array.transpose(order)[None] for array in (values, weight, out))
    steps = _steps(values)
    if values.dtype not in _TYPES:
        values = np.ascontiguousarray(values, np.float64)
    elif not values.flags.aligned or min(steps) < 0 or steps[-1] != 1:
        values = values.copy()
    return values, np.require(weight, np.float64, ["C", "A"]), out


def _axes(values: NDArray[Any], weight: Floats, out: Floats) -> list[_Axis]:
    """As few axes as describe the arrays. The last two are contiguous in `values`, and the last is short."""
    axes: list[_Axis] = []
    for axis in map(_Axis, values.shape, _steps(values), _steps(weight), _steps(out)):
        if axes and axes[-1][1:] == tuple(step * axis.size for step in axis[1:]):
            axes[-1] = axis._replace(size=axes[-1].size * axis.size)
        elif axis.size > 1:
            axes.append(axis)
    if len(axes) > 1 and axes[-2].values == axes[-1].size < _SHORT:
        return axes
    single = _Axis(1, 0, 0, 0)
    return [*(axes or [single]), single]


def _steps(array: NDArray[Any]) -> list[int]:
    return [
        stride // array.itemsize if size > 1 else 0
        for size, stride in zip(array.shape, array.strides, strict=True)
    ]


def _flat(array: NDArray[Any], writeable: bool) -> NDArray[Any]:
    """The memory from an array's first element to its last."""
    span = 1 + sum((size - 1) * step for size, step in zip(array.shape, _steps(array), strict=True))
    return as_strided(array, (span,), (array.itemsize,), writeable=writeable)


@helper
def _offsets(axes: NDArray[np.int64], number: int) -> tuple[int, int, int]:
    """Where the `number`th combination of some axes starts, in the values, the weights and the sums."""
    in_values = in_weight = in_out = 0
    for i in range(len(axes) - 1, -1, -1):
        number, index = divmod(number, axes[i, 0])
        in_values += index * axes[i, 1]
        in_weight += index * axes[i, 2]
        in_out += index * axes[i, 3]
    return in_values, in_weight, in_out


@helper
def _accumulate(
    values: NDArray[Any], span: Any, weight: Floats, tile: Floats, least: float, whole: bool
) -> int:
    start, following, careful = span
    here, bad = values[start:], 0
    if careful:
        for i in range(tile.size):
            value, used = np.float64(here[i]), weight[i] > 0.0
            tile[i] += value * weight[i] if used & (value > 0.0) else 0.0
            bad |= int(used & ((value < least) | (value == np.inf) | (whole & (value > np.floor(value)))))
        return bad
    # Only the sign bits are watched: NaN and infinity show in the sums.
    signs = np.int64(0)
    for group in range(0, tile.size - _GROUP + 1, _GROUP):
        for line in range(0, _GROUP, 64 // values.itemsize):
            prefetch(values, following + group + line)
        some, weights, sums = here[group:], weight[group:], tile[group:]
        for i in range(_GROUP):
            signs |= np.float64(some[i]).view(np.int64)
            sums[i] = fma(np.float64(some[i]), weights[i], sums[i])
    done = tile.size // _GROUP * _GROUP
    some, weights, sums = here[done:], weight[done:], tile[done:]
    for i in range(sums.size):
        signs |= np.float64(some[i]).view(np.int64)
        sums[i] = fma(np.float64(some[i]), weights[i], sums[i])
    return int(signs < 0)


@helper
def _add_tile(source: Any, span: Any, weight: Floats, tile: Floats) -> int:
    """`span` is where the tile starts, where the next will, and whether to mask and check each value."""
    raw, code, least, whole = source
    if code == 0:
        return _accumulate(raw.view(np.float64), span, weight, tile, least, whole)
    if code == 1:
        return _accumulate(raw.view(np.float32), span, weight, tile, least, whole)
    if code == 2:
        return _accumulate(raw.view(np.int64), span, weight, tile, least, whole)
    if code == 3:
        return _accumulate(raw.view(np.int32), span, weight, tile, least, whole)
    if code == 4:
        return _accumulate(raw.view(np.int16), span, weight, tile, least, whole)
    return _accumulate(raw, span, weight, tile, least, whole)


@summing
def _add_run(run: Floats, out: Floats, step: int) -> None:
    if step == 0:
        total = 0.0
        for i in range(run.size):
            total += run[i]
        out[0] += total
    elif step == 1:
        for i in range(run.size):
            out[i] += run[i]
    else:
        for i in range(run.size):
            out[np.uint64(i * step)] += run[i]


@helper
def _fold(tile: Floats, out: Floats, rows: _Axis, row: _Axis) -> None:
    """Add a tile's sums to their places."""
    count = tile.size // row.size
    if row.size == 1:
        _add_run(tile, out, rows.out)
    elif row.size < _FEW and not row.out:  # a vector loop would be all set-up
        for i in range(count):
            total = 0.0
            for j in range(i * row.size, (i + 1) * row.size):
                total += tile[np.uint64(j)]
            out[np.uint64(i * rows.out)] += total
    else:
        for i in range(count):
            _add_run(tile[i * row.size : (i + 1) * row.size], out[i * rows.out :], row.out)


@helper
def _count(axes: NDArray[np.int64]) -> int:
    count = 1
    for i in range(len(axes)):
        count *= axes[i, 0]
    return count


@kernel
def _add(
    source: Any,
    weight: Floats,
    out: Floats,
    kept: NDArray[np.int64],
    summed: NDArray[np.int64],
    rows: _Axis,
    row: _Axis,
    rows_a_tile: int,
) -> bool:
    tile, level = np.zeros(rows_a_tile * row.size), np.zeros(rows_a_tile * row.size)
    # Most data have nothing to mask or refuse. The first tile that does is summed again, with care.
    careful, bad, terms = source[3] and source[1] < 2, 0, _count(summed)
    for place in range(_count(kept)):
        values_at, weight_at, out_at = _offsets(kept, place)
        # Where the rows are summed too, all their tiles add into one.
        for low in range(0, rows.size, rows_a_tile if rows.out else rows.size):
            high = min(low + rows_a_tile, rows.size) if rows.out else rows.size
            sums = tile[: min(rows_a_tile, high - low) * row.size]
            while True:
                for i in range(sums.size):
                    sums[i] = 0.0
                odd, following = 0, _offsets(summed, 0)
                for term in range(terms):
                    offsets, following = following, _offsets(summed, term + 1 if term + 1 < terms else 0)
                    for first in range(low, high, rows_a_tile):
                        part = sums[: min(rows_a_tile, high - first) * row.size]
                        start, at = (
                            offsets[0] + values_at + first * row.size,
                            offsets[1] + weight_at + first * rows.weight,
                        )
                        if not row.weight and level[0] != weight[at]:  # one weight for the whole tile
                            for i in range(level.size):
                                level[i] = weight[at]
                        jumps = first + rows_a_tile >= high and term + 1 < terms
                        span = (
                            start,
                            following[0] + values_at + low * row.size if jumps else start + part.size,
                            careful,
                        )
                        odd |= _add_tile(source, span, weight[at:] if row.weight else level, part)
                if careful or not (odd or _any_not_finite(sums)):
                    break
                careful = True
            bad |= odd
            _fold(sums, out[out_at + low * rows.out :], rows, row)
    return not bad


@helper
def _any_not_finite(values: Floats) -> bool:
    found = 0
    for i in range(values.size):
        found |= int(not values[i] < np.inf)
    return found != 0
