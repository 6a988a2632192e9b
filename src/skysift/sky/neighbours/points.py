"""Neighbours by true distance in any geometry: pixels become points on the sphere, read in tiles."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.kernels.discs import NOWHERE, Tree, build_tree, point_sums
from skysift.kernels.leaf_pairs import LEAF
from skysift.kernels.types import Floats, Indices
from skysift.sky.lengths import Length
from skysift.sky.neighbours.base import TOLERANCE, Surroundings
from skysift.sky.sphere import chord


@dataclass(frozen=True)
class Points:
    """The pixels around a block, in an order that keeps neighbours together, with the rest of their tiles."""

    vectors: Floats  # (3, points); NaN off the sky
    of_place: Indices  # the point at each place of the window
    pixels: Indices  # each place's position in the cube's flattened sky; -1 outside it
    own: Indices  # the places of the block's pixels, in its shape


class PointSurroundings(Surroundings):
    def __init__(self, pixel_degrees: float, halo: Length | None) -> None:
        self._pixel_degrees, self._halo = (
            pixel_degrees,
            chord(self._degrees(halo, pixel_degrees)) if halo else 0.0,
        )

    @staticmethod
    def _degrees(size: Length, pixel_degrees: float) -> float:
        return size.value * TOLERANCE * (pixel_degrees if size.in_pixels else 1)

    @abstractmethod
    def _locate(self) -> Points: ...

    @cached_property
    def _points(self) -> Points:
        return self._locate()

    @cached_property
    def _tree(self) -> Tree:
        vectors = self._points.vectors
        padded = np.full((3, -(-vectors.shape[1] // LEAF) * LEAF), NOWHERE)
        np.copyto(padded[:, : vectors.shape[1]], vectors, where=np.isfinite(vectors).all(axis=0))
        return build_tree(padded)

    @cached_property
    def _leaves(self) -> Indices:
        """Those that hold the targets."""
        own = np.flatnonzero(np.bincount(self._points.of_place[self._points.own.ravel()] // LEAF))
        return np.union1d(own, self._near(own)) if self._halo else own

    def _near(self, leaves: Indices) -> Indices:
        marks = np.zeros(self._tree.points.shape[1])
        marks.reshape(-1, LEAF)[leaves] = 1
        others = np.setdiff1d(np.arange(len(marks) // LEAF), leaves)
        reached = point_sums(tuple(self._tree), marks, marks, others, self._halo)[0].reshape(-1, LEAF)
        return np.union1d(leaves, others[reached.any(axis=1)])

    @cached_property
    def _own_targets(self) -> Indices:
        leaf, offset = np.divmod(self._points.of_place[self._points.own], LEAF)
        rank = np.zeros(len(self._tree.balls), np.int64)
        rank[self._leaves] = np.arange(len(self._leaves))
        return rank[leaf] * LEAF + offset

    @cached_property
    def _off_sky(self) -> Indices:
        return np.flatnonzero(self._tree.points[0] == NOWHERE)

    def _as_points(self, plane: NDArray[Any]) -> NDArray[Any]:
        values = np.zeros(self._tree.points.shape[1], plane.dtype)
        values[self._points.of_place] = plane.ravel()
        values[self._off_sky] = 0
        return values

    def at_targets(self, plane: NDArray[Any]) -> NDArray[Any]:
        return self._as_points(plane).reshape(-1, LEAF)[self._leaves].ravel()

    def own(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.take(self._own_targets, axis=-1)

    def disc_sums(self, first: Floats, second: Floats, radius: Length) -> Floats:
        return self._sums(first, second, radius, self._leaves)

    def window_sums(self, planes: Sequence[Floats], radius: Length) -> list[Floats]:
        leaves, sums = np.arange(self._tree.points.shape[1] // LEAF), []
        for i in range(0, len(planes), 2):  # the kernel takes two at a time
            pair = planes[i : i + 2]
            sums += list(self._sums(pair[0], pair[-1], radius, leaves)[: len(pair)])
        for values in sums:
            values[self._off_sky] = 0
        return [values.take(self._points.of_place).reshape(self.sky.shape) for values in sums]

    def in_block(self, plane: NDArray[Any]) -> NDArray[Any]:
        return plane.take(self._points.own)

    def _sums(self, first: Floats, second: Floats, radius: Length, leaves: Indices) -> Floats:
        planes = (self._as_points(np.asarray(plane, np.float64)) for plane in (first, second))
        return point_sums(
            tuple(self._tree), *planes, leaves, chord(self._degrees(radius, self._pixel_degrees))
        )

    def pixels(self, places: Indices) -> Indices:
        return self._points.pixels[places]

    def positions(self, places: Indices, in_pixels: bool) -> Floats:
        return self._tree.points[:, self._points.of_place[places]].T

    def around(self, places: Indices) -> Indices:
        of_place = self._points.of_place
        near = np.isin(of_place // LEAF, self._near(np.unique(of_place[places] // LEAF)))
        return np.flatnonzero(near & (self._points.pixels >= 0) & (self._tree.points[0, of_place] != NOWHERE))
