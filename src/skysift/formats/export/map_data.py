"""The pass that writes one map into a FITS file, as an image or as a HEALPix table."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from astropy.io import fits

from skysift.engine.grid import Block, Grid, fit_grid
from skysift.engine.passes import BlockOutput, Pass, Summary
from skysift.errors import InputError
from skysift.sky.healpix import COORDSYS, HealpixGeometry
from skysift.store.arrays import Array, Cache
from skysift.store.reading import StoredArray

_FORMS = {"u1": "B", "i2": "I", "i4": "J", "i8": "K", "f4": "E", "f8": "D"}
_MOST_COLUMNS = 998


@dataclass(frozen=True, eq=False)
class WriteMap(Pass):
    """Blocks span whole rows of an image or a table, so each is a few runs of bytes."""

    grid: Grid
    array: Array
    dtype: str
    path: str
    healpix: HealpixGeometry | None
    offset: int = 0

    working_bytes = 32

    @staticmethod
    def of(array: Array, sizes: dict[str, int], path: str, healpix: HealpixGeometry | None) -> "WriteMap":
        dtype = (
            array.layout.dtype
            if isinstance(array, StoredArray) and array.layout.fill == -1 and array.strict
            else array.dtype
        )
        code = next(
            (code for code in _FORMS if np.can_cast(dtype, code) and (code[0] == "f") == (dtype.kind == "f")),
            "f8",
        )
        whole = list(sizes)[:-1] if healpix else list(sizes)[-1:]
        if healpix and math.prod(sizes[dim] for dim in whole) > _MOST_COLUMNS:
            raise InputError(
                f"A HEALPix table holds at most {_MOST_COLUMNS} planes. Export some epochs or bands at a "
                "time."
            )
        return WriteMap(
            fit_grid(sizes, [array], {dim: sizes[dim] for dim in whole}), array, f">{code}", path, healpix
        )

    @property
    def arrays(self) -> Iterable[Array]:
        return (self.array,)

    @property
    def lists_pixels(self) -> bool:
        return not (self.healpix and self.healpix.in_order_all_sky)

    @property
    def row(self) -> np.dtype[Any]:
        """Of a HEALPix table."""
        pixel = [("PIX", ">i8")] if self.lists_pixels else []
        return np.dtype([*pixel, ("values", self.dtype, (math.prod(self.grid.shape[:-1]),))])

    @property
    def size(self) -> int:
        if self.healpix:
            return self.grid.shape[-1] * self.row.itemsize
        return math.prod(self.grid.shape) * np.dtype(self.dtype).itemsize

    def blank_keys(self) -> list[str]:
        if self.dtype[1] == "f" or self.array.dtype.kind != "f":
            return []
        if not self.healpix:
            return ["BLANK"]
        return [f"TNULL{1 + self.lists_pixels + i}" for i in range(self.row["values"].shape[0])]

    def header(self, primary: bool) -> fits.Header:
        if self.healpix is None:
            header = (fits.PrimaryHDU if primary else fits.ImageHDU)(
                np.zeros((1,) * len(self.grid.shape), self.dtype)
            ).header
            header.update({f"NAXIS{i}": size for i, size in enumerate(reversed(self.grid.shape), 1)})
            return header
        columns = [fits.Column("PIX", "K")] if self.lists_pixels else []
        columns += [
            fits.Column(f"CHANNEL{i}", _FORMS[self.dtype[1:]]) for i in range(self.row["values"].shape[0])
        ]
        header, nside = fits.BinTableHDU.from_columns(columns).header, self.healpix.nside
        header.update(
            NAXIS2=self.grid.shape[-1], PIXTYPE="HEALPIX", ORDERING="NESTED", NSIDE=nside, HPX_CONV="GADF"
        )
        header.update(ORDER=nside.bit_length() - 1, FIRSTPIX=0, LASTPIX=12 * nside**2 - 1)
        header["INDXSCHM"], header["OBJECT"] = (
            ("EXPLICIT", "PARTIAL") if self.lists_pixels else ("IMPLICIT", "FULLSKY")
        )
        if self.healpix.frame_name:
            header["COORDSYS"] = COORDSYS[self.healpix.frame_name]
        return header

    def run(self, block: Block, cache: Cache, out: BlockOutput) -> Summary:
        values = self.array.aligned(block.region, self.grid.dims, cache)
        blank = values != values if self.dtype[1] != "f" else np.False_
        values = (np.where(blank, -1, values) if blank.any() else values).astype(self.dtype, order="C")
        corner = [part.start for part in block.region.values()]
        with open(self.path, "r+b") as file:
            if self.healpix:
                rows = np.empty(block.shape[-1], self.row)
                rows["values"] = values.reshape(-1, len(rows)).T
                if self.lists_pixels:
                    rows["PIX"] = self.healpix.numbers(block.region["cell"])
                file.seek(self.offset + corner[-1] * rows.itemsize)
                file.write(rows.data)
            else:
                for plane in np.ndindex(values.shape[:-2]):
                    place = np.add(corner, (*plane, 0, 0)[: len(corner)])
                    file.seek(
                        self.offset
                        + int(np.ravel_multi_index(tuple(place), self.grid.shape)) * values.itemsize
                    )
                    file.write(values[plane].data)
        return {"blanks": int(blank.sum())}
