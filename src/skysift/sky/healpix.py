"""The geometry of a HEALPix map: NESTED pixel numbers of all or part of the sky."""

from dataclasses import dataclass
from typing import Any

import astropy_healpix
import numpy as np
import pandas as pd
import xarray as xr
from astropy.coordinates import SkyCoord
from numpy.typing import ArrayLike, NDArray

from skysift.errors import InputError
from skysift.sky.marker import sky_coordinate

LARGEST_NSIDE = 1 << 29
Cells = range | NDArray[np.int64]  # a range costs no memory, whatever the NSIDE


@dataclass(frozen=True, eq=False)
class HealpixGeometry:
    nside: int
    frame_name: str | None  # astropy's name for it; None if the file did not say
    cells: Cells

    @property
    def sizes(self) -> dict[str, int]:
        return {"cell": len(self.cells)}

    @property
    def on_sky(self) -> bool:
        return self.frame_name is not None

    @property
    def all_sky(self) -> bool:
        return len(self.cells) == 12 * self.nside**2

    def coords(self) -> dict[str, xr.Variable]:
        cells = pd.RangeIndex(self.cells) if isinstance(self.cells, range) else self.cells
        attrs = {"nside": self.nside, "ordering": "NESTED"} | (
            {"frame": self.frame_name} if self.frame_name else {}
        )
        return {"cell": xr.Variable("cell", cells), **sky_coordinate(attrs)}

    def numbers(self, part: slice = slice(None)) -> NDArray[np.int64]:
        """The pixel numbers at some positions along `cell`."""
        cells = self.cells[part]
        return np.arange(cells.start, cells.stop, cells.step) if isinstance(cells, range) else cells

    def frame(self) -> Any:
        return SkyCoord(0, 0, unit="deg", frame=self.frame_name).frame.replicate_without_data()

    def lonlat(self, cells: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        lon, lat = astropy_healpix.healpix_to_lonlat(cells, self.nside, order="nested")
        return lon.deg, lat.deg

    def sky_coords(self) -> SkyCoord:
        """The centre of every pixel."""
        return SkyCoord(*self.lonlat(self.numbers()), unit="deg", frame=self.frame())

    def describe(self) -> str:
        part = "all sky" if self.all_sky else f"{len(self.cells):,} pixels"
        return f"HEALPix NSIDE {self.nside}, NESTED, {self.frame_name or 'frame unknown'}, {part}"


def check_nside(label: str, nside: Any) -> int:
    if not isinstance(nside, int | np.integer) or not 0 < nside <= LARGEST_NSIDE or nside & (nside - 1):
        raise InputError(
            f"{label}: NSIDE is {nside}, but NESTED order needs a power of 2, up to 2^29. Bin the data on such a grid."
        )
    return int(nside)
