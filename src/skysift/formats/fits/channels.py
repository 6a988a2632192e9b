"""What each mission's PI channels mean, and which values a header records as selected."""

import re
from dataclasses import dataclass

import numpy as np

from skysift.formats.fits.axes import ENERGY_UNITS, Axis, energy_unit
from skysift.formats.fits.hdus import Hdu

Ranges = tuple[tuple[float, float], ...]  # each holds both its ends


@dataclass(frozen=True)
class ChannelScale:
    """Channel n starts at width * n + start keV."""

    detector: str
    width: float
    start: float = 0.0

    def formula(self, column: str) -> str:
        """As `--energy-column` takes it."""
        return f"{self.width:g}*{column}{f'{self.start:+g}' if self.start else ''} keV"


_PI_IN_EV = ("XMM", "EROSITA")  # XMM-Newton's pipeline calls the unit CHAN
# By the start of TELESCOP and of INSTRUME. Chandra's HRC, for one, has no energy scale.
_SCALES = {
    ("CHANDRA", "ACIS"): ChannelScale("Chandra's ACIS", 0.0146, -0.0146),
    ("AXAF", "ACIS"): ChannelScale("Chandra's ACIS", 0.0146, -0.0146),
    ("NUSTAR", ""): ChannelScale("NuSTAR", 0.04, 1.6),
    ("SWIFT", "XRT"): ChannelScale("Swift's XRT", 0.01),
    ("NICER", ""): ChannelScale("NICER", 0.01),
    ("IXPE", ""): ChannelScale("IXPE", 0.04),
    ("SUZAKU", "XIS"): ChannelScale("Suzaku's XIS", 0.00365),
    ("XRISM", "XTEND"): ChannelScale("XRISM's Xtend", 0.006),
    ("XRISM", "RESOLVE"): ChannelScale("XRISM's Resolve", 0.0005),
}


@dataclass(frozen=True)
class Mission:
    telescope: str
    instrument: str

    @staticmethod
    def of(*hdus: Hdu) -> "Mission":
        """By the first of these headers that states each keyword."""

        def stated(key: str) -> str:
            return next((str(hdu.get(key)).upper() for hdu in hdus if hdu.get(key)), "")

        return Mission(stated("TELESCOP"), stated("INSTRUME"))

    @property
    def pi_is_in_ev(self) -> bool:
        return self.telescope.startswith(_PI_IN_EV)

    @property
    def scales(self) -> list[ChannelScale]:
        """That of its instrument, or all of its telescope if the header names no instrument."""
        return [
            scale
            for (telescope, instrument), scale in _SCALES.items()
            if self.telescope.startswith(telescope)
            and (not self.instrument or self.instrument.startswith(instrument))
        ]

    def shares_channels_with(self, other: "Mission") -> bool:
        return bool(self.telescope) and self.telescope == other.telescope and self.scales == other.scales


@dataclass(frozen=True)
class ChannelSelection:
    """The values of PI that the events of an image had, by its data subspace keywords."""

    mission: Mission
    ranges: Ranges
    unit: str | None

    @staticmethod
    def of(hdu: Hdu) -> "ChannelSelection | None":
        numbers = [n for n, column in subspace_columns(hdu).items() if column == "PI"]
        try:
            selections = [subspace_ranges(str(hdu.get(f"DSVAL{n}"))) for n in numbers]
        except ValueError:
            return None
        if not selections:
            return None
        ranges = selections[0]
        for other in selections[1:]:  # events that were filtered twice passed both times
            ranges = tuple((max(a, c), min(b, d)) for a, b in ranges for c, d in other if a <= d and c <= b)
        unit = hdu.get(f"DSUNI{numbers[0]}", f"DSUNIT{numbers[0]}")
        unit = energy_unit(unit) if str(unit).lower() in ENERGY_UNITS else None
        return ChannelSelection(Mission.of(hdu), ranges, unit) if ranges else None

    def band(self) -> Axis | None:
        """The energies that it spans, if it has two ends and the channels' energies are known."""
        low, high = np.min(self.ranges), np.max(self.ranges)
        unit = self.unit or ("eV" if self.mission.pi_is_in_ev else None)
        if unit is None and len(self.mission.scales) == 1:
            (scale,), unit = self.mission.scales, "keV"
            low, high = scale.width * np.array([np.ceil(low), np.floor(high) + 1]) + scale.start
        if unit is None or not 0 <= low < high < np.inf:
            return None
        # Rounded, so that an end that is left out is still 1000 and not 1000.0000000000001.
        edges = np.round([[low], [high]], 9)
        return Axis("energy", 1, edges[0], edges[1], None, unit, is_selection=True)


def subspace_columns(hdu: Hdu) -> dict[str, str]:
    """The column that each entry of the data subspace is about, by the entry's number."""
    return {key[5:]: str(hdu.get(key)).upper() for key in hdu.header if re.fullmatch(r"DSTYP\d+", key)}


def subspace_ranges(text: str) -> Ranges:
    """From a DSVAL such as `3`, `:12` or `300:7000,8000:`. SAS's `(1000:2000` leaves out 1000."""
    ranges = []
    for part in text.replace(" ", "").split(","):
        ends = part.strip("[]()").split(":")
        low, high = float(ends[0] or "-inf"), float(ends[-1] or "inf")
        if part.startswith("(") and ends[0]:
            low = float(np.nextafter(low, np.inf))
        if part.endswith(")") and ends[-1]:
            high = float(np.nextafter(high, -np.inf))
        ranges.append((low, high))
    return tuple(ranges)
