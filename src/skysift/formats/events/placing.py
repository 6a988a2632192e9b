"""From rows of events to voxel numbers: the cuts, then the sky, the epochs and the bands."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from skysift.errors import InputError
from skysift.formats.events.coverage import Coverage
from skysift.formats.events.energies import EnergyColumn, band_edges, channel_edges
from skysift.formats.events.expressions import Expression
from skysift.formats.events.good_times import GoodTimes, TimeCut, check_same_place, own_time_cuts
from skysift.formats.events.intervals import OverlappingBins
from skysift.formats.events.locating import Locator
from skysift.formats.events.positions import Positions, SkyColumns
from skysift.formats.events.voxel_lists import Numbering
from skysift.formats.fits.axes import DAY, Axis
from skysift.formats.fits.channels import ChannelSelection
from skysift.formats.fits.clocks import Clock, epoch_edges, is_barycentred
from skysift.formats.fits.tables import RawRows, Table
from skysift.kernels.types import Floats
from skysift.sky.frames import CelestialFrame
from skysift.sky.geometry import Geometry

GTI = "--gti"  # the name of that cut, which no expression can have
REASONS = ("no_position", "sky", "time", "energy")  # why an event that passes the cuts may be outside


@dataclass(frozen=True)
class Rules:
    """All that decides an event's voxel, besides its file."""

    version: int
    geometry: Geometry
    epochs: Axis | None
    bands: Axis | None
    channels: ChannelSelection | None  # those of `--like`, in place of the band for lists that have the same
    where: list[Expression]
    good_times: list[GoodTimes]
    own_good_times: list[str | None]  # tables in each list's file, with None for its usual ones
    sky_columns: SkyColumns | None
    energy_column: EnergyColumn | None

    @property
    def cuts(self) -> list[str]:
        """Their names, in the order in which they apply."""
        return [cut.text for cut in self.where] + [GTI] * bool(self.good_times or self.own_good_times)


class Placer:
    """The rules, bound to the columns, units, frame and clock of one table."""

    def __init__(self, table: Table, rules: Rules, numbering: Numbering) -> None:
        self._numbering, self._sky_dims = numbering, list(rules.geometry.sizes)
        self._positions = Positions(
            table, rules.sky_columns, CelestialFrame.of_grid(rules.geometry).name == "galactic"
        )
        self._locate = Locator(self._positions, rules.geometry)
        self._cuts: list[tuple[str, Callable[[RawRows], Any]]] = [
            (c.text, c.test(table)) for c in rules.where
        ]
        self._table, self._uses_times = table, bool(rules.epochs or rules.good_times)
        self._own = own_time_cuts(table, rules.own_good_times)
        time_cuts = list(self._own)
        if rules.good_times:
            check_same_place(table, rules.good_times)
            time_cuts.append(TimeCut(table, rules.good_times))
        self._cuts += [(GTI, cut) for cut in time_cuts]
        self.coverage = Coverage(table, rules.epochs, time_cuts) if rules.epochs else None
        self._axes: list[tuple[str, Callable[[RawRows], Floats], OverlappingBins]] = []
        self.clock = self.place = ""  # what must be the same in all files
        if rules.epochs:
            time = table.need("TIME", "binning in time")
            bins = OverlappingBins.of(*epoch_edges(table, time, rules.epochs), numbering.shares("time"))
            self._axes.append(("time", partial(RawRows.floats, column=time), bins))
            if rules.epochs.units != "MJD":
                self.clock = Clock.of(table, time).origin()
            if (barycentred := is_barycentred(table)) is not None and _has_short_epochs(rules.epochs):
                self.place = "barycentre" if barycentred else "telescope"
        if rules.channels and (selected := channel_edges(table, rules.channels)):
            channels, low, high = selected
            self._axes.append(("energy", channels, OverlappingBins.of(low, high, np.zeros(len(low)))))
        elif rules.bands:
            energies, low, high = band_edges(table, rules.energy_column, rules.bands)
            self._axes.append(("energy", energies, OverlappingBins.of(low, high, numbering.shares("energy"))))

    @property
    def lacks_good_time(self) -> bool:
        """Whether the list has events, but tables that say that no time was good."""
        return len(self._table) > 0 and any(cut.is_empty for cut in self._own)

    def check_own_times(self) -> None:
        """Where times decide what is binned, refuse a list whose own good times miss all its events."""
        own = self._own
        if self._uses_times and not own:
            with contextlib.suppress(InputError):  # nobody asked for them, so the list need not have any
                own = own_time_cuts(self._table, [None])
        for cut in own:
            cut.check_meets_events()

    def voxels(self, rows: RawRows, tally: Counter[str]) -> list[Floats]:
        """Numbers with NaN for events that are out; several arrays if bins overlap.

        An event is tallied once, under the first cut or reason that takes it out.
        """
        a, b, known = self._positions.read(rows)
        kept, left = np.ones(rows.size, bool), rows.size
        tally["events"] += left
        for name, passed in [
            *((f"cut {name}", cut(rows)) for name, cut in self._cuts),
            ("no_position", known),
        ]:
            kept &= passed
            before, left = left, int(np.count_nonzero(kept))
            tally[name] += before - left
        voxels = np.zeros(rows.size) if left == rows.size else np.where(kept, 0.0, np.nan)
        for dim, positions in zip(self._sky_dims, self._locate(a, b, kept), strict=True):
            tally["sky"] += self._numbering.add(dim, positions, voxels)
        layers = [voxels]
        for dim, values, bins in self._axes:
            found = values(rows)
            if dim == "time" and self.coverage:
                self.coverage.note(found)
            layers, lost = bins.add(found, layers)
            tally[dim] += lost
        return layers


def _has_short_epochs(epochs: Axis) -> bool:
    """Whether any is under a day long, so that the 500 s of a barycentric correction matter."""
    shortest = np.min(np.asarray(epochs.high) - np.asarray(epochs.low))
    return bool(shortest * (DAY if epochs.units == "MJD" else 1) < DAY - 1)
