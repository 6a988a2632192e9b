"""A cube or a result as one FITS file, written block by block."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any

import dask
import numpy as np
import xarray as xr
from astropy.io import fits

from skysift import schema
from skysift.config.options import Option, Overwrite, PathLike, checked, path
from skysift.cube.arrays import Broadcast
from skysift.cube.contents import Contents, CubeLike
from skysift.engine.runners import Runner
from skysift.errors import InputError
from skysift.formats.export.map_data import WriteMap
from skysift.formats.fits.axes import Axis
from skysift.sky.geometry import geometry_of
from skysift.sky.healpix import HealpixGeometry
from skysift.sky.image import wcs_header
from skysift.sky.physical import physical_cards
from skysift.store.arrays import Array
from skysift.store.single_file import claimed_file
from skysift.version import CREATOR, __version__
from skysift.wording import in_ascii

_BLOCK = 2880
_MJDREF = 51544  # any day serves but 0, which stands for an unknown reference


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
    source = Contents.of(store)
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
    with claimed_file(output, "maps", overwrite, source.origins) as out, out.writing() as partial:
        with open(partial, "wb") as file:
            if healpix:
                file.write(_stamped(fits.PrimaryHDU().header, source, out.seal).tostring().encode())
            for name in dict.fromkeys([*first, *arrays]):
                array = arrays[name]
                if schema.is_variable(name):  # FITS does not broadcast
                    array = _spread(name, arrays)

                sizes = {dim: array.sizes[dim] for dim in schema.in_order(array.dims)} or {"value": 1}
                sky = ["cell"] if healpix and "cell" in sizes else [dim for dim in ("y", "x") if dim in sizes]
                sky = sky if sky or geometry else list(sizes)[-2:]
                writer = WriteMap.of(array, sizes, partial, healpix if sky == ["cell"] else None)
                header = writer.header(primary=not file.tell())
                names.append(in_ascii(name).upper()[:60])
                header["EXTNAME"] = names[-1]
                if geometry and sky == ["y", "x"]:
                    header.update(wcs_header(geometry.wcs()))  # type: ignore[union-attr]
                    header.remove("WCSAXES", ignore_missing=True)
                if sky == ["y", "x"]:
                    header.update(physical_cards(source.coords))
                if units := source.units(name):
                    header["BUNIT"] = in_ascii(units)
                _state_period(header, source.coords)
                _link_bands(header, {d: n for d, n in sizes.items() if d not in sky}, source.coords, tables)
                _append(file, header if file.tell() else _stamped(header, source, out.seal), writer)
        for table in tables.values():
            fits.append(partial, table.data, table.header, verify=False)
    return {"hdus": [*names, *(table.name for table in tables.values())]}


def _spread(name: str, arrays: Mapping[str, Array]) -> Array:
    """A cube's variable over the whole sky, and an uncertainty also over the model's bands and epochs."""
    array = arrays[name]
    sizes = {dim: size for dim, size in arrays.get("counts", array).sizes.items() if dim in schema.SPATIAL}
    if name == "uncertainty":
        for other, model in arrays.items():
            if other == "model" or other.startswith(schema.COMPONENT):
                sizes |= model.sizes
    return array if set(sizes) <= set(array.dims) else Broadcast(array, array.sizes | sizes)


def _append(file: Any, header: fits.Header, writer: WriteMap) -> None:
    """The data first, since only they show whether the header needs a blank value."""
    keys = writer.blank_keys()
    header.extend([("", "")] * len(keys), useblanks=False, end=True, strip=False)
    start = file.tell()
    offset = start + len(header.tostring())
    file.truncate(end := offset + -(-writer.size // _BLOCK) * _BLOCK)
    with dask.config.set(scheduler="threads"):  # the file is on this machine
        summary = Runner("export").summary(dataclasses.replace(writer, offset=offset))
    if summary["blanks"]:
        header.update(dict.fromkeys(keys, -1))  # these take the place of the blank cards
    file.write(header.tostring().encode())
    file.seek(end)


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
        columns = [fits.Column("CHANNEL", "K", array=np.arange(len(index[0])))]
        cards: dict[str, Any] = {"CREATOR": CREATOR}
        for number, (axis, rows) in enumerate(zip(axes, index, strict=True), 1):
            axis, clock = _on_clock(axis)
            cards |= clock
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


def _on_clock(axis: Axis) -> tuple[Axis, dict[str, Any]]:
    """MJD is no FITS unit, so dates become days since a reference, with the cards that state it."""
    if (axis.name, axis.units) != ("time", "MJD"):
        return axis, {}
    cards = {"MJDREFI": _MJDREF, "MJDREFF": 0.0, "TIMESYS": "TT", "TIMEUNIT": "d"}
    return axis.converted(lambda mjd: mjd - _MJDREF, "d"), cards


def _state_period(header: fits.Header, coords: xr.Dataset) -> None:
    """The start and end of a single epoch, which has no axis."""
    if "time_min" not in coords or coords["time_min"].dims:
        return
    epoch, clock = _on_clock(Axis.from_coords(coords, "time", 1))
    if epoch.units and epoch.low is not None and epoch.high is not None and epoch.low < epoch.high:
        header.remove("MJDREF", ignore_missing=True)  # the WCS's, which is 0
        header.update(clock, TSTART=epoch.low[0], TSTOP=epoch.high[0], TIMEUNIT=in_ascii(epoch.units))


def _stamped(header: fits.Header, source: Contents, seal: str) -> fits.Header:
    header["CREATOR"] = f"{CREATOR} {__version__}"
    header["SEAL"] = seal
    for key in ("command", "options", "input"):
        if value := source.attrs.get(f"skysift_{key}"):
            header.add_history(in_ascii(f"{key}: {value}")[:2000])
    return header
