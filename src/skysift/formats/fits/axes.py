"""An axis that is not on the sky, such as energy or time, with its bins and its unit."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import astropy.units as u
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from skysift.kernels.types import Floats
from skysift.schema import band_coords

ENERGY_UNITS = {f"{prefix}eV".lower(): f"{prefix}eV" for prefix in ("", "k", "M", "G", "T", "P")}


DAY, JD_OF_MJD_0, TAI_BEHIND_TT = 86400.0, 2400000.5, 32.184


def as_mjd(dates: NDArray[np.datetime64]) -> Floats:
    """Dates are in UTC, and our MJD in TT."""
    days = (dates - np.datetime64("1858-11-17")) / np.timedelta64(1, "D")
    return days + utc_behind_tt(np.nan_to_num(days, nan=51544)) / DAY


def utc_behind_tt(mjd: Any) -> Any:
    import erfa  # astropy's Time may go to the network for leap seconds

    return erfa.dat(*erfa.jd2cal(JD_OF_MJD_0, mjd)) + TAI_BEHIND_TT


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    size: int
    low: Floats | None = None
    high: Floats | None = None
    points: Floats | None = None  # where values are given at points, not for bins
    units: str | None = None
    is_selection: bool = False  # the range of the events that were used, of which a map may hold a part

    @staticmethod
    def from_coords(coords: xr.Dataset, dim: str, size: int) -> "Axis":
        """The axis that a cube's coordinates describe. Dates become MJD."""
        found: dict[str, Any] = {}
        for key, name in {"points": dim, "low": f"{dim}_min", "high": f"{dim}_max"}.items():
            if name in coords.variables and (variable := coords.variables[name]).size == size:
                values, units = variable.values.reshape(size), variable.attrs.get("units")
                if values.dtype.kind == "M":
                    values, units = as_mjd(values), "MJD"
                if values.dtype.kind in "iuf":
                    found |= {key: values.astype(np.float64), "units": units or found.get("units")}
        binned = "low" in found and "high" in found
        low, high, points = (
            (found["low"], found["high"], None) if binned else (None, None, found.get("points"))
        )
        return Axis(dim, size, low, high, points, found.get("units"))

    @property
    def centres(self) -> Floats | None:
        if self.low is None or self.high is None:
            return self.points
        return np.sqrt(self.low * self.high) if self.name == "energy" else (self.low + self.high) / 2

    def coords(self, scalar: bool = False) -> dict[str, xr.Variable]:
        pick: Any = 0 if scalar else slice(None)
        if self.name == "energy" and self.low is not None and self.high is not None:
            return band_coords(self.low[pick], self.high[pick], self.units)
        named = {self.name: self.centres, f"{self.name}_min": self.low, f"{self.name}_max": self.high}
        attrs = {"units": self.units} if self.units else {}
        dims = () if scalar else (self.name,)
        return {
            name: xr.Variable(dims, values[pick], attrs)
            for name, values in named.items()
            if values is not None
        }

    def part(self, bins: slice) -> "Axis":
        taken = self.converted(lambda values: values[bins], self.units)
        return dataclasses.replace(taken, size=len(range(self.size)[bins]))

    def span(self) -> "Axis":
        """One bin around all of its own."""
        ends = np.min(np.asarray(self.low), keepdims=True), np.max(np.asarray(self.high), keepdims=True)
        return Axis(self.name, 1, *ends, None, self.units)

    def converted(self, function: Callable[[Floats], Floats], units: str | None) -> "Axis":
        """With a function applied to its edges or points."""
        values = {key: getattr(self, key) for key in ("low", "high", "points")}
        changed: dict[str, Any] = {key: function(v) for key, v in values.items() if v is not None}
        return dataclasses.replace(self, units=units, **changed)

    def in_units(self, units: str | None) -> "Axis":
        """Unchanged where either unit is unknown, or they do not convert."""
        try:
            factor = u.Unit(self.units).to(units) if self.units and units and self.units != units else None
        except (ValueError, TypeError):
            factor = None
        return self if factor is None else self.converted(lambda values: values * factor, units)

    def __str__(self) -> str:
        values = self.points if self.low is None or self.high is None else np.append(self.low, self.high[-1])
        if values is None:
            return f"{self.size} along {self.name}"
        shown = [f"{value:.6g}" for value in values]
        listed = ", ".join(shown if len(shown) < 8 else [*shown[:3], "…", *shown[-2:]])
        return f"{self.size} along {self.name} ({listed} {self.units or ''}".strip() + ")"


def energy_unit(text: str | None) -> str | None:
    """Headers spell MeV as MEV or Mev, and none means milli-electronvolts."""
    return text and ENERGY_UNITS.get(text.strip().lower(), text.strip())
