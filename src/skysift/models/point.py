"""A point source: the PSF, moved to any position."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from skysift.errors import OptionError
from skysift.kernels.types import Floats
from skysift.models.component import Parameter, Slopes, Values
from skysift.models.located import Blob, Located
from skysift.models.patch import CubeAxes, Patch
from skysift.models.rendering import Component

_PADDING = 8  # pixels around the PSF, over which the spline comes to rest


class PointSource(Located):
    """`flux` times the PSF, centred at (`x`, `y`). A spline of degree 7 moves it between pixels."""

    parameters: ClassVar[Mapping[str, Parameter]] = {
        "x": Parameter(),
        "y": Parameter(),
        "flux": Parameter(low=0.0),
    }

    def on(self, frame: CubeAxes) -> Component:
        super().on(frame)
        if frame.psf is None:
            raise OptionError(f"{self.name} is a point source, whose shape is the PSF. Give `psf`.")
        return self

    def evaluate(self, at: Patch, values: Values) -> tuple[Floats, Slopes]:
        assert at.psf is not None
        centres, place, flux = (at.y[:, 0], at.x), (values["y"], values["x"]), values["flux"]
        nearest = [np.rint(position) for position in place]
        (rows, row_slopes), (columns, column_slopes) = (
            _shifting(size, position - pixel)
            for size, position, pixel in zip(at.psf.shape, place, nearest, strict=True)
        )
        stamps = np.array(
            [a @ at.psf @ b.T for a, b in ((rows, columns), (rows, column_slopes), (row_slopes, columns))]
        )
        stamps *= stamps[0] > 0  # a spline rings below 0 beside a sharp edge, and the sum must stay 1
        sums = stamps.sum(axis=(1, 2), keepdims=True)
        stamps[1:] -= stamps[0] * sums[1:] / sums[0]
        # A border of zeros stands for every pixel beyond the stamp.
        stamps = np.pad(stamps / sums[0], ((0, 0), (1, 1), (1, 1)))
        y, x = (
            (along - pixel + size // 2).clip(0, size - 1).astype(int)
            for along, pixel, size in zip(centres, nearest, stamps.shape[1:], strict=True)
        )
        shape, per_x, per_y = stamps[:, y[:, None], x]
        return flux * shape, {"x": flux * per_x, "y": flux * per_y, "flux": shape}

    def flux(self, values: Values) -> tuple[float, Values]:
        return values["flux"], {"flux": 1.0}

    def guess(self, blob: Blob) -> dict[str, float]:
        return self._allowed({"x": blob.x, "y": blob.y, "flux": blob.flux})


def _shifting(size: int, shift: float) -> tuple[Floats, Floats]:
    """The matrix that moves `size` values by under a pixel, into a padded row, and its derivative."""
    offsets, spline = np.arange(-_PADDING, size + _PADDING) - shift, _spline(size)
    return spline(offsets), -spline(offsets, 1)


@functools.lru_cache(maxsize=4)
def _spline(size: int) -> Any:
    """Interpolates each of `size` unit values among zeros."""
    from scipy.interpolate import make_interp_spline

    nodes = np.arange(-4 * _PADDING, size + 4 * _PADDING)
    return make_interp_spline(nodes, np.eye(len(nodes), size, -4 * _PADDING), k=7)
