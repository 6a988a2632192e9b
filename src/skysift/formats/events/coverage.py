"""When event lists were observing: each epoch's good time, and epochs that cover the data.

Times here are on the axis of the epochs, in MJD or in seconds, so that lists on any clock can be joined.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import astropy.units as u
import numpy as np
from numpy.typing import NDArray

from skysift.errors import InputError, OptionError
from skysift.formats.events.good_times import Chips, TimeCut, own_time_cuts
from skysift.formats.events.intervals import Lookup, covered, overlap
from skysift.formats.fits.axes import DAY, Axis
from skysift.formats.fits.clocks import MOST_EPOCHS, Clock, EpochLength, epoch_edges
from skysift.formats.fits.tables import Table
from skysift.kernels.types import Floats

Intervals = tuple[Floats, Floats]  # starts and stops, rising and separate
_STRAYS = 0.01  # a list with more of its events outside its own good times was not cut by them
_SAMPLE = 512  # events of each batch, which are enough to tell
_SLIVER = 1e-5  # seconds: an overlap that only the rounding of an MJD makes


class Coverage:
    """What one list tells of when it was observing. Show it all its times, then take its `record`."""

    def __init__(self, table: Table, epochs: Axis, cuts: Sequence[TimeCut]) -> None:
        column = table.need("TIME", "binning in time")
        self._table, self._cuts, self._clock = table, cuts, Clock.of_events(table, column)
        self._low, self._high = epoch_edges(table, column, epochs)
        self._own = _own_cut(table)
        self._stated = _stated_span(table, Clock.of(table, column), self._clock)
        self._events, self._strays, self._range = 0, 0, [math.inf, -math.inf]
        self._has_strays = np.zeros(epochs.size, bool)
        self._good = self._uncovered = None
        if self._own:
            starts, stops = _union(self._own.by_chips.values())
            self._good, margin = Lookup.of(starts, stops), _SLIVER / self._clock.unit
            meets = np.searchsorted(starts, self._high - margin) > np.searchsorted(stops, self._low + margin)
            if not meets.all():
                self._uncovered = Lookup.of(*covered(self._low[~meets], self._high[~meets]))

    def note(self, times: Floats) -> None:
        self._range = [
            np.fmin.reduce(times, initial=self._range[0]),
            np.fmax.reduce(times, initial=self._range[1]),
        ]
        if self._good:
            sample = times[:: max(times.size // _SAMPLE, 1)].copy()
            self._events += sample.size
            self._strays += self._good.add(sample, np.zeros(sample.size))
        if self._uncovered and not self._cuts:
            self._uncovered.add(times, marks := np.zeros(times.size))
            if (strays := np.sort(times[marks == 0])).size:
                self._has_strays |= np.searchsorted(strays, self._high) > np.searchsorted(strays, self._low)

    def record(self) -> dict[str, Any]:
        """JSON data, with times in seconds after the first epoch's start."""

        def seconds(times: Any) -> Any:
            return ((np.asarray(times) - self._low.min()) * self._clock.unit).tolist()

        def by_chip(cuts: Sequence[TimeCut]) -> list[Any]:
            return [seconds(part) for part in _by_chip(cuts)]

        first, last = self._range
        touched = (self._high > first) & (self._low <= last)
        span = self._stated or (
            [self._low[touched].min(), self._high[touched].max()] if touched.any() else []
        )
        span = [min(span[0], first), max(span[1], last)] if span else [0.0, 0.0]
        return {
            "events": self._events,
            "strays": self._strays,
            "stray_epochs": np.flatnonzero(self._has_strays).tolist(),
            "span": seconds(span) if span[0] < span[1] else [],
            "cut": by_chip(self._cuts),
            "own": by_chip([*self._cuts, self._own]) if self._own else None,
            "live": _live_share(self._table),
        }


def good_time(
    lists: Iterable[list[dict[str, Any]]], epochs: Axis, is_cut: bool
) -> tuple[Floats, NDArray[np.bool_]]:
    """Each epoch's good time in seconds, and whether any list covers it.

    `lists` has the records of each list's parts. A list is live by the mean of its chips times its dead-time
    factor. Where lists overlap, the one that is most live counts. `is_cut` says that good times applied.
    """
    has_strays, observed = np.zeros(epochs.size, bool), []
    for parts in lists:
        events, strays = (sum(part[key] for part in parts) for key in ("events", "strays"))
        for part in parts:
            has_strays[part["stray_epochs"]] = True
        chips = parts[0]["own"]
        if chips is None or (is_cut and strays > _STRAYS * events):
            ends = [end for part in parts for end in part["span"]] or [0.0]
            chips = [
                np.clip(chip, min(ends), max(ends)) for chip in parts[0]["cut"] or [[[-np.inf], [np.inf]]]
            ]
        observed.append((parts[0]["live"], [np.array(chip) for chip in chips if len(chip[0])]))

    low, high = (
        (np.asarray(edge) - np.min(np.asarray(epochs.low))) * _seconds_in(epochs.units)
        for edge in (epochs.low, epochs.high)
    )
    edges = np.unique(np.concatenate([low, high, *(chip.ravel() for _, chips in observed for chip in chips)]))
    live = np.zeros(edges.size)  # from each edge to the next
    for share, chips in (pair for pair in observed if pair[1]):
        starts, stops = np.searchsorted(edges, np.hstack(chips))
        first, size = starts.min(), stops.max() - starts.min() + 1
        working = np.cumsum(np.bincount(starts - first, None, size) - np.bincount(stops - first, None, size))
        np.maximum(live[first : first + size], share * working / len(chips), out=live[first : first + size])
    # Each epoch is summed on its own, so that a new list leaves the other epochs as they were to the bit.
    pieces = np.append(live[:-1] * np.diff(edges), 0.0)
    seconds = np.add.reduceat(pieces, np.searchsorted(edges, np.column_stack([low, high]).ravel()))[::2]
    seconds = np.where(seconds < _SLIVER, 0, seconds.round(6))
    return seconds, (seconds > 0) | has_strays


def covering_epochs(tables: Iterable[Table], length: EpochLength) -> Axis:
    """Epochs of one length, from the start of the first list's good time to the end of the last's."""
    spans = [span for table in tables if (span := _data_span(table))]
    if not spans:
        raise InputError(
            "The lists are empty, so there is no time to cover. Give --time-edges START:STOP:STEP."
        )
    clocks = [clock for clock, _ in spans]
    is_dated = all(clock.reference for clock in clocks)
    in_mjd = is_dated and (length.in_days or len({clock.origin() for clock in clocks}) > 1)
    start, stop, last = np.transpose(
        [clock.mjd(ends) if in_mjd else clock.seconds(ends) for clock, ends in spans]
    )
    units = "MJD" if in_mjd else "s"
    step, margin = length.seconds / _seconds_in(units), _SLIVER / _seconds_in(units)
    first = start.min() - (margin if in_mjd else 0)
    count = max(
        math.ceil((stop.max() - first - 3 * margin) / step), int((last.max() + margin - first) / step) + 1
    )
    if count > MOST_EPOCHS:
        raise OptionError(
            f"Epochs of {length} would number {count:,}, past the limit of {MOST_EPOCHS:,}. Use longer "
            "ones, or give --time-edges START:STOP:STEP."
        )
    edges = first + step * np.arange(count + 1)
    return Axis("time", count, edges[:-1], edges[1:], None, units)


def _data_span(table: Table) -> tuple[Clock, Floats] | None:
    """A list's clock; and on it the start and the end of its events and good times, and its last event."""
    column = table.need("TIME", "binning in time")
    first, last = math.inf, -math.inf
    for rows in table.batches():
        times = rows.floats(column)
        times = times[np.isfinite(times)]
        first, last = times.min(initial=first), times.max(initial=last)
    if first > last:
        return None
    own = _own_cut(table)
    starts, stops = _union(own.by_chips.values() if own else ())
    start, stop = first, last
    if starts.size and -math.inf < starts[0] <= last and first <= stops[-1] < math.inf:
        start, stop = min(first, starts[0]), max(last, stops[-1])
    return Clock.of_events(table, column), np.array([start, stop, last])


def _own_cut(table: Table) -> TimeCut | None:
    with contextlib.suppress(InputError):  # nobody asked for them, so the list need not have any
        return own_time_cuts(table, [None])[0]
    return None


def _stated_span(table: Table, header: Clock, events: Clock) -> list[float]:
    """From TSTART to TSTOP, as values of the time column."""
    ends = [table.stating(key).get(key) for key in ("TSTART", "TSTOP")]
    if not all(isinstance(end, int | float) for end in ends) or ends[0] >= ends[1]:
        return []
    return events.values(np.array(ends, float), header).tolist()


def _live_share(table: Table) -> float:
    """The dead-time factor: Chandra's DTCOR, or the DEADC of other missions."""
    share = table.stating("DTCOR", "DEADC").get("DTCOR", "DEADC")
    return float(share) if isinstance(share, int | float) and 0 < share <= 1 else 1.0


def _by_chip(cuts: Sequence[TimeCut]) -> list[Intervals]:
    """For each chip that has a table, the times that pass all cuts."""
    chips: list[Chips] = list(dict.fromkeys(key for cut in cuts for key in cut.by_chips if key)) or [None]
    return [
        functools.reduce(
            lambda a, b: overlap([a, b], 2),
            [_union(times for key, times in cut.by_chips.items() if _holds(key, chip)) for cut in cuts],
        )
        for chip in (chips if cuts else ())
    ]


def _holds(chips: Chips, others: Chips) -> bool:
    if chips is None or others is None or chips[0] != others[0]:
        return True
    return all(any(low <= first and last <= high for low, high in chips[1]) for first, last in others[1])


def _union(parts: Iterable[Intervals]) -> Intervals:
    return overlap([(np.empty(0), np.empty(0)), *parts], 1)


def _seconds_in(units: str | None) -> float:
    return DAY if units == "MJD" else float(u.Unit(units or "s").to("s"))
