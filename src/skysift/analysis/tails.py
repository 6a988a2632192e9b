"""The exact Poisson test of single values, for scalars, NumPy, Dask and DataArray alike."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift import schema
from skysift.analysis.elementwise import elementwise
from skysift.kernels.pixel_test import log_cut
from skysift.kernels.pixels import BadPixel, Pixels
from skysift.kernels.poisson import log_tail
from skysift.options import Alpha, checked


def log_pvalue(n: Any, lam: Any) -> Any:
    """Return ln min(P(N ≤ n), P(N ≥ n)) for N ~ Poisson(lam), in float64.

    The error is below 1e-10·max(1, |ln p|), and the result is finite however far out n lies.
    Counts on a zero mean give -inf, and NaN gives NaN. The arguments broadcast.
    """
    return elementwise(_log_pvalue, n, lam)


def pvalue(n: Any, lam: Any) -> Any:
    """Return min(P(N ≤ n), P(N ≥ n)) for N ~ Poisson(lam). Below 1e-308, use `log_pvalue`."""
    return elementwise(_pvalue, n, lam)


@checked
def threshold(counts: Any, model: Any, alpha: Alpha = 1e-6) -> Any:
    """Return counts - model where `pvalue` is below alpha/2, NaN where either is NaN, and else 0."""
    return elementwise(functools.partial(_threshold, cut=log_cut(alpha / 2)), counts, model)


def _log_pvalue(counts: NDArray[Any], model: NDArray[Any], origin: dict[str, int]) -> NDArray[np.float64]:
    try:
        return log_tail(Pixels(counts, model))
    except BadPixel as bad:
        place = {dim: start + i for (dim, start), i in zip(origin.items(), bad.index, strict=True)}
        raise schema.bad_value("The input", bad.variable, place, bad.value) from None


def _pvalue(counts: NDArray[Any], model: NDArray[Any], origin: dict[str, int]) -> NDArray[np.float64]:
    log_p = _log_pvalue(counts, model, origin)
    return np.exp(log_p, out=log_p)


def _threshold(
    counts: NDArray[Any], model: NDArray[Any], origin: dict[str, int], cut: float
) -> NDArray[np.float64]:
    log_p = _log_pvalue(counts, model, origin)
    with np.errstate(invalid="ignore"):
        return np.where(log_p >= cut, 0.0, np.subtract(counts, np.maximum(model, 0), dtype=np.float64))
