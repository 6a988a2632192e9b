"""The piece of a cube on which a component is evaluated."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from skysift import schema
from skysift.errors import InputError
from skysift.kernels.types import Floats
from skysift.schema import extent


@dataclass(frozen=True)
class CubeAxes:
    """The dimensions and coordinates of a whole cube."""

    sizes: dict[str, int]  # in the cube's order
    coords: dict[str, tuple[str, NDArray[Any]]]  # the 1-D ones, each with its dimension
    pixels: dict[str, Floats]  # the centres of an image's rows and columns; empty if it is no image
    bands: tuple[int, ...] = ()  # their numbers in the input
    psf: Floats | None = None  # one image, or one for each band

    @staticmethod
    def of(sizes: Mapping[str, int], coords: xr.Dataset, bands: tuple[int, ...] | None = None) -> "CubeAxes":
        along = {
            str(name): (str(variable.dims[0]), variable.values)
            for name, variable in coords.variables.items()
            if variable.ndim == 1 and variable.dims[0] in sizes and name != "cell"
        }
        image = [dim for dim in sizes if dim not in schema.LEADING][-2:]
        pixels = {}
        for dim in image if len(image) == 2 and "cell" not in image else ():
            values = along[dim][1] if dim in along else np.zeros(0, object)
            numbered = dim in ("x", "y") and values.dtype.kind in "iuf" and not (values % 1).any()
            pixels[dim] = (values if numbered else np.arange(sizes[dim])).astype(np.float64)
        return CubeAxes(dict(sizes), along, pixels, bands or tuple(range(sizes.get("energy", 0))))

    def with_psf(self, psf: Floats) -> "CubeAxes":
        if any((np.diff(centres) != 1).any() for centres in self.pixels.values()):
            raise InputError(
                "A PSF needs adjacent pixels, but the cube's x or y do not rise in steps of 1. "
                "Select with plain slices."
            )
        return dataclasses.replace(self, psf=psf)


@dataclass(frozen=True)
class Patch:
    """Some adjacent pixels. `patch[name]` is a coordinate, or a variable that the component `reads`.

    It is shaped to broadcast to the patch. A dimension without a coordinate gives positions from 0.
    """

    frame: CubeAxes
    region: Mapping[str, slice]
    variables: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    margin: tuple[int, int] = (0, 0)  # more rows and columns on each side, for a convolution

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name in self.variables:
            return self.variables[name]
        dim, values = self.frame.coords.get(name, (name, None))
        if dim not in self.region:
            known = ", ".join(dict.fromkeys([*self.region, *self.frame.coords, *self.variables]))
            raise InputError(f"A component asks for '{name}', but the cube offers it only {known}.")
        part = self.region[dim]
        values = np.arange(part.start, part.stop, dtype=np.float64) if values is None else values[part]
        return values.reshape([-1 if other == dim else 1 for other in self.region])

    @property
    def shape(self) -> tuple[int, ...]:
        return extent(self.region)

    @property
    def y(self) -> Floats:
        """The centres of the rows, as a column."""
        return self._centres(0)[:, None]

    @property
    def x(self) -> Floats:
        """The centres of the columns."""
        return self._centres(1)

    @property
    def band(self) -> int:
        """The number of its first band. A fit that needs this makes a patch for each."""
        return self.frame.bands[self.region["energy"].start]

    @property
    def psf(self) -> Floats | None:
        images = self.frame.psf
        return None if images is None else images[self.region["energy"].start if len(images) > 1 else 0]

    def _centres(self, axis: int) -> Floats:
        dim, centres = list(self.frame.pixels.items())[axis]
        own, margin = centres[self.region[dim]], self.margin[axis]
        return own[0] + np.arange(-margin, own.size + margin) if margin else own
