"""An exponential that LLVM can spread over vector lanes."""

import math

import numpy as np

from skysift.kernels.jit import inline
from skysift.kernels.lanes import fma, polynomial

_PER_LN2 = 1.0 / math.log(2.0)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # whole multiples of the first are exact
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest whole number in the lowest bits
_TAYLOR = tuple(1.0 / math.factorial(k) for k in range(13))


@inline
def exp(x: float) -> float:
    """e^x to a few ulp, for x from -708 to 709."""
    shifted = fma(x, _PER_LN2, _ROUNDER)
    twos = shifted - _ROUNDER
    rest = fma(twos, -_LN2_LOW, fma(twos, -_LN2_HIGH, x))
    power = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
    return polynomial(rest, _TAYLOR) * power
