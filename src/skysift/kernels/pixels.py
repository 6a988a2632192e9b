"""Counts and model of any numeric type, checked and masked one cache-sized tile at a time.

Arrays reach the kernels as bytes with a type code, so one compiled kernel serves every dtype
and no converted copy of a block is made.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.jit import helper, inline, kernel, summing
from skysift.kernels.lanes import prefetch
from skysift.kernels.types import Floats

TILE = 1024
_GROUP = 128
MODEL_NOISE = -1e-4  # a model between this and 0 is interpolation noise
_TYPES = [np.dtype(name) for name in ("f4", "f8", "i4", "i8", "i2", "u1", "u2")]


class ByteColumn(NamedTuple):
    """A flat array as bytes, with the position of its dtype in `_TYPES`."""

    raw: NDArray[np.uint8]
    code: int
    width: int


class BadPixel(Exception):
    """An unmasked pixel holds an impossible value. The layer that knows where it lies reports it."""

    def __init__(self, variable: str, index: tuple[int, ...], value: float) -> None:
        super().__init__(variable, index, value)
        self.variable, self.index, self.value = variable, index, value


class ModelSigma(NamedTuple):
    """The model's 1σ error: a map in counts and a share of the model, which add in quadrature."""

    values: NDArray[Any] | None
    share: float = 0.0

    def in_counts(self, model: NDArray[Any]) -> Floats:
        """Both together, with 0 for a blank."""
        own = 0.0 if self.values is None else np.fmax(self.values, 0, dtype=np.float64)
        return np.sqrt(own**2 + (self.share * np.asarray(model, np.float64)) ** 2)


class Pixels(NamedTuple):
    """Unchecked counts and model of one shape. NaN in either, or false in `use`, is masked."""

    counts: NDArray[Any]
    model: NDArray[Any]
    use: NDArray[np.bool_] | None = None

    def run(self, function: Any, *args: Any) -> None:
        """Call a kernel that loads these pixels and returns the first bad one, or -1."""
        use = np.empty(0, np.uint8) if self.use is None else self.use.view(np.uint8)
        flat = function((_column(self.counts), _column(self.model), _column(use).raw), *args)
        if flat >= 0:
            index = tuple(int(i) for i in np.unravel_index(flat, self.counts.shape))
            count = float(self.counts[index])
            if count >= 0 and count.is_integer():
                raise BadPixel("model", index, float(self.model[index]))
            raise BadPixel("counts", index, count)

    def run_uncertain(self, function: Any, sigma: ModelSigma, *args: Any) -> None:
        """The same for a kernel that also loads the model's uncertainty."""
        values = np.empty(0) if sigma.values is None else sigma.values
        try:
            self.run(function, (_column(values), float(sigma.share)), *args)
        except BadPixel as bad:
            if bad.variable == "model" and MODEL_NOISE <= bad.value < np.inf:
                raise BadPixel("uncertainty", bad.index, float(values[bad.index])) from None
            raise

    def cleaned(self) -> tuple[Floats, Floats, NDArray[np.bool_]]:
        """Checked float64 counts and model, 0 where masked, and true for the unmasked pixels."""
        shape = self.counts.shape
        counts, model, used = np.zeros(shape), np.zeros(shape), np.zeros(shape, np.bool_)
        self.add_to(counts, model, used)
        return counts, model, used

    def place(self, window: "Pixels", target: tuple[slice, ...]) -> None:
        """Store the cleaned pixels in a part of contiguous float64 arrays. Its last axis must run forward."""
        shape = window.counts.shape
        starts = np.arange(0, window.counts.size, shape[-1]).reshape(shape[:-1])[target[:-1]] + (
            target[-1].start or 0
        )
        flat = (np.asarray(array).reshape(-1) for array in window)
        self.run(_place, np.ravel(starts), self.counts.shape[-1], *flat)

    def totals(self) -> tuple[float, float]:
        """Check the pixels, and sum the counts and the model of those that are not masked."""
        sums = np.zeros(2)
        self.run(_total, self.counts.size, sums)
        return float(sums[0]), float(sums[1])

    def add_to(self, counts: Floats, model: Floats, used: NDArray[np.bool_]) -> None:
        """Add the unmasked pixels to contiguous sums that lack their leading axes."""
        if self.counts.size:
            self.run(_add, self.counts.size, counts.reshape(-1), model.reshape(-1), used.reshape(-1))


def _column(array: NDArray[Any]) -> ByteColumn:
    dtype = array.dtype.newbyteorder("=")
    dtype = dtype if dtype in _TYPES else np.dtype(np.float64)
    raw = np.require(array, dtype, ["C", "A"]).reshape(-1).view(np.uint8)
    raw.flags.writeable = False  # numba would compile again for a writable one
    return ByteColumn(raw, _TYPES.index(dtype), dtype.itemsize)


@helper
def _convert(values: NDArray[Any], start: int, size: int, out: Floats) -> None:
    for i in range(size):
        out[i] = values[np.uint64(start + i)]


@helper
def _load(column: ByteColumn, start: int, size: int, out: Floats) -> None:
    raw, code, _ = column
    if code == 0:
        _convert(raw.view(np.float32), start, size, out)
    elif code == 1:
        _convert(raw.view(np.float64), start, size, out)
    elif code == 2:
        _convert(raw.view(np.int32), start, size, out)
    elif code == 3:
        _convert(raw.view(np.int64), start, size, out)
    elif code == 4:
        _convert(raw.view(np.int16), start, size, out)
    elif code == 5:
        _convert(raw, start, size, out)
    else:
        _convert(raw.view(np.uint16), start, size, out)


@inline
def _fetch(column: ByteColumn, start: int) -> None:
    for line in range(0, _GROUP * column.width, 64):
        prefetch(column.raw, start * column.width + line)


@inline
def _is_count(value: float) -> bool:
    return (value >= 0.0) & (value - np.floor(value) == 0.0)  # inf - inf is NaN


@helper
def load_tile(pixels: Any, start: int, size: int, n: Floats, mean: Floats) -> int:
    """Fill `n` and `mean`, with 0 and NaN where masked. Return the first bad pixel, or -1."""
    counts, model, use = pixels
    _load(counts, start, size, n)
    _load(model, start, size, mean)
    if use.size:
        for i in range(size):
            mean[i] = mean[i] if use[np.uint64(start + i)] else np.nan
    odd = 0
    for group in range(0, size, _GROUP):
        # Asked for a little at a time, the next tile arrives while this one is computed.
        _fetch(counts, start + TILE + group)
        _fetch(model, start + TILE + group)
        for i in range(group, min(group + _GROUP, size)):
            count, expected = n[np.uint64(i)], mean[np.uint64(i)]
            odd |= int(not (_is_count(count) & (expected >= 0.0) & (expected < np.inf)))
    if not odd:  # most tiles have nothing to mask or refuse
        return -1
    first_bad = size
    for i in range(size):
        count, expected = n[i], mean[i]
        masked = (count != count) | (expected != expected)
        fine = masked | (_is_count(count) & (expected >= MODEL_NOISE) & (expected < np.inf))
        first_bad = min(first_bad, size if fine else i)
        n[i] = 0.0 if masked else count
        mean[i] = np.nan if masked else (expected if expected > 0.0 else 0.0)
    return start + first_bad if first_bad < size else -1


@helper
def load_uncertain_tile(
    pixels: Any, uncertainty: Any, start: int, size: int, n: Floats, mean: Floats, sigma: Floats
) -> int:
    """The same, and fill `sigma`. NaN in it masks the pixel."""
    column, share = uncertainty
    bad = load_tile(pixels, start, size, n, mean)
    if bad >= 0 or not column.raw.size:
        for i in range(size):
            sigma[i] = share * mean[i]
        return bad
    _load(column, start, size, sigma)
    odd = 0
    for group in range(0, size, _GROUP):
        _fetch(column, start + TILE + group)
        for i in range(group, min(group + _GROUP, size)):
            odd |= int(not ((sigma[np.uint64(i)] >= 0.0) & (sigma[np.uint64(i)] < np.inf)))
    for i in range(size if odd else 0):
        masked = (sigma[i] != sigma[i]) | (mean[i] != mean[i])
        if not (masked | ((sigma[i] >= MODEL_NOISE) & (sigma[i] < np.inf))):
            return start + i
        n[i], mean[i], sigma[i] = 0.0 if masked else n[i], np.nan if masked else mean[i], max(sigma[i], 0.0)
    if share:
        for i in range(size):
            sigma[i] = np.sqrt(sigma[i] ** 2 + (share * mean[i]) ** 2)
    return -1


@kernel
def _add(pixels: Any, total: int, counts: Floats, model: Floats, used: NDArray[np.bool_]) -> int:
    n, mean = np.empty(TILE), np.empty(TILE)
    for start in range(0, counts.size, TILE):
        size = min(TILE, counts.size - start)
        for plane in range(0, total, counts.size):
            bad = load_tile(pixels, plane + start, size, n, mean)
            if bad >= 0:
                return bad
            for i in range(size):
                at = np.uint64(start + i)
                unmasked = mean[i] == mean[i]
                counts[at] += n[i]
                model[at] += mean[i] if unmasked else 0.0
                used[at] |= unmasked
    return -1


@kernel
def _total(pixels: Any, total: int, sums: Floats) -> int:
    n, mean = np.empty(TILE), np.empty(TILE)
    for start in range(0, total, TILE):
        size = min(TILE, total - start)
        bad = load_tile(pixels, start, size, n, mean)
        if bad >= 0:
            return bad
        sums[0] += nansum(n, size)
        sums[1] += nansum(mean, size)
    return -1


@summing
def nansum(values: Floats, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += values[i] if values[i] == values[i] else 0.0
    return total


@kernel
def _place(
    pixels: Any, starts: Any, width: int, counts: Floats, model: Floats, used: NDArray[np.bool_]
) -> int:
    for row in range(starts.size):
        for column in range(0, width, TILE):
            at, size = starts[row] + column, min(TILE, width - column)
            mean, unmasked = model[at : at + size], used[at : at + size]
            bad = load_tile(pixels, row * width + column, size, counts[at : at + size], mean)
            if bad >= 0:
                return bad
            for i in range(size):
                unmasked[i] = mean[i] == mean[i]
                mean[i] = mean[i] if mean[i] == mean[i] else 0.0
    return -1
