"""The scalar coordinate `sky`, whose attributes carry a cube's geometry through every selection."""

import zlib
from typing import Any

import xarray as xr

SKY = "sky"


def sky_coordinate(attrs: dict[str, Any]) -> dict[str, xr.Variable]:
    # Its value is a hash of the attributes, so that xarray sees a conflict between unlike grids.
    return {SKY: xr.Variable((), zlib.crc32(repr(sorted(attrs.items())).encode()), attrs)}
