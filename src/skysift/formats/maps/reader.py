"""One map of a file, whatever its form, with its geometry and its other axes."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from skysift.cube.arrays import Broadcast
from skysift.cube.contents import Contents
from skysift.errors import InputError, OptionError
from skysift.formats.files import InputFile
from skysift.formats.fits.axes import Axis
from skysift.formats.fits.clocks import dated
from skysift.formats.fits.hdus import Hdu, find_hdu, listing, read_hdus
from skysift.formats.fits.raw import Bytes, ImageArray, column_values, image_values, npy_values
from skysift.formats.maps import healpix_tables as tables
from skysift.formats.maps.axis_headers import bands_table, read_axes, table_columns
from skysift.formats.maps.sky_headers import image_geometry, physical_axes, sky_axes, unread_distortion
from skysift.formats.naming import Src, names_store
from skysift.formats.regions.reading import (
    RegionFile,
    is_region_text,
    read_regions,
    region_table,
    table_regions,
)
from skysift.schema import SPATIAL, in_order, is_variable
from skysift.sky.geometry import Geometry, evenly_spaced, geometry_of
from skysift.sky.healpix import HealpixGeometry, check_nside, frame_name, nside_of
from skysift.sky.image import ImageGeometry
from skysift.sky.physical import Physical, physical_of
from skysift.store.arrays import Array
from skysift.store.scratch import Scratch

# The HDU names that say what a map is for.
ROLES = {
    "counts": ("COUNTS", "COUNT", "CNTS", "COUNTS_MAP", "COUNT MAP"),
    "model": ("BACKGROUND", "MODEL", "NPRED", "BKG", "BKGMAP"),
    "exposure": ("EXPOSURE", "EXPMAP", "HPXEXPOSURES"),
    "mask": ("MASK_SAFE", "MASK"),
    "uncertainty": ("UNCERTAINTY",),
    "psf_scale": ("PSF_SCALE",),
}
MOST_AXES = 4  # beside the sky's


@dataclass(frozen=True, eq=False)
class MapGrid:
    """What other maps must agree with."""

    label: str
    geometry: Geometry
    axes: tuple[Axis, ...] = ()
    band: Axis | None = None  # of a map with no energy axis
    # Where a distortion cannot be read, `geometry` has no sky. The rest of the WCS still tells grids apart.
    undistorted: Geometry | None = None
    physical: Physical | None = None

    @staticmethod
    def of_cube(label: str, coords: xr.Dataset, sizes: Mapping[str, int]) -> "MapGrid":
        """From a cube's coordinates. A bare image has a grid too."""
        geometry = geometry_of(coords)
        if geometry is None and not {"y", "x"} <= set(sizes):
            raise InputError(
                f"{label} has neither y and x nor a HEALPix geometry, so no map fits it. Rename its axes."
            )
        if geometry is None:
            numbered = (evenly_spaced(coords, dim) if dim in coords else None for dim in "yx")
            geometry = ImageGeometry(
                "", *(run or range(sizes[dim]) for run, dim in zip(numbered, "yx", strict=True))
            )
        axes = [Axis.from_coords(coords, dim, sizes[dim]) for dim in in_order(sizes) if dim not in SPATIAL]
        band = Axis.from_coords(coords, "energy", 1)  # a single band keeps its edges as scalars
        has_band = "energy" not in sizes and band.low is not None
        return MapGrid(label, geometry, tuple(axes), band if has_band else None, None, physical_of(coords))

    def axis(self, name: str) -> Axis | None:
        return next((axis for axis in self.axes if axis.name == name), None)

    def coords(self) -> xr.Dataset:
        """Those of a cube on this grid."""
        coords = self.geometry.coords() | (self.band.coords(scalar=True) if self.band else {})
        for dim, physical in zip("xy", self.physical or (), strict=False):
            coords[dim].attrs |= physical.attrs()
        return xr.Dataset(coords=coords | {k: v for axis in self.axes for k, v in axis.coords().items()})


@dataclass(frozen=True, eq=False, kw_only=True)
class SkyMap(MapGrid):
    array: Array
    units: str | None = None  # as the header states them, which may be no unit at all
    headers: tuple[Hdu, list[Hdu]] | None = None  # its own, and all of its file
    stored_period: Axis | None = None  # of a map from a store

    @property
    def period(self) -> Axis | None:
        """When it was observed. Read on demand, so that an odd clock stops no map whose times go unused."""
        return _period(*self.headers) if self.headers else self.stored_period


@dataclass
class MapReader:
    """Opens each file once. `ordering` and `frame` serve HEALPix maps that do not state their own.

    `resample` says whether maps on other grids are brought to that of the counts, and is None where that
    cannot be asked for.
    """

    scratch: Scratch = field(default_factory=Scratch)
    ordering: str | None = None
    frame: str | None = None
    resample: bool | None = None
    stores: dict[str, Contents] = field(default_factory=dict)  # those that it has opened
    _files: dict[str, tuple[InputFile, list[Hdu]]] = field(default_factory=dict)
    _needed: set[str] = field(default_factory=set)
    _overruled: dict[str, str] = field(default_factory=dict)

    def hdus(self, path: str) -> tuple[InputFile, list[Hdu]]:
        if path not in self._files:
            file = InputFile.open(path, self.scratch)
            self._files[path] = file, read_hdus(file) if file.is_fits else []
        return self._files[path]

    def store(self, path: str) -> Contents | None:
        """None if the path is a file's."""
        if path not in self.stores and path not in self._files and names_store(path):
            self.stores[path] = Contents.of(path)
        return self.stores.get(path)

    def map_names(self, path: str) -> set[str]:
        """Those of a file's HDUs that hold maps, or of a store's variables, in upper case."""
        if (store := self.store(path)) is not None:
            arrays = store.arrays.items()
            return {
                name.upper() for name, array in arrays if set(array.dims) & set(SPATIAL) or is_variable(name)
            }
        return {hdu.name for hdu in self.hdus(path)[1] if is_map(hdu)}

    def regions(self, src: Src) -> RegionFile | None:
        """None if it is a map."""
        if self.store(src.path) is not None:
            return None
        if src.path not in self._files and is_region_text(src.path):
            return read_regions(src)
        hdus = self.hdus(src.path)[1]
        table = region_table(hdus, src.hdu) if hdus and (src.hdu or not any(map(is_map, hdus))) else None
        return None if table is None else table_regions(table)

    def read(self, src: Src, role: str, like: Geometry | None = None) -> SkyMap:
        """`role` is the option that named it. `like` is the grid that it is expected on."""
        if (store := self.store(src.path)) is not None:
            return self._variable(store, src, role)
        file, hdus = self.hdus(src.path)
        if not file.is_fits and src.hdu is None:
            return self._array(file, like)
        hdu = find_hdu(hdus or read_hdus(file), src.hdu) if src.hdu else _obvious(hdus, role)
        if not is_map(hdu) and not (hdu.shape and self.ordering in ("ring", "nested")):
            way = (
                "Bin events with `skysift bin`"
                if hdu.name == "EVENTS"
                else f"Name one of these: {_maps_in(hdus)}"
            )
            raise InputError(f"{hdu} holds no image or HEALPix map. {way}.")
        if hdu.shape is None:
            return self._table(hdu, hdus, src.column, role)
        if src.column is not None:
            raise InputError(
                f"{src}: an image has no columns, and sections are not read. Ingest it whole, then take a "
                "cutout."
            )
        found = self._image(hdu, hdus)
        if isinstance(found.geometry, ImageGeometry):
            for name in ("frame", "ordering"):
                if getattr(self, name) not in (None, "none"):
                    self._overruled[name] = (
                        f"--{name} is for HEALPix maps, but {hdu} is an image. Drop the option."
                    )
        return found

    def check_options(self) -> None:
        """Refuse an option that contradicts a header, unless another file needed it."""
        for name, message in self._overruled.items():
            if name not in self._needed:
                raise OptionError(message)

    def _stated(self, name: str, label: str, stated: str | None) -> str | None:
        given = getattr(self, name)
        if stated is None:
            self._needed.add(name)
        elif given not in (None, stated):
            self._overruled[name] = (
                f"{label} says that its {name} is {stated}, but --{name} says {given}. Drop the option."
            )
        return stated or given

    def _is_ring(self, label: str, hdu: Hdu | None) -> bool:
        stated = str(hdu.get("ORDERING", default="")).lower() if hdu else ""
        ordering = self._stated("ordering", label, {"ring": "ring", "nest": "nested"}.get(stated[:4]))
        if ordering not in ("ring", "nested"):
            raise InputError(
                f"{label} looks like a HEALPix map but does not say in which order, and the wrong one gives "
                "noise. Add --ordering ring or --ordering nested, with --frame; or --ordering none for a "
                "plain image."
            )
        return ordering == "ring"

    def _healpix(self, label: str, hdu: Hdu | None, nside: int, cells: Any) -> HealpixGeometry:
        stated = frame_name(str(hdu.get("COORDSYS", "SKYCOORD", default=""))) if hdu else None
        return HealpixGeometry(nside, self._stated("frame", label, stated), cells)

    def _variable(self, store: Contents, src: Src, role: str) -> SkyMap:
        name, array = _variable_for(store, src, role)
        grid = MapGrid.of_cube(f"{store.label}[{name}]", store.coords, array.sizes)
        if not set(grid.geometry.sizes) <= set(array.dims):
            array = Broadcast(array, array.sizes | grid.geometry.sizes)
        geometry = grid.geometry
        if isinstance(geometry, HealpixGeometry):
            geometry = dataclasses.replace(
                geometry, frame_name=self._stated("frame", grid.label, geometry.frame_name)
            )
        period = Axis.from_coords(store.coords, "time", 1)
        return SkyMap(
            grid.label,
            geometry,
            grid.axes,
            grid.band,
            physical=grid.physical,
            array=array,
            units=store.units(name),
            stored_period=None if period.low is None else period,
        )

    def _array(self, file: InputFile, like: Geometry | None) -> SkyMap:
        shape = npy_values(file).shape
        # An image may be 768 pixels wide, but is then not just a few rows high.
        suspect = nside_of(shape[-1]) and (len(shape) == 1 or 32 * shape[-2] <= shape[-1])
        healpix = (
            isinstance(like, HealpixGeometry)
            if like
            else self.ordering in ("ring", "nested") or (suspect and not self.ordering)
        )
        leading = shape[: -1 if healpix or len(shape) == 1 else -2]
        if len(leading) > 2:
            raise InputError(
                f"{file.label} has the shape {shape}, but a cube has at most time and energy beside the sky."
            )
        axes = tuple(map(Axis, ("time", "energy")[2 - len(leading) :], leading))
        if healpix or len(shape) == 1:
            return self._whole_sky(file.label, None, npy_values(file, unseen=True), axes, None)
        array = ImageArray(npy_values(file), "", (*(axis.name for axis in axes), "y", "x"))
        return SkyMap(file.label, ImageGeometry.of(None, shape), axes, array=array)

    def _whole_sky(
        self, label: str, hdu: Hdu | None, values: Bytes, axes: Sequence[Axis], band: Axis | None
    ) -> SkyMap:
        tables.from_array(label, values, False)  # a wrong length is the better thing to report
        dense = tables.from_array(label, values, self._is_ring(label, hdu))
        array = tables.CellArray(
            values.file, f"{hdu and hdu.number}", dense, {axis.name: axis.size for axis in axes}
        )
        return SkyMap(
            label, self._healpix(label, hdu, dense.nside, dense.cells), tuple(axes), band, array=array
        )

    def _image(self, hdu: Hdu, hdus: list[Hdu]) -> SkyMap:
        shape, table = hdu.shape or (), bands_table(hdu, hdus)
        lengths = dict(enumerate(reversed(shape), 1))
        if (_is_healpix(hdu) or len(shape) == 1) and isinstance(
            values := image_values(hdu, unseen=True), Bytes
        ):
            axes, band = read_axes(hdu, table, {n: size for n, size in lengths.items() if n > 1})
            found = self._whole_sky(str(hdu), hdu, values, axes[::-1], band)
            return dataclasses.replace(found, units=hdu.get("BUNIT"), headers=(hdu, hdus))
        x, y = sky_axes(hdu) or (1, 2)
        others = {number: size for number, size in lengths.items() if number not in (x, y)}
        if len(others) > MOST_AXES:
            raise InputError(
                f"{hdu} has {len(shape)} axes, but at most {MOST_AXES + 2} are read. Write a part of it."
            )
        axes, band = read_axes(hdu, table, others)
        # An axis of length 1 with nothing to say, such as STOKES, is padding.
        kept = {
            n: a
            for n, a in zip(others, axes, strict=True)
            if a.size > 1 or a.low is not None or hdu.get("BANDSHDU")
        }
        names = {x: "x", y: "y", **{number: axis.name for number, axis in kept.items()}}
        array = ImageArray(image_values(hdu), str(hdu.number), tuple(names.get(n) for n in reversed(lengths)))
        geometry, undistorted = image_geometry(hdu, (x, y), (lengths[y], lengths[x])), None
        if keyword := unread_distortion(hdu):
            warnings.warn(
                f"{hdu} has a distortion ({keyword}) that skysift cannot apply, so it gives no sky "
                "positions, only pixels. To get them, replace the distortion with SIP polynomials.",
                stacklevel=2,
            )
            geometry, undistorted = ImageGeometry.of(None, (lengths[y], lengths[x])), geometry
        return SkyMap(
            str(hdu),
            geometry,
            tuple(kept.values())[::-1],
            band,
            undistorted,
            physical_axes(hdu, (x, y)),
            array=array,
            units=hdu.get("BUNIT"),
            headers=(hdu, hdus),
        )

    def _table(self, hdu: Hdu, hdus: list[Hdu], column: str | None, role: str) -> SkyMap:
        if _is_multi_order(hdu):
            raise InputError(
                f"{hdu} is a multi-order (NUNIQ) HEALPix map, whose pixels differ in size, but a cube has "
                "one NSIDE. Flatten it to one NSIDE, in RING or NESTED order."
            )
        table = bands_table(hdu, hdus)
        if not _is_healpix(hdu):
            raise InputError(
                f"{hdu} is a sparse image. Write it as an ordinary one, with gammapy's Map.write."
            )
        nside, order = hdu.number_of("NSIDE"), hdu.number_of("ORDER", -1)
        if table and "NSIDE" in (columns := table_columns(table)) and len(columns["NSIDE"][0]):
            read_axes(hdu, table, {})  # which refuses bands of unlike NSIDE
            nside = nside or int(columns["NSIDE"][0].flat[0])
        nside = nside or (2 ** int(order) if 0 <= order < 64 else None)
        ring, units = self._is_ring(str(hdu), hdu), hdu.get("BUNIT")
        values: tables.Dense | tables.SparseValues
        if tables.is_sparse(hdu):
            nside, chosen = check_nside(str(hdu), nside), []
            values = tables.from_sparse_table(hdu, nside, ring, table.get("NAXIS2") if table else None)
            planes = len(values.starts) - 1
        else:
            chosen = _columns(hdu, column, role)
            values = tables.from_table(hdu, chosen, nside, ring)
            nside, planes, units = values.nside, len(values.planes), hdu.get(f"TUNIT{chosen[0] + 1}", "BUNIT")
        axes, band = read_axes(hdu, table, {2: planes} if planes > 1 or hdu.get("AXCOLS1") else {})
        array = tables.CellArray(
            hdu.file, f"{hdu.number} {chosen}", values, {a.name: a.size for a in reversed(axes)}
        )
        geometry = self._healpix(str(hdu), hdu, nside, values.cells)
        return SkyMap(
            str(hdu), geometry, tuple(axes[::-1]), band, array=array, units=units, headers=(hdu, hdus)
        )


def is_map(hdu: Hdu) -> bool:
    if hdu.shape is None:
        return _is_healpix(hdu) or _is_multi_order(hdu) or hdu.get("WCSSHAPE") is not None
    return math.prod(hdu.shape) > 0 and (len(hdu.shape) > 1 or (bool(hdu.shape) and _is_healpix(hdu)))


def _is_healpix(hdu: Hdu) -> bool:
    if str(hdu.get("PIXTYPE")).upper() == "HEALPIX":
        return True
    return hdu.shape is None and hdu.get("NSIDE") is not None and hdu.get("ORDERING") is not None


def _is_multi_order(hdu: Hdu) -> bool:
    if ordering := hdu.get("ORDERING"):
        return str(ordering).upper() == "NUNIQ"
    return "UNIQ" in (name.upper() for name in hdu.columns)


def _variable_for(store: Contents, src: Src, role: str) -> tuple[str, Array]:
    """The variable that is named, or named for the role, or else a store's only map if it has no role."""
    maps = {name: array for name, array in store.arrays.items() if array.dtype.kind in "buif"}
    if (model := store.model()) is not None:
        maps["model"] = model
    wanted = src.hdu or role
    names = [name for name in maps if name == wanted] or [
        name for name in maps if name.upper() == wanted.upper()
    ]
    if not names and not src.hdu and len(maps) == 1 and not set(maps) & set(ROLES):
        names = list(maps)
    if not names or src.column:
        example = f"{store.label}[{next(iter(maps), 'NAME')}]"
        raise InputError(
            f"{store.label} has no {src.column or wanted}, but {', '.join(maps) or 'no map at all'}. Name a "
            f"variable, as in --{role.replace('_', '-')} '{example}'."
        )
    return names[0], maps[names[0]]


def _obvious(hdus: list[Hdu], role: str) -> Hdu:
    """The HDU named for the role, or else the only map of the sky. The primary may be anything."""
    maps = [hdu for hdu in hdus if is_map(hdu)] or [hdu for hdu in hdus if hdu.shape]
    label = hdus[0].file.label
    maps = _without_detector_images(maps, role)
    if len(named := [hdu for hdu in maps if hdu.name in ROLES.get(role, ())]) == 1:
        return named[0]
    maps = named or maps
    if any(hdu.name == "EVENTS" for hdu in hdus):
        image = f", or name its image, as in '{maps[0]}'" if maps else ""
        raise InputError(f"{label} is an event list. Make a cube of it with `skysift bin`{image}.")
    if not maps:
        raise InputError(f"{label} holds no image or HEALPix map, only: {listing(hdus)}. Check the path.")
    if len(maps) > 1:
        likely = next((hdu for hdu in maps if role == "counts" and hdu.name in ("ON", "N_ON")), maps[0])
        raise InputError(
            f"{label} holds several maps, and which is the {role} is not obvious. The candidates are: "
            f"{listing(maps)}. Name one, as in --{role.replace('_', '-')} '{likely}'."
        )
    return maps[0]


def _without_detector_images(maps: list[Hdu], role: str) -> list[Hdu]:
    """Beside a sky image, eSASS may write one in detector coordinates, and Hubble its distortion tables."""
    sky_shapes = {hdu.shape[-2:] for hdu in maps if hdu.shape and sky_axes(hdu)}

    def may_be_on_sky(hdu: Hdu) -> bool:
        if hdu.shape is None or _is_healpix(hdu) or sky_axes(hdu):
            return True
        # Some pipelines write the WCS in only one of the HDUs that share it.
        return hdu.get("CTYPE1") is None and hdu.shape[-2:] in sky_shapes

    if not sky_shapes:
        return maps
    return [hdu for hdu in maps if may_be_on_sky(hdu) or hdu.name in ROLES.get(role, ())]


def _maps_in(hdus: list[Hdu]) -> str:
    return listing([hdu for hdu in hdus if is_map(hdu)]) or "(it has none)"


def _columns(hdu: Hdu, wanted: str | None, role: str) -> list[int]:
    names = [name.upper() for name in hdu.columns]
    if wanted is not None and wanted.upper() in names:
        return [names.index(wanted.upper())]
    offered = tables.value_columns(hdu)
    named = [columns for columns in offered if names[columns[0]] in ROLES.get(role, ())]
    if wanted is None and len(named or offered) == 1:
        return (named or offered)[0]
    if wanted is None and role == "counts" and offered:
        samples = [column_values(hdu, columns[0], unseen=True).take(slice(0, 4096)) for columns in offered]
        if all(np.any((values < 0) | (values % 1 > 0)) for values in samples):
            return offered[0]  # none holds counts, which the check of its values will say
    raise InputError(
        f"{hdu} has the columns {', '.join(hdu.columns[:30])}, and which is the {role} is not clear. "
        f"Name one, as in --{role.replace('_', '-')} '{hdu}[{hdu.columns[-1] if names else 'NAME'}]'."
    )


def _period(hdu: Hdu, hdus: list[Hdu]) -> Axis | None:
    """From TSTART to TSTOP, or else from the first good time to the last.

    It is in MJD if the file gives its reference time, or else on the mission's clock.
    """
    good_times = [other for other in hdus if other.name == "GTI"]
    for part in (hdu, hdus[0], *good_times):
        ends = [part.get("TSTART"), part.get("TSTOP")]
        if all(isinstance(value, int | float) for value in ends) and ends[1] > ends[0]:
            low, high = np.array(ends, np.float64)[:, None]
            return dated(Axis("time", 1, low, high, None, str(part.get("TIMEUNIT", default="s"))), part)
    spans = [span for table in good_times if (span := _good_span(table, hdus[0]))]
    if not spans:
        return None
    low, high = np.concatenate([[span.low, span.high] for span in spans], axis=1)
    return Axis("time", len(spans), low, high, None, spans[0].units).span()


def _good_span(table: Hdu, primary: Hdu) -> Axis | None:
    if not {"START", "STOP"} <= {name.upper() for name in table.columns} or not table.get("NAXIS2"):
        return None
    columns = table.table()
    (start, unit), (stop, _) = columns["START"], columns["STOP"]
    low, high = np.array([[start.min()], [stop.max()]], np.float64)
    span = Axis("time", 1, low, high, None, unit or str(table.get("TIMEUNIT", default="s")))
    return dated(dated(span, table), primary) if low < high else None  # either may state the reference
