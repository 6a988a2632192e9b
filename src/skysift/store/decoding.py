"""The one decoder of CF encoding. It differs from xarray's in that a fill value of 0 or 1 is data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

_BLANKS = ("_FillValue", "missing_value")
_SCALING = ("scale_factor", "add_offset", "_Unsigned")

_DATA = (0, 1)  # fill values that stand for empty sky, or a mask's false and true


@dataclass(frozen=True)
class Decoder:
    blanks: tuple[float, ...] = ()  # stored values that mean masked
    scaling: tuple[tuple[str, Any], ...] = ()
    nan_means: float | None = None  # what xarray took for masked when it decoded these values
    boolean: bool = False

    @staticmethod
    def of(attrs: Mapping[Any, Any], encoding: Mapping[Any, Any] | None = None) -> "Decoder":
        """For values with these attributes, and with this `encoding` if xarray has read them."""
        encoding = encoding or {}
        hidden = [
            blank * float(encoding.get("scale_factor", 1)) + float(encoding.get("add_offset", 0))
            for blank in _listed(encoding)
            if blank in _DATA
        ]
        return Decoder(
            tuple(blank for blank in _listed(attrs) if blank == blank and blank not in _DATA),
            tuple((key, attrs[key]) for key in _SCALING if key in attrs),
            min(hidden, default=None),
            attrs.get("dtype") == "bool",
        )

    def dtype(self, stored: Any) -> np.dtype[Any]:
        """A type that holds any decoded value. A chunk with nothing masked keeps its stored type."""
        return self(np.full(1, self.blanks[0] if self.blanks else 0).astype(stored)).dtype

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.nan_means is not None and values.dtype.kind in "fO":
            values = values.astype(np.float64) if values.dtype.kind == "O" else values
            values = np.where(np.isnan(values), self.nan_means, values)
        blanks = [values == blank for blank in self.blanks]
        if self.scaling:
            packed = xr.Dataset({"values": ("flat", values.reshape(-1), dict(self.scaling))})
            values = xr.decode_cf(packed)["values"].values.reshape(values.shape)
        for blank in blanks:
            if blank.any():
                values = np.where(blank, np.result_type(values.dtype, np.float32).type(np.nan), values)
        if self.boolean:
            return (values != 0) & (values == values)
        return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


def plain_attrs(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    """The attributes that still hold after decoding."""
    return {k: v for k, v in attrs.items() if k not in (*_BLANKS, *_SCALING, "dtype", "coordinates")}


def _listed(attrs: Mapping[Any, Any]) -> list[float]:
    found = (np.ravel(attrs[key]).tolist() for key in _BLANKS if attrs.get(key) is not None)
    return [value for values in found for value in values if isinstance(value, int | float)]
