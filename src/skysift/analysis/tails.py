"""The exact Poisson test of single values, for scalars, NumPy, Dask and DataArray alike."""

import functools
from typing import TYPE_CHECKING, Any, Union

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skysift.analysis.elementwise import elementwise, offset, refusing
from skysift.config.options import Alpha, checked
from skysift.errors import InputError
from skysift.kernels import skellam
from skysift.kernels.pixel_test import log_cut
from skysift.kernels.pixels import MODEL_NOISE, Pixels
from skysift.kernels.poisson import log_tail
from skysift.kernels.types import Floats
from skysift.wording import at_place

if TYPE_CHECKING:
    from dask.array import Array
    from xarray import DataArray

Values = Union[np.float64, Floats, "Array", "DataArray"]  # of the kind that the arguments are


def log_pvalue(n: ArrayLike, lam: ArrayLike) -> Values:
    """Return ln min(P(N ≤ n), P(N ≥ n)) for N ~ Poisson(lam), in float64.

    The error is below 1e-10·max(1, |ln p|), and the result is finite however far out n lies.
    Counts on a zero mean give -inf, and NaN gives NaN. The arguments broadcast.

    Parameters
    ----------
    n
        The counts: whole numbers from 0 up.
    lam
        The model's expected counts.
    """
    return elementwise(_log_pvalue, n, lam)


def pvalue(n: ArrayLike, lam: ArrayLike) -> Values:
    """Return min(P(N ≤ n), P(N ≥ n)) for N ~ Poisson(lam). Below 1e-308, use `log_pvalue`.

    Parameters
    ----------
    n
        The counts: whole numbers from 0 up.
    lam
        The model's expected counts.
    """
    return elementwise(_pvalue, n, lam)


@checked
def threshold(counts: ArrayLike, model: ArrayLike, alpha: Alpha = 1e-6) -> Values:
    """Return counts - model where `pvalue` is below alpha/2, NaN where either is NaN, and else 0.

    Parameters
    ----------
    counts, model
        The observed and the expected counts, which broadcast.
    """
    return elementwise(functools.partial(_threshold, cut=log_cut(alpha / 2)), counts, model)


def skellam_log_pvalue(k: ArrayLike, mean1: ArrayLike, mean2: ArrayLike) -> Values:
    """Return ln min(P(K ≤ k), P(K ≥ k)) for K = N1 - N2, with Poisson counts of those means.

    The error is below 1e-8·max(1, |ln p|) for means from 0 to 1e9. An impossible k gives -inf.

    Parameters
    ----------
    k
        The difference of the two counts.
    mean1, mean2
        The expected counts of N1 and of N2.
    """
    return elementwise(_skellam, k, mean1, mean2)


def to_sigma(signed_logp: ArrayLike) -> Values:
    """Return the Gaussian deviate whose one tail is p, with the sign of `signed_logp`; 0 where p > 1/2.

    Parameters
    ----------
    signed_logp
        -log10 p, negative for a deficit, as a scan gives it.
    """
    return elementwise(_sigma, signed_logp)


def _sigma(signed_logp: NDArray[Any], origin: dict[str, int]) -> NDArray[np.float64]:
    from scipy.special import ndtri_exp

    deviate = np.maximum(-ndtri_exp(-np.log(10) * np.abs(signed_logp, dtype=np.float64)), 0)
    return np.asarray(np.copysign(deviate, signed_logp) + 0.0)


def _log_pvalue(counts: NDArray[Any], model: NDArray[Any], origin: dict[str, int]) -> NDArray[np.float64]:
    with refusing(origin):
        return log_tail(Pixels(counts, model))


def _pvalue(counts: NDArray[Any], model: NDArray[Any], origin: dict[str, int]) -> NDArray[np.float64]:
    log_p = _log_pvalue(counts, model, origin)
    return np.exp(log_p, out=log_p)


def _threshold(
    counts: NDArray[Any], model: NDArray[Any], origin: dict[str, int], cut: float
) -> NDArray[np.float64]:
    log_p = _log_pvalue(counts, model, origin)
    with np.errstate(invalid="ignore"):
        return np.where(log_p >= cut, 0.0, np.subtract(counts, np.maximum(model, 0), dtype=np.float64))


def _skellam(
    k: NDArray[Any], mean1: NDArray[Any], mean2: NDArray[Any], origin: dict[str, int]
) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        checks = [("k", k, "a whole number", (k != np.floor(k)) | (np.abs(k, dtype=np.float64) > 2.0**53))]
    checks += [("a mean", m, "from 0 to 1e15", (m < MODEL_NOISE) | (m > 1e15)) for m in (mean1, mean2)]
    for name, values, rule, bad in checks:
        if (bad := bad & (values == values)).any():
            first = np.unravel_index(np.argmax(bad), bad.shape)
            place = at_place(offset(origin, first))
            raise InputError(f"{name} must be {rule}, but is {values[first]:g}{place}.")
    return skellam.log_tail(k, np.maximum(mean1, 0), np.maximum(mean2, 0))
