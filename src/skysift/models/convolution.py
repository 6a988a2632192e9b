"""Convolution with a PSF: by FFT, and directly where the FFT's rounding would matter."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from skysift.kernels.types import Floats

_NOISE = 1e-14  # of the brightest pixel: what an FFT cannot tell from 0
_TRUSTED = 1e-8  # and from where it is right to seven digits


def convolve(layers: Floats, psf: Floats, beneath: Any = np.inf) -> Floats:
    """An image and its derivatives, convolved, less the margin that the PSF takes.

    `beneath` is the rest of the model, where the logarithm of the sum will be taken. Pixels that
    are faint even with it are summed directly.
    """
    height, width = layers.shape[1:]
    shape = [fft.next_fast_len(size, real=True) for size in (height, width)]
    wrapped = fft.irfft2(fft.rfft2(layers, shape) * fft.rfft2(psf, shape), shape)
    out = wrapped[:, psf.shape[0] - 1 : height, psf.shape[1] - 1 : width]
    peak = np.abs(layers[0]).max()
    out = out * (np.abs(out[0]) > _NOISE * peak)
    windows, turned = sliding_window_view(layers, psf.shape, (1, 2)), psf[::-1, ::-1]
    for y, x in np.argwhere(np.abs(out[0]) + beneath < _TRUSTED * peak):
        out[:, y, x] = np.einsum("lij,ij->l", windows[:, y, x], turned)
    return out
