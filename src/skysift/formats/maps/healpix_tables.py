"""HEALPix maps in tables or arrays: RING or NESTED, implicit, explicit, local or sparse."""

import copy
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import astropy.units as u
import numpy as np
from astropy.coordinates import angular_separation
from astropy_healpix import HEALPix
from numpy.typing import NDArray

from skysift.errors import InputError
from skysift.formats.files import FileArray
from skysift.formats.fits.hdus import Hdu
from skysift.formats.fits.raw import Bytes, column_values
from skysift.kernels.projections import ring_numbers
from skysift.kernels.types import Indices
from skysift.schema import Region
from skysift.sky.healpix import Cells, check_nside, disc, nside_of, numbers
from skysift.store.arrays import Cache

INDEX_COLUMNS = ("PIX", "PIXEL", "IPIX", "HPX", "HPXID", "HEALPIX")
LARGEST_SPARSE_SKY = 1 << 14
_CHANNEL = re.compile(r"(?i)(CHANNEL|ENERGY|BIN|BAND)_?(\d+)")
_GATHER = 1 << 17  # pixels for each mapping of the file


def to_nested(pixels: Any, nside: int, ring: bool) -> Indices:
    pixels = np.asarray(pixels, np.int64)
    return HEALPix(nside).ring_to_nested(pixels) if ring else pixels


def to_ring(cells: Cells, nside: int) -> Indices:
    pixels = np.empty(len(cells), np.int64)
    ring_numbers(nside.bit_length() - 1, np.ascontiguousarray(numbers(cells)), pixels)
    return pixels


@dataclass(frozen=True, eq=False)
class Dense:
    """A value for every pixel that the file lists, in each plane."""

    planes: Sequence[Bytes]  # each is rows by pixels in a row
    nside: int
    ring: bool
    cells: Cells
    places: Indices | None = None  # of each of `cells` in the file, if it does not hold the whole sky

    def take(self, plane: int, cells: Cells) -> NDArray[Any]:
        values = self.planes[plane]
        if self.places is not None:
            places = self.places[np.searchsorted(numbers(self.cells), numbers(cells))]
        elif self.ring:
            places = to_ring(cells, self.nside)
        else:
            places = numbers(cells)
        parts = np.split(places, range(_GATHER, len(places), _GATHER))
        width = values.shape[1]
        return np.concatenate(
            [values.take(np.divmod(part, width) if width > 1 else (part, 0)) for part in parts]
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*(plane.scaling.dtype(plane.dtype) for plane in self.planes))


@dataclass(frozen=True, eq=False)
class SparseValues:
    """Only the values that are not 0, sorted by plane and then by pixel."""

    starts: Indices  # of each plane
    pixels: Indices
    values: NDArray[Any]
    cells: Cells

    def take(self, plane: int, cells: Cells) -> NDArray[Any]:
        pixels, values = (a[self.starts[plane] : self.starts[plane + 1]] for a in (self.pixels, self.values))
        wanted, out = numbers(cells), np.zeros(len(cells), self.dtype)
        span = slice(*np.searchsorted(pixels, [wanted[0], wanted[-1] + 1]))
        places = np.searchsorted(wanted, pixels[span])
        hit = wanted[places] == pixels[span]
        out[places[hit]] = values[span][hit]
        return out

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype


class CellArray(FileArray):
    """A HEALPix map in NESTED order."""

    def __init__(self, file: Any, part: str, values: Dense | SparseValues, planes: dict[str, int]) -> None:
        super().__init__(file, part)
        self._values, self._cells, self.dtype = values, values.cells, values.dtype
        self.dims, self.shape = (*planes, "cell"), (*planes.values(), len(values.cells))

    def on(self, cells: Cells) -> "CellArray":
        """The same map on some of its pixels."""
        part = copy.copy(self)
        part._cells, part.shape = cells, (*self.shape[:-1], len(cells))
        return part

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        *leading, span = self.slices(region)
        planes: Any = np.asarray(
            np.arange(math.prod(self.shape[:-1])).reshape(self.shape[:-1])[tuple(leading)]
        )
        rows = [self._values.take(plane, self._cells[span]) for plane in planes.flat]
        return np.stack(rows).reshape(*planes.shape, -1)


def from_array(label: str, values: Bytes, ring: bool) -> Dense:
    """An array whose last axis is the whole sky."""
    *leading, pixels = values.shape
    nside = nside_of(pixels)
    if nside is None:
        raise InputError(
            f"{label} has {pixels:,} values along its last axis, which is no HEALPix sky of 12·NSIDE²."
        )
    strides = values.strides or tuple(
        values.dtype.itemsize * math.prod(values.shape[i + 1 :]) for i in range(len(values.shape))
    )
    planes = [
        Bytes(
            values.file,
            values.offset + int(np.dot(index, strides[:-1])),
            values.dtype,
            (pixels, 1),
            (strides[-1], 0),
            values.scaling,
        )
        for index in np.ndindex(*leading)
    ]
    return Dense(planes, check_nside(label, nside), ring, range(pixels))


def value_columns(hdu: Hdu) -> list[list[int]]:
    """The maps that a table offers: its numbered channels together, or else each other column."""
    names = hdu.columns
    channels = sorted(
        (int(match[2]), i) for i, name in enumerate(names) if (match := _CHANNEL.fullmatch(name))
    )
    if channels:
        return [[i for _, i in channels]]
    return [[i] for i, name in enumerate(names) if name.upper() not in INDEX_COLUMNS]


def is_sparse(hdu: Hdu) -> bool:
    return str(hdu.get("INDXSCHM")).upper() == "SPARSE" or {"CHANNEL", "VALUE"} <= {
        n.upper() for n in hdu.columns
    }


def from_table(hdu: Hdu, columns: list[int], nside: int | None, ring: bool) -> Dense:
    planes = [column_values(hdu, column, unseen=True) for column in columns]
    rows, width = planes[0].shape
    index = _column(hdu, *INDEX_COLUMNS)
    scheme = str(hdu.get("INDXSCHM", default="IMPLICIT" if index is None else "EXPLICIT")).upper()
    if scheme == "IMPLICIT" and index is not None and len(index) == rows * width:
        scheme = "EXPLICIT"
    if nside is None and scheme == "IMPLICIT":
        nside = nside_of(rows * width)
    nside = check_nside(str(hdu), nside)
    pixels = 12 * nside**2 if index is None else len(index)
    if len(planes) == 1 and width > 1 and rows == pixels:  # a spectrum in each row
        (whole,) = planes
        offsets = whole.offset + whole.dtype.itemsize * np.arange(width)
        planes = [
            Bytes(whole.file, int(at), whole.dtype, (rows, 1), whole.strides, whole.scaling) for at in offsets
        ]
    count = math.prod(planes[0].shape)
    if not count or any(plane.shape != planes[0].shape for plane in planes):
        raise InputError(f"{hdu} has no pixels, or columns of unlike lengths. Mend the table.")
    if scheme == "LOCAL":
        region = _region(hdu, nside, ring)
        if region is None or len(region) != count:
            raise InputError(
                f"{hdu}: its {count:,} LOCAL pixels do not fill its HPX_REG. Write it with EXPLICIT pixels."
            )
        listed = np.sort(to_ring(region, nside)) if ring else region
        index = listed if index is None else listed[_checked(hdu, index, len(listed))]
    elif index is None and count == pixels and scheme == "IMPLICIT":
        return Dense(planes, nside, ring, range(pixels))
    elif (
        index is None
        and scheme == "IMPLICIT"
        and hdu.number_of("LASTPIX", -2) - hdu.number_of("FIRSTPIX", 0) + 1 == count
    ):
        index = hdu.number_of("FIRSTPIX", 0) + np.arange(count)
    if index is None or len(index) != count:
        raise InputError(
            f"{hdu} holds {count:,} pixels where NSIDE {nside} has {12 * nside**2:,}, and no PIX column "
            "says which. Mend NSIDE, or add the column."
        )
    cells, places = np.unique(to_nested(_checked(hdu, index, 12 * nside**2), nside, ring), return_index=True)
    if len(cells) < count:
        raise InputError(f"{hdu} lists a pixel more than once. Sum or drop the repeated rows.")
    return Dense(planes, nside, ring, cells, places)


def from_sparse_table(hdu: Hdu, nside: int, ring: bool, planes: int | None) -> SparseValues:
    """Pixels that are not listed are 0 within HPX_REG, or on the whole sky if it has none."""
    sky = 12 * nside**2
    if (key := _column(hdu, "KEY")) is not None:
        channel, pixel = np.divmod(key, sky)
    else:
        channel, pixel = _column(hdu, "CHANNEL"), _column(hdu, *INDEX_COLUMNS)
    if pixel is None:
        raise InputError(f"{hdu} is SPARSE but has no PIX column. Mend the table.")
    pixel = to_nested(_checked(hdu, pixel, sky), nside, ring)
    region = _region(hdu, nside, ring, pixel)
    if region is None and nside > LARGEST_SPARSE_SKY:
        raise InputError(
            f"{hdu} is SPARSE over the whole sky at NSIDE {nside}, above {LARGEST_SPARSE_SKY}. Add HPX_REG."
        )
    cells = range(sky) if region is None else np.union1d(region, pixel)
    if (values := _column(hdu, "VALUE")) is None:
        raise InputError(f"{hdu} is SPARSE but has no VALUE column. Mend the table.")
    channel = np.zeros(len(pixel), np.int64) if channel is None else _checked(hdu, channel, planes or 1 << 16)
    order = np.lexsort((pixel, channel))
    channel, pixel = channel[order], pixel[order]
    if ((np.diff(channel) == 0) & (np.diff(pixel) == 0)).any():
        raise InputError(f"{hdu} lists a pixel more than once in one channel. Sum or drop the repeated rows.")
    starts = np.searchsorted(channel, np.arange((planes or channel.max(initial=0) + 1) + 1))
    return SparseValues(starts, pixel, values[order], cells)


def _column(hdu: Hdu, *names: str) -> Any:
    found = [i for i, name in enumerate(hdu.columns) if name.upper() in names]
    if found and not hdu.get("NAXIS2"):
        return np.empty(0, np.int64)
    return column_values(hdu, found[0], unseen=True).take(...).ravel() if found else None


def _checked(hdu: Hdu, index: NDArray[Any], limit: int) -> Indices:
    if not (fine := (index >= 0) & (index < limit) & (index == np.floor(index))).all():
        raise InputError(
            f"{hdu} lists the pixel or channel {index[~fine][0]}, outside 0 to {limit - 1}. Mend the table."
        )
    return index.astype(np.int64)


def _inclusive_disc(nside: int, lon: float, lat: float, radius: float, factor: int, ring: bool) -> Indices:
    """As HEALPix's own query_disc: pixels of which a part, `factor` times finer, may reach the disc."""

    def reach(level: int, cells: Indices, parts: int = 1) -> Any:
        dx, dy = (np.indices((parts, parts)).reshape(2, -1, 1) + 0.5) / parts
        centres = HEALPix(level, "nested").healpix_to_lonlat(cells, dx, dy)
        distance = angular_separation(*centres, lon * u.deg, lat * u.deg).to_value(u.deg)
        return (distance <= radius + _pixel_radius(level * parts)).any(axis=0)

    inside = disc(nside, lon, lat, radius)
    rim = np.setdiff1d(disc(nside, lon, lat, radius + _pixel_radius(nside)), inside, assume_unique=True)
    for order in range(1, 0 if ring else nside.bit_length()):  # in NESTED, each parent must reach it too
        rim = rim[reach(nside >> order, rim >> 2 * order)]
    return np.union1d(inside, rim[reach(nside, rim, factor)])


def _pixel_radius(nside: int) -> float:
    """The most degrees from a pixel's centre to its corner, which is at the edge of a polar cap."""
    corner = math.asin(1 - (1 - 1 / nside) ** 2 / 3)
    return math.degrees(angular_separation(math.pi / (4 * nside), math.asin(2 / 3), 0, corner))


def _region(hdu: Hdu, nside: int, ring: bool, listed: Any = ()) -> Indices | None:
    """The NESTED pixels of the header's region, which should hold those `listed`."""
    text = str(hdu.get("HPX_REG", "HPXREGION", default="")).upper().replace(" ", "")
    if text in ("", "NONE"):
        return None
    if match := re.fullmatch(r"DISK(_INC)?\(([-+.\dE]+),([-+.\dE]+),([+.\dE]+)(?:,([1-9]\d?))?\)", text):
        try:
            lon, lat, radius = map(float, match.groups()[1:4])
            if match[1]:
                return _inclusive_disc(nside, lon, lat, radius, int(match[5] or 4), ring)
            return disc(nside, lon, lat, radius)
        except ValueError:
            pass
    elif match := re.fullmatch(r"HPX_PIXEL\((RING|NESTED),(\d{1,9}),(\d{1,19})\)", text):
        # The format calls the first number an order, but gammapy writes an NSIDE.
        for coarse in (int(match[2]), 1 << min(int(match[2]), 40)):
            if coarse <= nside and not coarse & (coarse - 1) and int(match[3]) < 12 * coarse**2:
                children = (nside // coarse) ** 2
                first = to_nested(int(match[3]), coarse, match[1] == "RING") * children
                if (np.asarray(listed) // children == first // children).all():
                    return first + np.arange(children)
    raise InputError(
        f"{hdu}: the region {text} is not a DISK, DISK_INC or HPX_PIXEL that holds the map. Mend HPX_REG."
    )
