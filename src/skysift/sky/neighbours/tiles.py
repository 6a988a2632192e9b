"""The neighbours of a block of an image in any projection, such as Aitoff, across its rim too."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import binary_dilation

from skysift.kernels.discs import NOWHERE
from skysift.kernels.types import Floats, Indices
from skysift.schema import Region
from skysift.sky.image import ImageGeometry
from skysift.sky.lengths import Length
from skysift.sky.neighbours.base import Neighbourhood, Surroundings
from skysift.sky.neighbours.points import Points, PointSurroundings
from skysift.sky.scales import in_degrees, pixel_degrees, vectors_at
from skysift.sky.sphere import chord
from skysift.sky.windows import Piece, Window

_SIDE = 32
_EVERY = np.arange(_SIDE, dtype=np.float64)
_SPARSE = np.linspace(0, _SIDE - 1, 5)
_AROUND = np.ones((3, 3), bool)
_BATCH = 512  # tiles


def _z_order(y: Indices, x: Indices) -> Indices:
    return sum(((y >> bit & 1) << 2 * bit + 1) | ((x >> bit & 1) << 2 * bit) for bit in range(20))  # type: ignore[return-value]


_WITHIN = _z_order(*np.indices((_SIDE, _SIDE)))


@dataclass(frozen=True, eq=False)
class TileNeighbourhood(Neighbourhood):
    geometry: ImageGeometry
    places: Indices  # the row and column of each tile, in row order
    balls: Floats  # for each: the x, y, z and radius of a ball around its pixels

    @staticmethod
    def of(geometry: ImageGeometry, reach: Length, halo: Length | None) -> "TileNeighbourhood":
        shape = [-(-size // _SIDE) for size in geometry.sizes.values()]
        places = np.indices(shape).reshape(2, -1)
        balls, valid = _balls(geometry, places, _SPARSE)
        valid = valid.reshape(shape)
        rim = (valid < 1) & (binary_dilation(valid > 0, _AROUND) | (valid.size < 64))
        balls[rim.ravel()] = _balls(geometry, places[:, rim.ravel()], _EVERY)[0]  # no sliver of sky is missed
        return TileNeighbourhood(geometry, reach, halo, places, balls)

    def _surroundings(self, region: Region) -> Surroundings:
        return _TileSurroundings(self, region)

    def least_block(self) -> dict[str, int]:
        pixels = sum(in_degrees(part, self.geometry) for part in (self.reach, self.halo) if part)
        return dict.fromkeys(
            "yx", min(math.ceil(6 * pixels / (pixel_degrees(self.geometry) or 1)) + 8 * _SIDE, 1000)
        )


def _lattice(geometry: ImageGeometry, tiles: Indices | Floats, steps: Floats) -> Floats:
    """Unit vectors by component, tile, row and column."""
    y, x = (tile[:, None, None] * _SIDE for tile in tiles)
    return vectors_at(geometry, x + steps, y + steps[:, None])


def _balls(geometry: ImageGeometry, tiles: Indices, steps: Floats) -> tuple[Floats, Floats]:
    """Balls around tiles, and the share of each that is on the sky."""
    balls, valid = np.zeros((tiles.shape[1], 4)), np.zeros(tiles.shape[1])
    for start in range(0, tiles.shape[1], _BATCH):
        part = slice(start, start + _BATCH)
        points = _lattice(geometry, tiles[:, part], steps)
        on_sky = np.isfinite(points[0]).sum(axis=(1, 2))
        centre = np.nansum(points, axis=(2, 3)) / np.maximum(on_sky, 1)
        spans = (points - centre[..., None, None], np.diff(points, axis=2), np.diff(points, axis=3))
        radius, *gaps = (np.nan_to_num(np.linalg.norm(span, axis=0)).max(axis=(1, 2)) for span in spans)
        balls[part] = np.vstack([np.where(on_sky, centre, NOWHERE), radius + sum(gaps)]).T
        valid[part] = on_sky / len(steps) ** 2
    return balls, valid


class _TileSurroundings(PointSurroundings):
    """Its window is the tiles side by side."""

    def __init__(self, tiles: TileNeighbourhood, region: Region) -> None:
        geometry = self._geometry = tiles.geometry
        super().__init__(pixel_degrees(geometry) or 0, tiles.halo)
        self._region, (height, width) = region, geometry.sizes.values()
        wanted = np.logical_and(
            *(
                (place >= part.start // _SIDE) & (place <= (part.stop - 1) // _SIDE)
                for place, part in zip(tiles.places, region.values(), strict=True)
            )
        )
        reach = chord(1.001 * sum(in_degrees(part, geometry) for part in (tiles.reach, tiles.halo) if part))
        own = tiles.balls[wanted & (tiles.balls[:, 0] != NOWHERE)]
        if len(own):
            centre = own[:, :3].mean(axis=0)
            extent = (np.linalg.norm(own[:, :3] - centre, axis=1) + own[:, 3]).max()
            near = ~wanted & (
                np.linalg.norm(tiles.balls[:, :3] - centre, axis=-1) - tiles.balls[:, 3] <= extent + reach
            )
            others = tiles.balls[near]
            gaps = np.array([np.linalg.norm(others[:, :3] - ball[:3], axis=1) - ball[3] for ball in own]).min(
                axis=0
            )
            wanted[near] = gaps - others[:, 3] <= reach
        self._tiles = tiles.places[:, wanted]

        pieces = []
        rows, columns = self._tiles
        starts = np.flatnonzero(np.r_[True, (np.diff(rows) != 0) | (np.diff(columns) != 1)]).tolist()
        for first, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            y, x = int(rows[first]) * _SIDE, int(columns[first]) * _SIDE
            ys, xs = (
                slice(max(y, 0), min(y + _SIDE, height)),
                slice(max(x, 0), min(x + (stop - first) * _SIDE, width)),
            )
            if ys.stop > ys.start and xs.stop > xs.start:
                target = (
                    slice(0, ys.stop - y),
                    slice(first * _SIDE + xs.start - x, first * _SIDE + xs.stop - x),
                )
                pieces.append(Piece({"y": ys, "x": xs}, target))
        self.sky = Window((_SIDE, len(rows) * _SIDE), tuple(pieces))

    @cached_property
    def _rank(self) -> Indices:
        """Of each tile, in an order that keeps neighbours together."""
        return np.argsort(np.argsort(_z_order(*(self._tiles - self._tiles.min(axis=1, keepdims=True)))))

    def _vectors(self) -> Floats:
        order = np.argsort(self._rank)
        found = _lattice(self._geometry, self._tiles[:, order], _EVERY)
        return found.reshape(3, len(order), -1).take(np.argsort(_WITHIN, None), axis=2).reshape(3, -1)

    def _locate(self) -> Points:
        (rows, columns), (height, width), steps = self._tiles, self._geometry.sizes.values(), np.arange(_SIDE)
        y, x = rows[:, None] * _SIDE + steps[:, None, None], columns[:, None] * _SIDE + steps
        pixels = np.where((y >= 0) & (y < height) & (x >= 0) & (x < width), y * width + x, -1).ravel()
        ys, xs = self._region.values()
        # A tile's row holds the block's columns side by side.
        down, first = np.arange(ys.start, ys.stop), np.flatnonzero(columns == xs.start // _SIDE)
        tile = first[np.searchsorted(rows[first], down // _SIDE)]
        starts = down % _SIDE * self.sky.shape[1] + tile * _SIDE + xs.start % _SIDE
        own = starts[:, None] + np.arange(xs.stop - xs.start)
        of_place = (self._rank[:, None] * _SIDE**2 + _WITHIN[:, None, :]).ravel()
        return Points(self._vectors(), of_place, pixels, own)
