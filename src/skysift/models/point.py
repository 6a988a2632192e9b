"""A point source: the PSF, moved to any position."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from skysift.errors import OptionError
from skysift.kernels.pixels import Floats
from skysift.models.component import Component, Parameter, Slopes, Values
from skysift.models.located import Blob, Located
from skysift.models.patch import Frame, Patch

_PADDING = 6  # zeros around the PSF, over which the spline comes to rest


class PointSource(Located):
    """`flux` times the PSF, centred at (`x`, `y`). A quintic spline moves it between pixels."""

    parameters: ClassVar[Mapping[str, Parameter]] = {
        "x": Parameter(),
        "y": Parameter(),
        "flux": Parameter(low=0.0),
    }

    def on(self, frame: Frame) -> Component:
        super().on(frame)
        if frame.psf is None:
            raise OptionError(f"{self.name} is a point source, whose shape is the PSF. Give `psf`.")
        return self

    def evaluate(self, at: Patch, values: Values) -> tuple[Floats, Slopes]:
        from scipy.interpolate import RectBivariateSpline

        assert at.psf is not None
        image = np.pad(at.psf, _PADDING)
        offsets = [at.y[:, 0] - values["y"], at.x - values["x"]]
        near = [
            np.flatnonzero(abs(along) < size // 2) for along, size in zip(offsets, image.shape, strict=True)
        ]
        layers = np.zeros((3, *map(len, offsets)))
        if all(map(len, near)):
            spline = RectBivariateSpline(
                *(np.arange(size) - size // 2 for size in image.shape), image, kx=5, ky=5
            )
            dy, dx = (along[inside] for along, inside in zip(offsets, near, strict=True))
            stamps = np.array([spline(dy, dx, *order) for order in ((0, 0), (0, 1), (1, 0))])
            layers[:, near[0][:, None], near[1]] = stamps * (stamps[0] > 0)  # a spline rings below 0 at edges
        shape, flux = layers[0], values["flux"]
        return flux * shape, {"x": -flux * layers[1], "y": -flux * layers[2], "flux": shape}

    def flux(self, values: Values) -> tuple[float, Values]:
        return values["flux"], {"flux": 1.0}

    def guess(self, blob: Blob) -> dict[str, float]:
        return self._allowed({"x": blob.x, "y": blob.y, "flux": blob.flux})
