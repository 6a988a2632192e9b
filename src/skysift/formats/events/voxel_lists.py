"""Sorted voxel numbers on disk, and the counts that they add up to.

Voxels are numbered block by block, so a block's events are one stretch of each list. A list's file
holds where each block's stretch starts, then the numbers, then a checksum.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.engine.grid import Grid
from skysift.errors import DamageError
from skysift.kernels.types import Floats
from skysift.kernels.voxels import add_axis, count_voxels
from skysift.store.arrays import Cache, ChunkedArray, regular_edges
from skysift.store.checksum import digest, trailer
from skysift.store.folder import Folder
from skysift.store.layout import Index
from skysift.store.scratch import Scratch

_START = np.dtype("<u4")
_MARK = "begun"


@dataclass(frozen=True)
class Numbering:
    """Blocks at the grid's edge are numbered as if they were whole."""

    grid: Grid

    @property
    def block_size(self) -> int:
        return math.prod(self.grid.block_shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<u4" if len(self.grid) * self.block_size < 1 << 32 else "<u8")

    def add(self, dim: str, positions: Floats, voxels: Floats) -> int:
        """Add the share of one dimension. Returns how many events fall outside it."""
        grid, axis = self.grid, self.grid.dims.index(dim)
        block_stride = math.prod(grid.counts[axis + 1 :]) * self.block_size
        sizes = (
            grid.shape[axis],
            grid.block_shape[axis],
            block_stride,
            math.prod(grid.block_shape[axis + 1 :]),
        )
        return add_axis(positions, *map(float, sizes), voxels)

    def shares(self, dim: str) -> Floats:
        """Those of all places along a dimension; a single 0 if the grid lacks it."""
        shares = np.zeros(self.grid.sizes.get(dim, 1))
        if dim in self.grid.dims:
            self.add(dim, np.arange(len(shares), dtype=np.float64), shares)
        return shares


@dataclass(frozen=True)
class ListFolder:
    folder: Folder
    numbering: Numbering
    scratch: Scratch | None = None  # keeps a temporary folder for as long as something may read it

    def begin(self) -> None:
        self.folder.write(_MARK, b"")

    def check(self) -> None:
        self.folder.check_shared(_MARK)

    def discard_if_empty(self) -> None:
        if self.folder.names() == [_MARK]:
            self.folder.clear()

    def keep_only(self, parts: Container[str]) -> None:
        """Delete the lists and records of all other parts, whose files were reissued or removed."""
        for name in self.folder.names():
            if name != _MARK and name.partition(".")[0] not in parts:
                self.folder.remove(name)

    def write(self, name: str, voxels: NDArray[Any]) -> list[int]:
        """Sort some voxel numbers in place and store them. Returns their first and last block."""
        voxels.sort()
        size = self.numbering.block_size
        first, last = int(voxels[0]) // size, int(voxels[-1]) // size
        starts = np.searchsorted(voxels, (np.arange(first, last + 2) * size).astype(voxels.dtype))
        data = b"".join([starts.astype(_START).data, voxels.data])
        self.folder.write(name, data, trailer(data))
        return [first, last]

    def stretch(self, name: str, first: int, last: int, block: int) -> NDArray[Any]:
        """The voxel numbers that a list has in one block."""
        start, stop = self._read(name, (block - first) * _START.itemsize, 2, _START).tolist()
        dtype = self.numbering.dtype
        return self._read(
            name, (last - first + 2) * _START.itemsize + start * dtype.itemsize, stop - start, dtype
        )

    def damaged(self, name: str) -> DamageError:
        return DamageError(f"{self.folder / name} is missing or damaged. Run the command again.")

    def _read(self, name: str, offset: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        length = count * dtype.itemsize
        data = self.folder.read_range(name, offset, length) if length > 0 else b""
        if data is None or len(data) != length:
            raise self.damaged(name)
        return np.frombuffer(data, dtype)


class Counts(ChunkedArray):
    """The sum of some lists. A chunk's stamp names the lists that reach it, and so their files."""

    def __init__(self, lists: ListFolder, spans: Mapping[str, list[int]], dtype: str) -> None:
        grid = lists.numbering.grid
        self.dims, self.shape, self.chunks, self.dtype = (
            grid.dims,
            grid.shape,
            grid.block_shape,
            np.dtype(dtype),
        )
        self.edges = regular_edges(self.shape, self.chunks)
        self._lists, self._names = lists, list(spans)
        self._spans = np.array(list(spans.values()), np.int64).reshape(-1, 2)

    def load(self, index: Index, cache: Cache) -> NDArray[Any]:
        counts, (block, reaching) = np.zeros(self.chunks, self.dtype), self._reaching(index)
        for i in reaching:
            voxels = self._lists.stretch(self._names[i], *self._spans[i].tolist(), block)  # type: ignore[call-arg]
            if not count_voxels(voxels, block * counts.size, counts.reshape(-1)):
                raise self._lists.damaged(self._names[i])
        return counts

    def stamp(self, index: Index) -> tuple[str, str | None]:
        return "events", digest([self._names[i] for i in self._reaching(index)[1]])

    def identity(self) -> str:
        return digest(self._lists.folder.path, self.signature, self._names)

    @cached_property
    def signature(self) -> str:
        return digest(self._lists.numbering, self.dtype)

    def check_current(self) -> None:
        self._lists.check()

    def _reaching(self, index: Index) -> tuple[int, list[int]]:
        block = int(np.ravel_multi_index(index, self._lists.numbering.grid.counts))
        return block, np.flatnonzero((self._spans[:, 0] <= block) & (block <= self._spans[:, 1])).tolist()
