"""A cube or a result as one FITS file, written block by block."""

import dataclasses
import gzip
import math
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import dask
import numpy as np
import xarray as xr
from astropy.io import fits

from skysift import schema
from skysift.blocks.arrays import Broadcast
from skysift.blocks.drivers import Driver
from skysift.blocks.grid import Block, fit_grid
from skysift.blocks.passes import Maps, Pass, Summary
from skysift.blocks.source import CubeLike, Source
from skysift.errors import InputError
from skysift.formats.axes import CREATOR, Axis
from skysift.formats.single_file import writing_file
from skysift.options import Option, Overwrite, PathLike, checked, path
from skysift.sky.geometry import geometry_of
from skysift.sky.healpix import COORDSYS, HealpixGeometry
from skysift.sky.image import wcs_header
from skysift.store.arrays import Array, Cache
from skysift.store.reading import StoredArray
from skysift.version import __version__
from skysift.wording import in_ascii

_BLOCK = 2880
_FORMS = {"u1": "B", "i2": "I", "i4": "J", "i8": "K", "f4": "E", "f8": "D"}
_MOST_COLUMNS = 998


def _fits_path(value: Any) -> str:
    if (text := path(value)).lower().endswith((".bz2", ".xz", ".fz", ".zip", ".zarr")):
        raise ValueError("a FITS file, which only .gz compresses")
    return text


@checked
def to_fits(
    store: Annotated[CubeLike, Option("A cube or a result.", lambda store: store, "STORE")],
    output: Annotated[PathLike, Option("The FITS file; .gz compresses it.", _fits_path, "FILE", named=True)],
    *,
    overwrite: Overwrite = False,
) -> dict[str, Any]:
    """Write every map as an HDU of its name, with its WCS or HEALPix keywords and a table of its bands.

    Images open in ds9. HEALPix maps are NESTED tables with a column for each band. Masked values
    are NaN, or BLANK in counts.
    """
    source = Source.of(store)
    geometry = geometry_of(source.coords)
    healpix = geometry if isinstance(geometry, HealpixGeometry) else None
    arrays = {
        name: array
        for name, array in source.arrays.items()
        if array.dtype.kind in "buif" and all(array.shape)
    }
    if not arrays:
        raise InputError(f"{source.label} holds no maps to write. Name a cube or a result.")
    first = [name for name in ("counts", "signed_logp", "ts") if name in arrays]
    tables: dict[tuple[str, ...], fits.BinTableHDU] = {}
    names = []
    with writing_file(output, overwrite, source.origins) as partial:
        with open(partial, "wb") as file:
            if healpix:
                file.write(_stamped(fits.PrimaryHDU().header, source).tostring().encode())
            for name in dict.fromkeys([*first, *arrays]):
                array = arrays[name]
                if name in ("model", "mask", "exposure") or name.startswith(
                    schema.COMPONENT
                ):  # FITS does not broadcast
                    on_sky = {
                        dim: size
                        for dim, size in arrays.get("counts", array).sizes.items()
                        if dim in schema.SPATIAL
                    }
                    array = (
                        array if set(on_sky) <= set(array.dims) else Broadcast(array, array.sizes | on_sky)
                    )

                sizes = {dim: array.sizes[dim] for dim in schema.in_order(array.dims)} or {"value": 1}
                sky = ["cell"] if healpix and "cell" in sizes else [dim for dim in ("y", "x") if dim in sizes]
                sky = sky if sky or geometry else list(sizes)[-2:]
                step = _Write.of(array, sizes, partial, healpix if sky == ["cell"] else None)
                header = step.header(primary=not file.tell())
                names.append(in_ascii(name).upper()[:60])
                header["EXTNAME"] = names[-1]
                if geometry and sky == ["y", "x"]:
                    header.update(wcs_header(geometry.wcs()))  # type: ignore[union-attr]
                    header.remove("WCSAXES", ignore_missing=True)
                if units := source.variable_attrs[name].get("units"):
                    header["BUNIT"] = in_ascii(units)
                _link_bands(header, {d: n for d, n in sizes.items() if d not in sky}, source.coords, tables)
                _append(file, header if file.tell() else _stamped(header, source), step)
        for table in tables.values():
            fits.append(partial, table.data, table.header, verify=False)
        if os.fspath(output).lower().endswith((".gz", ".ftz")):
            _compress(partial)
    return {"hdus": [*names, *(table.name for table in tables.values())]}


def _append(file: Any, header: fits.Header, step: "_Write") -> None:
    """The data first, since only they show whether the header needs a blank value."""
    keys = step.blank_keys()
    header.extend([("", "")] * len(keys), useblanks=False, end=True, strip=False)
    start = file.tell()
    offset = start + len(header.tostring())
    file.truncate(end := offset + -(-step.size // _BLOCK) * _BLOCK)
    with dask.config.set(scheduler="threads"):  # the file is on this machine
        summary = Driver("export")(dataclasses.replace(step, offset=offset))
    if summary["blanks"]:
        header.update(dict.fromkeys(keys, -1))  # these take the place of the blank cards
    file.write(header.tostring().encode())
    file.seek(end)


@dataclass(frozen=True, eq=False)
class _Write(Pass):
    """Blocks span whole rows of an image or a table, so each is a few runs of bytes."""

    array: Array
    dtype: str
    path: str
    healpix: HealpixGeometry | None
    offset: int = 0

    working_bytes = 32

    @staticmethod
    def of(array: Array, sizes: dict[str, int], path: str, healpix: HealpixGeometry | None) -> "_Write":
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
        return _Write(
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

    def run(self, block: Block, cache: Cache, out: Maps) -> Summary:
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


def _link_bands(
    header: fits.Header,
    sizes: dict[str, int],
    coords: xr.Dataset,
    tables: dict[Any, fits.BinTableHDU],
) -> None:
    """Describe the other axes in a gamma-astro-data-formats table, whose first axis varies fastest."""
    axes = [Axis.from_coords(coords, dim, size) for dim, size in reversed(sizes.items())]
    if "energy_min" in coords and not coords["energy_min"].dims:
        band = Axis.from_coords(coords, "energy", 1)
        if axes and band.units:
            header.update(
                E_MIN=float(coords["energy_min"]),
                E_MAX=float(coords["energy_max"]),
                EUNIT=in_ascii(band.units),
            )
        axes = axes or [band]
    if not axes:
        return
    if tuple(sizes) not in tables:
        index = np.unravel_index(
            np.arange(math.prod(a.size for a in axes)), [a.size for a in axes], order="F"
        )
        columns, cards = [fits.Column("CHANNEL", "K", array=np.arange(len(index[0])))], {"CREATOR": CREATOR}
        for number, (axis, rows) in enumerate(zip(axes, index, strict=True), 1):
            stem = in_ascii(axis.name).upper().replace(",", "_")
            named = {
                stem if axis.points is not None else f"{stem}_INDEX": np.arange(axis.size)
                if axis.points is None
                else axis.points
            }
            if axis.low is not None and axis.high is not None:
                stem = "E" if axis.name == "energy" else stem
                named = {f"{stem}_MIN": axis.low, f"{stem}_MAX": axis.high}
            units = axis.units and in_ascii(axis.units)
            columns += [fits.Column(name, "D", units, array=values[rows]) for name, values in named.items()]
            cards[f"AXCOLS{number}"] = ",".join(named)
            if axis.name == "energy" and axis.centres is not None and (axis.centres > 0).all():
                cards[f"INTERP{number}"] = "log"
        name = "BANDS" + (str(len(tables) + 1) if tables else "")
        tables[tuple(sizes)] = fits.BinTableHDU.from_columns(columns, fits.Header(cards), name=name)
    table = tables[tuple(sizes)]
    header["BANDSHDU"] = table.name
    if sizes:
        header.update(table.header["AXCOLS*"])


def _stamped(header: fits.Header, source: Source) -> fits.Header:
    header["CREATOR"] = f"{CREATOR} {__version__}"
    for key in ("command", "options", "input"):
        if value := source.attrs.get(f"skysift_{key}"):
            header.add_history(in_ascii(f"{key}: {value}")[:2000])
    return header


def _compress(path: str) -> None:
    with open(path, "rb") as plain:
        os.remove(path)
        with open(path, "wb") as file, gzip.GzipFile("", "wb", 4, file, mtime=0) as packed:
            shutil.copyfileobj(plain, packed, 1 << 20)
