"""How a source's photons divide among the bands in use, and so which PSF they have."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift import schema
from skysift.blocks.arrays import Broadcast, Constant, Derived
from skysift.blocks.cube import Cube
from skysift.blocks.drivers import Driver
from skysift.blocks.grid import Block
from skysift.blocks.passes import CubePass, Maps, Summary
from skysift.blocks.source import Source
from skysift.errors import InputError
from skysift.formats.axes import Axis
from skysift.formats.psf import read_psf
from skysift.kernels.pixels import Pixels
from skysift.kernels.types import Floats
from skysift.sky.spread import Spread
from skysift.store.arrays import Cache, Region


def cube_psf(source: Source, psf: Any, index: float) -> Spread:
    """One PSF, or one for each band of the input."""
    bands = source.arrays["counts"].sizes.get("energy") if "counts" in source.arrays else None
    return read_psf(psf, source.coords, bands, index)


def band_psf(source: Source, cube: Cube, spread: Spread, index: float, driver: Driver) -> Spread:
    """The PSF of each band that is in use, or that of their sum."""
    if len(spread) == 1:
        return spread
    rows = np.eye(len(spread))[list(cube.bands or range(len(spread)))]
    if "energy" not in cube.summed:
        return spread.chosen(rows)
    exposed = dataclasses.replace(exposure_cube(cube), summed=())
    totals = driver(_BandTotals(exposed.grid(), exposed))
    shares = spectrum(source, cube, index) * [totals[str(band)] for band in range(len(rows))]
    return spread.chosen((shares if shares.any() else shares + 1)[None] @ rows)


def spectrum(source: Source, cube: Cube, index: float) -> Floats:
    """The share of a power law's photons in each band in use; equal in a sum whose energies are not known."""
    count = source.arrays["counts"].sizes.get("energy", 1)
    axis, chosen = Axis.from_coords(source.coords, "energy", count), list(cube.bands or range(count))
    if axis.low is None or axis.high is None or len(chosen) == 1 or not axis.low[chosen].all():
        if cube.sizes.get("energy", 1) > 1:
            raise InputError(
                f"{cube.label} does not give its bands' energies, or one starts at 0, so a source cannot be "
                f"split among them. Sum them ({schema.SUM_OPTION['energy']}), or ingest with --energy-edges."
            )
        return np.full(len(chosen), 1 / len(chosen))
    low, width = axis.low[chosen] / axis.low[chosen].min(), np.log(axis.high[chosen] / axis.low[chosen])
    photons = low ** (1 - index) * (np.expm1((1 - index) * width) / (1 - index) if index != 1 else width)
    return photons / photons.sum()


def exposure_cube(cube: Cube) -> Cube:
    """A cube whose model is each band's exposure, or 1. A sum takes it only from where it takes counts."""
    exposure, sizes = cube.arrays.get("exposure") or Constant(1.0), cube.all_sizes
    if cube.summed:
        arrays = {
            **cube.arrays,
            "model": _WhereModelled([exposure, cube.arrays["model"]], sizes, np.dtype(float)),
        }
    else:
        arrays = {
            "counts": Broadcast(Constant(0.0), sizes),
            "model": Broadcast(exposure, sizes),
            "exposure": exposure,
        }
    return dataclasses.replace(cube, arrays=arrays, summed=tuple(d for d in cube.summed if d != "energy"))


class _WhereModelled(Derived):
    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        exposure, model = (array.aligned(region, self.dims, cache) for array in self.inputs)
        shape = self.shape_of(region)
        return np.broadcast_to(np.where(model == model, exposure, np.nan), shape)


@dataclass(frozen=True, eq=False)
class _BandTotals(CubePass):
    def compute(self, block: Block, pixels: Pixels, out: Maps) -> Summary:
        by_band = np.moveaxis(pixels.cleaned()[1], self.grid.dims.index("energy"), 0)
        return {
            str(band): float(plane.sum()) for band, plane in enumerate(by_band, block.region["energy"].start)
        }
