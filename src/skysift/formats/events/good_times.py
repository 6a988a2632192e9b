"""Good time intervals: one table for all events, or one for each chip."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skysift.errors import InputError
from skysift.formats.events.intervals import Lookup, covered, overlap
from skysift.formats.fits.channels import Mission, Ranges, subspace_columns, subspace_ranges
from skysift.formats.fits.clocks import Clock, is_barycentred
from skysift.formats.fits.hdus import Hdu, find_hdu, listing
from skysift.formats.fits.tables import EventColumn, RawRows, Table
from skysift.kernels.types import Floats

_CHIP_COLUMNS = ("CCD_ID", "CCDNR", "TM_NR")  # Chandra, XMM-Newton, eROSITA

Chips = tuple[str, Ranges] | None  # a column, and ranges of its values
_Group = tuple[Chips, list[Hdu]]


@dataclass(frozen=True)
class Times:
    """The rows of one table."""

    label: str
    start: Floats
    stop: Floats
    clock: Clock
    is_barycentred: bool | None


@dataclass(frozen=True)
class GoodTimes:
    """When the events of some chips are good: while every one of the tables says so."""

    chips: Chips
    tables: tuple[Times, ...]


def read_good_times(hdus: list[Hdu], wanted: str | None, events: Table | None = None) -> list[GoodTimes]:
    """Those of a file. `events` is its own list, whose clock they share unless they state one.

    `wanted` names a table, or a family such as FLAREGTI for FLAREGTI1 to FLAREGTI7.
    """
    label, clock = hdus[0].file.label, None if events is None else Clock.of(events, _time(events))
    lists = [events.hdu] if events is not None else [hdu for hdu in hdus if hdu.name == "EVENTS"]
    by_subspace = _by_subspace(lists[0], hdus) if lists else []
    tables = _tables(hdus, wanted)
    if len(tables) == 1:
        owners = [chips for chips, group in by_subspace if any(hdu is tables[0] for hdu in group)]
        groups = [(owners[0], tables)] if len(owners) == 1 else _by_name(tables, lists) or [(None, tables)]
    elif wanted:
        numbers = {hdu.number for hdu in tables}
        chosen = [(chips, [hdu for hdu in group if hdu.number in numbers]) for chips, group in by_subspace]
        groups = _by_name(tables, lists) or [(chips, group) for chips, group in chosen if group]
    else:
        groups = by_subspace or _by_name(tables, lists)
    if not groups:
        name = label if events is None else "own"
        raise InputError(
            f"{label} has several tables of good times ({listing(tables)}), and does not say which events "
            f"each is for. Name one, as in --gti '{name}[{tables[0].number}]'."
        )
    return [
        GoodTimes(chips, tuple(_read(Table(hdu, hdus), clock) for hdu in group)) for chips, group in groups
    ]


def assigned(good: list[GoodTimes]) -> list[GoodTimes]:
    """Tables of several chips each keep to their own. Those of a single chip serve all events."""
    if len({part.chips for part in good} - {None}) > 1:
        return good
    return [GoodTimes(None, part.tables) for part in good]


def check_same_place(events: Table, good: Sequence[GoodTimes]) -> None:
    """Times at the barycentre differ from those at the telescope by up to 500 s."""
    own = is_barycentred(events)
    for times in (times for part in good for times in part.tables):
        if {own, times.is_barycentred} == {True, False}:
            moved, local = (events, times.label) if own else (times.label, events)
            raise InputError(
                f"The times of {moved} are barycentred and those of {local} are not (TIMEREF), so they "
                "differ by up to 500 s. Apply the same barycentric correction to both."
            )


class TimeCut:
    """Keeps an event that is in any of some good times, both ends included."""

    def __init__(self, table: Table, good: Sequence[GoodTimes]) -> None:
        self._table, self._time, self._label = table, _time(table), good[0].tables[0].label
        self.is_empty = not any(all(times.start.size for times in part.tables) for part in good)
        clock = Clock.of_events(table, self._time)
        by_chips: dict[Chips, list[tuple[Floats, Floats]]] = {}
        for part in good:
            spans = [
                covered(clock.values(t.start, t.clock), np.nextafter(clock.values(t.stop, t.clock), np.inf))
                for t in part.tables
            ]
            by_chips.setdefault(part.chips, []).append(overlap(spans, len(spans)))
        self.by_chips = {chips: overlap(spans, 1) for chips, spans in by_chips.items()}
        self._parts = [
            (chips and (table.need(chips[0], "--gti for each chip"), chips[1]), Lookup.of(*spans))
            for chips, spans in self.by_chips.items()
        ]

    def __call__(self, rows: RawRows) -> np.ndarray:
        times, good = rows.floats(self._time), np.zeros(rows.size, bool)
        for chips, lookup in self._parts:
            chosen: np.ndarray | slice = slice(None)
            if chips:
                numbers = rows[chips[0]]
                chosen = np.any([(numbers >= low) & (numbers <= high) for low, high in chips[1]], axis=0)
            marks = np.zeros(len(values := times[chosen]))
            lookup.add(values, marks)
            good[chosen] |= marks == 0
        return good

    def check_meets_events(self) -> None:
        """Refuse a list whose own intervals hold none of its events, as when a TIMEZERO is wrong."""
        table = self._table
        if len(table) and not self.is_empty and not any(self(rows).any() for rows in table.batches()):
            raise InputError(
                f"None of the {len(table):,} events of {table} is in its own good times ({self._label}). "
                "Check TIMEZERO, MJDREF and TIMEUNIT in both headers, or leave the file out."
            )


def own_time_cuts(events: Table, wanted: Sequence[str | None]) -> list[TimeCut]:
    """One by the list's usual tables, for which None stands, and one by all that are named."""
    usual = read_good_times(events.hdus, None, events) if None in wanted else []
    named = [part for name in wanted if name for part in read_good_times(events.hdus, name, events)]
    return [TimeCut(events, assigned(good)) for good in (usual, named) if good]


def _time(table: Table) -> EventColumn:
    return table.need("TIME", "--gti")


def _tables(hdus: list[Hdu], wanted: str | None) -> list[Hdu]:
    tables = [hdu for hdu in hdus if {"START", "STOP"} <= {name.upper() for name in hdu.columns}]
    if wanted:
        named = [hdu for hdu in tables if hdu.name == wanted.upper()]
        numbered = [hdu for hdu in tables if hdu.name.rstrip("0123456789") == wanted.upper()]
        return named or numbered or [find_hdu(hdus, wanted)]
    if not tables:
        raise InputError(
            f"{hdus[0].file.label} has no table of good times (START, STOP), only: {listing(hdus)}. Name a "
            "GTI file."
        )
    return [hdu for hdu in tables if "GTI" in hdu.name and "FLARE" not in hdu.name] or tables


def _read(table: Table, default: Clock | None) -> Times:
    columns = [table.need(name, "a table of good times") for name in ("START", "STOP")]
    start, stop = table.floats(columns)
    if (bad := np.flatnonzero(~(start <= stop))).size:
        raise InputError(
            f"{table}: row {bad[0] + 1} runs from {start[bad[0]]} to {stop[bad[0]]}, which is no interval. "
            "Mend the table."
        )
    return Times(str(table), start, stop, Clock.of(table, columns[0], default), is_barycentred(table))


def _by_subspace(events: Hdu, hdus: list[Hdu]) -> list[_Group]:
    """By the data subspace keywords. Component n has nDSREFi and nDSVALi where it differs from the first."""
    kinds = subspace_columns(events)
    times = [i for i, kind in kinds.items() if kind == "TIME" and events.get(f"DSREF{i}")]
    chip = next((i for i, kind in kinds.items() if kind in _CHIP_COLUMNS), None)
    prefixes = {match[1] for key in events.header if (match := re.fullmatch(r"(\d*)DS(VAL|REF)\d+", key))}
    names = {f"{hdu.name}{hdu.get('EXTVER', default='')}": hdu for hdu in hdus}
    names |= {hdu.name: hdu for hdu in hdus if [other.name for other in hdus].count(hdu.name) == 1}
    names |= {str(hdu.get("HDUNAME")).upper(): hdu for hdu in hdus}
    groups: list[_Group] = []
    for n in sorted(prefixes) if times else ():
        try:
            tables = [names[str(events.get(f"{n}DSREF{i}", f"DSREF{i}")).lstrip(":").upper()] for i in times]
            numbers = str(events.get(f"{n}DSVAL{chip}", f"DSVAL{chip}"))
            chips = (kinds[chip], subspace_ranges(numbers)) if chip else None
        except (KeyError, ValueError):
            return []
        groups.append((chips, tables))
    return groups


def _by_name(tables: list[Hdu], lists: list[Hdu]) -> list[_Group]:
    """By a keyword such as CCD_ID, or a name such as STDGTI04, GTI4 or FLAREGTI4."""
    columns = {name.upper() for hdu in lists for name in hdu.columns}
    # eSASS may write its tables to a file without events.
    if not lists and (tables[0].name.startswith("FLAREGTI") or Mission.of(*tables).telescope == "EROSITA"):
        columns = {"TM_NR"}
    for column in _CHIP_COLUMNS:
        named = [re.fullmatch(r"[A-Z]*GTI(\d\d?)", hdu.name) if column in columns else None for hdu in tables]
        numbers = [hdu.number_of(column, m and int(m[1])) for hdu, m in zip(tables, named, strict=True)]
        if None not in numbers and len(set(numbers)) == len(numbers):
            return [((column, ((n, n),)), [hdu]) for n, hdu in zip(numbers, tables, strict=True)]
    return []
