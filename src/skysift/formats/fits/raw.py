"""Arrays read straight from a file's bytes, a region at a time, so that memory never holds the whole."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skysift.errors import InputError
from skysift.formats.files import FileArray, InputFile
from skysift.formats.fits.hdus import Hdu
from skysift.schema import Region, extent
from skysift.store.arrays import Cache

UNSEEN = -1.6375e30  # HEALPix's blank
_BITPIX = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}


@dataclass(frozen=True)
class Scaling:
    """BSCALE, BZERO and BLANK, or their like in a table."""

    scale: float = 1
    zero: float = 0
    blank: int | None = None
    unseen: bool = False

    @staticmethod
    def of(hdu: Hdu, scale: str, zero: str, blank: str, unseen: bool = False) -> "Scaling":
        return Scaling(hdu.number_of(scale, 1), hdu.number_of(zero, 0), hdu.number_of(blank), unseen)

    def dtype(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """A type that holds any value."""
        blank = self.blank if self.blank is not None and stored.kind in "iu" else 0
        return self(np.array([blank]).astype(stored)).dtype

    def __call__(self, raw: NDArray[Any]) -> NDArray[Any]:
        """A native copy with physical values, and NaN for blanks."""
        values = stored = raw.astype(raw.dtype.newbyteorder("="))
        whole = stored.dtype.kind in "iu"
        if whole and self.scale == 1 and self.zero == 1 << 63:  # unsigned, and too wide to add
            values = stored.view(np.uint64) ^ np.uint64(1 << 63)
        elif (
            whole
            and self.scale == 1
            and self.zero
            and float(self.zero).is_integer()
            and abs(self.zero) < 1 << 62
        ):
            values = stored.astype(np.int32 if stored.itemsize < 4 and abs(self.zero) < 1 << 30 else np.int64)
            values += int(self.zero)
        elif (self.scale, self.zero) != (1, 0):
            values = stored * np.float64(self.scale) + np.float64(self.zero)
        if whole and self.blank is not None and (blank := stored == self.blank).any():
            values = np.where(blank, np.nan, values)
        if self.unseen and values.dtype.kind == "f" and values.itemsize > 2:
            values[(values < UNSEEN * 0.99999) & (values > UNSEEN * 1.00001)] = np.nan
        return values


@dataclass(frozen=True)
class Bytes:
    """Where an array lies in a file."""

    file: InputFile
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    scaling: Scaling = Scaling()

    def take(self, key: Any) -> NDArray[Any]:
        """Each read maps the file anew, since pages count as memory for as long as they are mapped."""
        with self._mapped() as whole:
            return self.scaling(whole[key])

    @contextlib.contextmanager
    def _mapped(self) -> Iterator[NDArray[Any]]:
        self.file.check_current()  # reading past the end of a shortened file would kill the process
        yield np.ndarray(
            self.shape, self.dtype, np.memmap(self.file.local, mode="r"), self.offset, self.strides
        )


@dataclass(frozen=True)
class TiledImage:
    """A tile-compressed image."""

    hdu: Hdu
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    scaling: Scaling

    def take(self, key: Any) -> NDArray[Any]:
        with self.hdu.opened(do_not_scale_image_data=True) as image:
            return self.scaling(np.asarray(image.section[key]))


class ImageArray(FileArray):
    def __init__(self, values: Bytes | TiledImage, part: str, axes: tuple[str | None, ...]) -> None:
        """`axes` names the stored axes; None drops one of length 1."""
        super().__init__(values.file if isinstance(values, Bytes) else values.hdu.file, part)
        self._values, self._axes = values, axes
        self.dims = tuple(axis for axis in axes if axis)
        self.shape = tuple(size for axis, size in zip(axes, values.shape, strict=True) if axis)
        self.dtype = values.scaling.dtype(values.dtype)

    def read(self, region: Region, cache: Cache) -> NDArray[Any]:
        slices = dict(zip(self.dims, self.slices(region), strict=True))
        values = self._values.take(tuple(slices[axis] if axis else slice(0, 1) for axis in self._axes))
        return values.reshape(extent(slices))


def image_values(hdu: Hdu, unseen: bool = False) -> Bytes | TiledImage:
    if (bitpix := hdu.get("BITPIX")) not in _BITPIX:
        raise InputError(f"{hdu}: BITPIX is {bitpix}, which FITS does not allow. Fetch the file again.")
    dtype, scaling = np.dtype(_BITPIX[bitpix]), Scaling.of(hdu, "BSCALE", "BZERO", "BLANK", unseen)
    if hdu.tiled:
        return TiledImage(hdu, dtype, hdu.shape or (), scaling)
    return Bytes(hdu.file, hdu.offset, dtype, hdu.shape or (), None, scaling)


def column_values(hdu: Hdu, number: int, unseen: bool = False) -> Bytes:
    """A binary table's column, counted from 0, as rows by elements. Bits come as bytes."""
    if hdu.get("XTENSION") not in ("BINTABLE", "A3DTABLE"):
        raise InputError(f"{hdu} is not a binary table. Write it as one, with astropy's Table.write.")
    with hdu.opened() as table:
        layout, form = table.columns.dtype, str(table.columns[number].format)
    field, offset = layout.fields[layout.names[number]][:2]
    if field.base.kind not in "buif" or "P" in form or "Q" in form or layout.itemsize > hdu.get("NAXIS1"):
        raise InputError(
            f"{hdu}: column {hdu.columns[number]} has the format {form}, not numbers. Name another."
        )
    scaling = Scaling.of(hdu, f"TSCAL{number + 1}", f"TZERO{number + 1}", f"TNULL{number + 1}", unseen)
    shape, strides = (hdu.get("NAXIS2"), math.prod(field.shape)), (hdu.get("NAXIS1"), field.base.itemsize)
    if form.endswith("L"):
        return Bytes(hdu.file, hdu.offset + offset, np.dtype("u1"), shape, strides, _Logical())
    return Bytes(hdu.file, hdu.offset + offset, field.base.newbyteorder(">"), shape, strides, scaling)


class _Logical(Scaling):
    def __call__(self, raw: NDArray[Any]) -> NDArray[Any]:
        return raw == ord("T")


def npy_values(file: InputFile, unseen: bool = False) -> Bytes:
    try:
        array = np.load(file.local, mmap_mode="r")
    except (ValueError, EOFError, OverflowError, SyntaxError) as error:
        size = os.path.getsize(file.local)
        raise InputError(
            f"{file.label} ({size:,} bytes) is truncated or holds no plain array ({error}). Save it again "
            "with np.save."
        ) from None
    if array.dtype.kind not in "buif" or not array.ndim or not array.size:
        raise InputError(
            f"{file.label} holds {array.dtype} of shape {array.shape}, which is no map of real numbers."
        )
    return Bytes(file, array.offset, array.dtype, array.shape, array.strides, Scaling(unseen=unseen))
