"""Weighted sums over any axes of an array of any type and layout, in one trip through memory.

The innermost axes are cut into tiles. A tile is added up element by element over all the outer
summed axes, which vectorises however short the innermost axis is, and only then folded into place.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from skysift.kernels.jit import helper, kernel, summing

Floats = NDArray[np.float64]

_TILE = 2048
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
def _accumulate(values: NDArray[Any], weight: Floats, tile: Floats, least: float, whole: bool) -> int:
    bad = 0
    for i in range(tile.size):
        value, used = np.float64(values[i]), weight[i] > 0.0
        tile[i] += value * weight[i] if used & (value > 0.0) else 0.0
        bad |= int(used & ((value < least) | (value == np.inf) | (whole & (value > np.floor(value)))))
    return bad


@helper
def _add_tile(source: Any, start: int, weight: Floats, tile: Floats) -> int:
    raw, code, least, whole = source
    if code == 0:
        return _accumulate(raw.view(np.float64)[start:], weight, tile, least, whole)
    if code == 1:
        return _accumulate(raw.view(np.float32)[start:], weight, tile, least, whole)
    if code == 2:
        return _accumulate(raw.view(np.int64)[start:], weight, tile, least, whole)
    if code == 3:
        return _accumulate(raw.view(np.int32)[start:], weight, tile, least, whole)
    if code == 4:
        return _accumulate(raw.view(np.int16)[start:], weight, tile, least, whole)
    return _accumulate(raw[start:], weight, tile, least, whole)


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
    """Move a tile's sums to their places, and leave it empty."""
    if row.size == 1:
        _add_run(tile, out, rows.out)
    else:
        for i in range(tile.size // row.size):
            _add_run(tile[i * row.size : (i + 1) * row.size], out[i * rows.out :], row.out)
    for i in range(tile.size):
        tile[i] = 0.0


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
    bad = 0
    for place in range(_count(kept)):
        values_at, weight_at, out_at = _offsets(kept, place)
        for first in range(0, rows.size, rows_a_tile):
            part = tile[: min(rows_a_tile, rows.size - first) * row.size]
            for term in range(_count(summed)):
                start, at, _ = _offsets(summed, term)
                start += values_at + first * row.size
                at += weight_at + first * rows.weight
                if not row.weight and level[0] != weight[at]:  # one weight for the whole tile
                    for i in range(level.size):
                        level[i] = weight[at]
                bad |= _add_tile(source, start, weight[at:] if row.weight else level, part)
            if rows.out:
                _fold(part, out[out_at + first * rows.out :], rows, row)
        if not rows.out:
            _fold(tile, out[out_at:], rows, row)
    return not bad
