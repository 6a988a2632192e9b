"""What the times of a list or a map mean, by the OGIP and FITS keywords, and `--time-edges`."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import astropy.units as u
import numpy as np
from astropy.time import Time

from skysift.config.options import items
from skysift.errors import InputError
from skysift.formats.fits.axes import DAY, JD_OF_MJD_0, TAI_BEHIND_TT, Axis, as_mjd, utc_behind_tt
from skysift.formats.fits.hdus import Hdu
from skysift.formats.fits.tables import EventColumn, Table
from skysift.kernels.types import Floats

MOST_EPOCHS = 1_000_000
# Seconds by which each scale is behind TT. TDB keeps within 2 ms of it.
_BEHIND_TT = {
    "TT": 0.0,
    "TDT": 0.0,
    "ET": 0.0,
    "TDB": 0.0,
    "TAI": TAI_BEHIND_TT,
    "IAT": TAI_BEHIND_TT,
    "GPS": 51.184,
}
_UTC = ("UTC", "GMT")
_NO_SCALE = ("", "MJD", "JD")  # OGIP lets TIMESYS name a way to count days
_EDGES = (
    "rising edges in MJD or in seconds on the mission's clock, as in 54682,54689,54696MJD, "
    "START:STOP:STEP with MJD or s, dates such as 2008-08-04,2008-09-01, or a length such as 500s or 7d; "
    f"at most {MOST_EPOCHS:,} epochs"
)
_LENGTH = r"(?i)\s*(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)\s*(s|ks|min|h|d)(?:ays?)?\s*"


@dataclass(frozen=True)
class EpochLength:
    """Epochs that are to cover the data."""

    seconds: float
    in_days: bool  # whether it was given so, which asks for edges in MJD

    def __str__(self) -> str:
        return f"{self.seconds / DAY:.15g}d" if self.in_days else f"{self.seconds:.15g}s"


@dataclass(frozen=True)
class TimeScale:
    """A TIMESYS, and the header that states it."""

    stated: str = "TT"
    header: str = ""

    @property
    def name(self) -> str:
        return self.stated.partition("(")[0].strip().upper()  # without its realisation, as in UTC(NIST)

    @property
    def base(self) -> str:
        """TT if it converts to that, or else itself, as with ROSAT's spacecraft clock."""
        return "TT" if self.name in (*_BEHIND_TT, *_UTC, *_NO_SCALE) else self.name

    def behind_base(self, mjd: float) -> float:
        """In seconds, on that date."""
        return float(utc_behind_tt(mjd)) if self.name in _UTC else _BEHIND_TT.get(self.name, 0.0)

    def check_converts_to(self, other: "TimeScale") -> None:
        if self.base != other.base:
            odd, rest = (other, self) if self.base == "TT" else (self, other)
            raise InputError(
                f"{odd.header}: TIMESYS is '{odd.stated}', which skysift cannot relate to {rest.base}. Keep "
                "to seconds and good times on that clock, or convert the times to TT, TDB, TAI, GPS or UTC."
            )


@dataclass(frozen=True)
class Clock:
    """A value t is t * unit + zero seconds after the reference."""

    reference: tuple[float, float] | None  # a whole MJD in the scale's base, and seconds after it
    zero: float = 0.0
    unit: float = 1.0
    scale: TimeScale = TimeScale()

    @staticmethod
    def of(table: Table, column: EventColumn, default: "Clock | None" = None) -> "Clock":
        """`default` supplies what neither the table's header nor the primary one states."""
        return _clock(table, column.unit, default)

    @staticmethod
    def of_events(table: Table, column: EventColumn) -> "Clock":
        """Puts each event in the middle of its frame, wherever in it TIMEPIXR says that the stamp lies."""
        clock = Clock.of(table, column)
        stamp = table.stating("TIMEPIXR").number_of("TIMEPIXR", 0.5)
        if not 0 <= stamp <= 1:
            raise InputError(f"{table}: TIMEPIXR is {stamp}, but must be from 0 to 1. Mend the header.")
        if stamp == 0.5:
            return clock
        unit = _seconds(table, table.stating("TIMEUNIT").get("TIMEUNIT"))
        frame = table.stating("TIMEDEL").number_of("TIMEDEL", 0.0) * unit
        return dataclasses.replace(clock, zero=clock.zero + (0.5 - stamp) * frame)

    def origin(self) -> str:
        """The reference in words, to about 0.1 s, since headers round it."""
        if not self.reference:
            return "no stated MJDREF"
        scale = "" if self.scale.base == "TT" else f" in {self.scale.base}"
        return f"MJD {self.reference[0] + self.reference[1] / DAY:.6f}{scale}"

    def seconds(self, times: Floats) -> Floats:
        """Its values as seconds after the reference."""
        return times * self.unit + self.zero

    def mjd(self, times: Floats) -> Floats:
        """Its values as MJD in TT. It must have a reference."""
        assert self.reference is not None
        return self.reference[0] + _days_since(self.reference[0]).values(times, self)

    def values(self, times: Floats, clock: "Clock") -> Floats:
        """Another clock's values as this one's. Without a reference, it is taken to share this one's."""
        shift = clock.zero - self.zero
        if clock.reference and self.reference:
            clock.scale.check_converts_to(self.scale)
            (day, seconds), (own_day, own_seconds) = clock.reference, self.reference
            shift += (day - own_day) * DAY + (seconds - own_seconds)
        return times * (clock.unit / self.unit) + shift / self.unit


def is_barycentred(table: Table) -> bool | None:
    """Whether its times are those at the solar system's barycentre, if its header says."""
    place = table.stating("TIMEREF", "TREFPOS").get("TIMEREF", "TREFPOS")
    return None if place is None else str(place).upper().startswith(("SOLARSYS", "BARY"))


def dated(axis: Axis, hdu: Hdu) -> Axis:
    """A map's times as MJD in TT, if the header says from when they count."""
    table = Table(hdu, [hdu])
    if axis.name != "time" or str(axis.units).upper() == "MJD":
        return axis
    if not _reference(table, _scale(table, None)):
        return axis
    return axis.converted(_clock(table, axis.units, None).mjd, "MJD")


def epoch_edges(table: Table, column: EventColumn, epochs: Axis) -> tuple[Floats, Floats]:
    """The epochs' edges as values of a time column."""
    clock, edges = Clock.of_events(table, column), np.array([epochs.low, epochs.high])
    if epochs.units != "MJD":
        low, high = clock.values(edges, Clock(None, unit=_seconds(table, epochs.units)))
    elif clock.reference is None:
        raise InputError(
            f"{table} has no MJDREF, so its times cannot be dated. Give --time-edges in seconds on its own "
            "clock, as in 0:5000:500s."
        )
    else:
        low, high = clock.values(edges - clock.reference[0], _days_since(clock.reference[0]))
    return low, high


def time_edges(value: Any) -> Axis | EpochLength:
    """From text, a Quantity of seconds, astropy Times, or dates. One length alone is that of an epoch."""
    try:
        if isinstance(value, str) and (match := re.fullmatch(_LENGTH, value)):
            value = float(match[1]) * u.Unit(match[2].lower())
        if isinstance(value, u.Quantity) and value.isscalar:
            if not 0 < (seconds := float(value.to_value(u.s))) < np.inf:
                raise ValueError
            return EpochLength(seconds, bool(value.unit.to(u.d) >= 1))
        edges, units = _edges(value)
    except (ValueError, TypeError, ZeroDivisionError):
        raise ValueError(_EDGES) from None
    if edges.ndim != 1 or not 1 < edges.size <= MOST_EPOCHS + 1:
        raise ValueError(_EDGES)
    if not (np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
        raise ValueError(_EDGES)
    return Axis("time", edges.size - 1, edges[:-1], edges[1:], None, units)


def _edges(value: Any) -> tuple[Floats, str]:
    if isinstance(value, u.Quantity):
        return value.to_value(u.s).astype(np.float64), "s"
    if isinstance(value, Time):
        return np.asarray(value.tt.mjd), "MJD"
    if isinstance(value, list | tuple) and all(isinstance(edge, Time) for edge in value):
        return _edges(Time(value))
    text = value if isinstance(value, str) else ",".join(map(str, items(value)))
    text = ",".join(items(re.sub(r"(?<=-\d\d)\s+(?=\d\d:)", "T", text)))  # else a space parts two edges
    if not (units := {unit.lower() for unit in re.findall("(?i)mjd|s", text)}):
        if not re.match(r"\d{4}-\d\d", text):
            raise ValueError
        dates = np.array(items(text.replace("Z", "")), "datetime64[us]")
        return as_mjd(dates), "MJD"
    (unit,), parts = units, items(re.sub("(?i)mjd|s", "", text))
    if len(parts) == 1:
        start, stop, step = map(float, parts[0].split(":"))
        if not 0 < (count := (stop - start) / step) <= MOST_EPOCHS:
            raise ValueError
        parts = [*(start + step * np.arange(np.ceil(count - 1e-6))), stop]
    return np.array(parts, np.float64), "s" if unit == "s" else "MJD"


def _days_since(mjd: float) -> Clock:
    return Clock((mjd, 0.0), unit=DAY)


def _clock(table: Table, unit: str | None, default: Clock | None) -> Clock:
    stated_unit = table.stating("TIMEUNIT").get("TIMEUNIT")
    keyword_unit = _seconds(table, stated_unit) if stated_unit else default.unit if default else 1.0
    hdu = table.hdu if default else table.stating("TIMEZERO", "TIMEZERI", "TIMEOFFS")
    zero = _split(hdu, "TIMEZERI", "TIMEZERF", "TIMEZERO") or _split(hdu, "", "", "TIMEOFFS")
    scale = _scale(table, default)
    reference = _reference(table, scale)
    if reference is None and default:
        reference, scale = default.reference, default.scale
    return Clock(
        reference,
        sum(zero) * keyword_unit if zero else default.zero if default else 0.0,
        _seconds(table, unit) if unit else keyword_unit,
        scale,
    )


def _scale(table: Table, default: Clock | None) -> TimeScale:
    hdu = table.stating("TIMESYS")
    if (stated := hdu.get("TIMESYS")) is not None:
        return TimeScale(str(stated), str(hdu))
    return default.scale if default else TimeScale()


def _reference(table: Table, scale: TimeScale) -> tuple[float, float] | None:
    hdu = table.stating("MJDREFI", "MJDREF", "JDREFI", "JDREF")
    if mjd := _split(hdu, "MJDREFI", "MJDREFF", "MJDREF"):
        whole, part = mjd
    elif jd := _split(hdu, "JDREFI", "JDREFF", "JDREF"):
        whole, part = jd[0] - JD_OF_MJD_0, jd[1]
    else:
        return None
    if not whole + part:  # as some writers fill in an unknown reference
        return None
    day = float(np.floor(whole))
    return day, (whole - day + part) * DAY + scale.behind_base(whole + part)


def _split(hdu: Hdu, whole: str, fraction: str, both: str) -> tuple[float, float] | None:
    """A number that may be written as two keywords, to keep its digits."""
    if whole and hdu.get(whole) is not None:
        return hdu.number_of(whole), hdu.number_of(fraction, 0.0)
    return None if hdu.get(both) is None else (hdu.number_of(both), 0.0)


def _seconds(table: Table, unit: str | None) -> float:
    text = str(unit or "s").strip().lower()
    try:
        return u.Unit({"sec": "s", "secs": "s", "seconds": "s", "days": "d", "mjd": "d"}.get(text, text)).to(
            "s"
        )
    except ValueError:
        raise InputError(
            f"{table}: times are in '{unit}', which is no unit of time. Mend the header."
        ) from None
