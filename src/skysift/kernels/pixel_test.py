"""The pixel test in one trip through memory: check, tail, both maps and the tallies."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.jit import kernel, summing
from skysift.kernels.negative_binomial import uncertain_scratch, uncertain_tails
from skysift.kernels.pixels import TILE, ModelSigma, Pixels, load_tile, load_uncertain_tile
from skysift.kernels.poisson import signed_tails, tail_scratch
from skysift.kernels.types import Floats

TALLIES = ("tested", "excess", "deficit", "unmodelled", "counts_total", "model_total")
_PER_DECADE = 1.0 / math.log(10.0)


@functools.lru_cache(maxsize=64)
def log_cut(level: float) -> float:
    """The c for which ln p < c says just what exp(ln p) < level says, to the last bit."""
    low, high = -746.0, 0.0
    while (middle := (low + high) / 2) not in (low, high):
        low, high = (middle, high) if np.exp(middle) < level else (low, middle)
    return high


def pixel_test(
    pixels: Pixels,
    cut: float,
    planes: int,
    signed_logp: NDArray[np.float32],
    residual: NDArray[np.float32],
    sigma: ModelSigma | None = None,
) -> Floats:
    """Fill two contiguous maps, rejecting where ln p < cut. Return the `TALLIES` of each plane.

    `sigma` is the model's uncertainty. Its kernel is separate, so that an exact model never compiles it.
    """
    tallies = np.zeros((planes, len(TALLIES)))
    arguments = float(cut), signed_logp.reshape(-1), residual.reshape(-1), tallies
    if sigma is None:
        pixels.run(_pixel_test, *arguments)
    else:
        pixels.run_uncertain(_uncertain_test, sigma, *arguments)
    return tallies


@kernel
def _pixel_test(pixels: Any, cut: float, signed_logp: Any, residual: Any, tallies: Floats) -> int:
    n, mean, signed = np.empty(TILE), np.empty(TILE), np.empty(TILE)
    scratch = tail_scratch()
    plane_size = residual.size // len(tallies)
    for plane in range(len(tallies)):
        end = (plane + 1) * plane_size
        for start in range(plane * plane_size, end, TILE):
            size = min(TILE, end - start)
            bad = load_tile(pixels, start, size, n, mean)
            if bad >= 0:
                return bad
            signed_tails(n, mean, size, signed, scratch)
            _write(n, mean, signed, cut, signed_logp[start : start + size], residual[start:], tallies[plane])
    return -1


@kernel
def _uncertain_test(
    pixels: Any, uncertainty: Any, cut: float, signed_logp: Any, residual: Any, tallies: Floats
) -> int:
    n, mean, sigma, signed = np.empty(TILE), np.empty(TILE), np.empty(TILE), np.empty(TILE)
    scratch = uncertain_scratch()
    plane_size = residual.size // len(tallies)
    for plane in range(len(tallies)):
        end = (plane + 1) * plane_size
        for start in range(plane * plane_size, end, TILE):
            size = min(TILE, end - start)
            bad = load_uncertain_tile(pixels, uncertainty, start, size, n, mean, sigma)
            if bad >= 0:
                return bad
            uncertain_tails(n, mean, sigma, size, signed, scratch)
            _write(n, mean, signed, cut, signed_logp[start : start + size], residual[start:], tallies[plane])
    return -1


@summing
def _write(
    n: Floats, mean: Floats, signed: Floats, cut: float, logp: Any, residual: Any, into: Floats
) -> None:
    tested = excess = deficit = unmodelled = 0
    counts_total = model_total = 0.0
    for i in range(logp.size):
        logp[i] = signed[i] * _PER_DECADE
        # A masked pixel fails the comparison, and its NaN mean carries over.
        residual[i] = 0.0 if abs(signed[i]) <= -cut else n[i] - mean[i]
        unmasked = mean[i] == mean[i]
        tested += int(unmasked)
        excess += int(signed[i] > max(-cut, 0.0))
        deficit += int(signed[i] < cut)
        unmodelled += int(signed[i] == np.inf)
        counts_total += n[i]
        model_total += mean[i] if unmasked else 0.0
    into[0] += tested
    into[1] += excess
    into[2] += deficit
    into[3] += unmodelled
    into[4] += counts_total
    into[5] += model_total
