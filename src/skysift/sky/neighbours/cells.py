"""The neighbours of a run of HEALPix cells."""

import bisect
from dataclasses import dataclass

import numpy as np
from astropy_healpix import healpix_to_xyz
from scipy.spatial import cKDTree

from skysift.kernels.types import Floats, Indices
from skysift.schema import Region
from skysift.sky.healpix import HealpixGeometry
from skysift.sky.neighbours.base import Neighbourhood, Surroundings
from skysift.sky.neighbours.points import Points, PointSurroundings
from skysift.sky.scales import in_degrees, pixel_degrees
from skysift.sky.sphere import chord
from skysift.sky.windows import Piece, Window

_TILE_SIDE = 16
_CORNER = 1.1  # no point of a cell is farther from its centre than this many times its side


@dataclass(frozen=True, eq=False)
class CellNeighbourhood(Neighbourhood):
    geometry: HealpixGeometry

    def _surroundings(self, region: Region) -> Surroundings:
        return _CellSurroundings(self, region["cell"])

    def least_block(self) -> dict[str, int]:
        return {"cell": 1}


class _CellSurroundings(PointSurroundings):
    def __init__(self, cells: CellNeighbourhood, own: slice) -> None:
        geometry = self._geometry = cells.geometry
        super().__init__(pixel_degrees(geometry) or 0, cells.halo)
        self._own, side = own, min(_TILE_SIDE, geometry.nside)
        self._size = size = side * side
        mine = geometry.cells[own]
        tiles = (
            np.arange(mine[0] // size, mine[-1] // size + 1)
            if isinstance(mine, range)
            else np.unique(mine // size)
        )
        reach = sum(in_degrees(part, geometry) for part in (cells.reach, cells.halo) if part)
        self._tiles = _tiles_near(tiles, geometry.nside // side, reach)

        breaks = np.flatnonzero(np.diff(self._tiles) > 1) + 1
        ends = zip(
            self._tiles[np.r_[0, breaks]].tolist(),
            (self._tiles[np.r_[breaks - 1, -1]] + 1).tolist(),
            strict=True,
        )
        spans = (slice(*(bisect.bisect_left(geometry.cells, tile * size) for tile in pair)) for pair in ends)
        pieces, length = [], 0
        for span in (span for span in spans if span.stop > span.start):
            pieces.append(Piece({"cell": span}, (slice(length, length := length + span.stop - span.start),)))
        self.sky = Window((length,), tuple(pieces))

    def _locate(self) -> Points:
        spans = [piece.source["cell"] for piece in self.sky.pieces]
        pixels = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        every = (self._tiles[:, None] * self._size + np.arange(self._size)).ravel()
        tile, offset = np.divmod(np.concatenate([self._geometry.numbers(span) for span in spans]), self._size)
        own = np.searchsorted(pixels, self._own.start) + np.arange(self._own.stop - self._own.start)
        return Points(
            _vectors(every, self._geometry.nside),
            np.searchsorted(self._tiles, tile) * self._size + offset,
            pixels,
            own,
        )


def _tiles_near(tiles: Indices, nside: int, reach: float) -> Indices:
    """Walk down from the base cells, keeping those that may come within `reach` degrees of the tiles."""

    def radius(level: int) -> float:
        return _CORNER * float(np.degrees(np.sqrt(np.pi / 3))) / level

    centres, found, level = cKDTree(_vectors(tiles, nside).T), np.arange(12), 1
    while True:
        limit = chord(reach + radius(nside) + radius(level))
        found = found[centres.query(_vectors(found, level).T, distance_upper_bound=limit)[0] < np.inf]
        if level == nside:
            return found
        found, level = (4 * found[:, None] + np.arange(4)).ravel(), 2 * level


def _vectors(cells: Indices, nside: int) -> Floats:
    return np.array(healpix_to_xyz(cells, nside, order="nested"))
