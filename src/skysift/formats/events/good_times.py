"""Good time intervals: one table for all events, or one for each chip."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skysift.errors import InputError
from skysift.formats.events.clocks import Clock
from skysift.formats.events.intervals import Lookup, covered
from skysift.formats.events.tables import Column, Rows, Table
from skysift.formats.hdus import Hdu, find_hdu, listing
from skysift.kernels.types import Floats

_CHIP_COLUMNS = ("CCD_ID", "CCDNR", "TM_NR")  # Chandra, XMM-Newton, eROSITA

Chips = tuple[str, tuple[tuple[float, float], ...]] | None  # a column, and ranges of its values


@dataclass(frozen=True)
class Times:
    """The rows of one table."""

    start: Floats
    stop: Floats
    clock: Clock


@dataclass(frozen=True)
class GoodTimes:
    """When the events of some chips are good: while every one of the tables says so."""

    chips: Chips
    tables: tuple[Times, ...]


def read_good_times(hdus: list[Hdu], wanted: str | None, events: Table | None = None) -> list[GoodTimes]:
    """Those of a file. `events` is its own list, whose clock they share unless they state one."""
    label, clock = hdus[0].file.label, None if events is None else Clock.of(events, _time(events))
    tables = [hdu for hdu in hdus if {"START", "STOP"} <= {name.upper() for name in hdu.columns}]
    tables = [hdu for hdu in tables if "GTI" in hdu.name and "FLARE" not in hdu.name] or tables
    if wanted or len(tables) == 1:
        groups: list[tuple[Chips, list[Hdu]]] = [(None, [find_hdu(hdus, wanted)] if wanted else tables)]
    elif not tables:
        raise InputError(
            f"{label} has no table of good times (START, STOP), only: {listing(hdus)}. Name a GTI file."
        )
    else:
        lists = [events.hdu] if events is not None else [hdu for hdu in hdus if hdu.name == "EVENTS"]
        groups = (_by_subspace(lists[0], hdus) if lists else []) or _by_name(tables, lists)
    if not groups:
        raise InputError(
            f"{label} has several tables of good times ({listing(tables)}), and does not say which events "
            f"each is for. Name one, as in --gti '{label}[{tables[0].number}]'."
        )
    return [
        GoodTimes(chips, tuple(_read(Table(hdu, hdus), clock) for hdu in group)) for chips, group in groups
    ]


class TimeCut:
    """Keeps an event that is in any of some good times, both ends included."""

    def __init__(self, table: Table, good: Sequence[GoodTimes]) -> None:
        self._time = _time(table)
        clock = Clock.of(table, self._time)
        by_chips: dict[Chips, list[tuple[Floats, Floats]]] = {}
        for part in good:
            spans = [
                covered(clock.values(t.start, t.clock), np.nextafter(clock.values(t.stop, t.clock), np.inf))
                for t in part.tables
            ]
            by_chips.setdefault(part.chips, []).append(_overlap(spans, len(spans)))
        self._parts = [
            (
                chips and (table.need(chips[0], "--gti for each chip"), chips[1]),
                Lookup.of(*_overlap(spans, 1)),
            )
            for chips, spans in by_chips.items()
        ]

    def __call__(self, rows: Rows) -> np.ndarray:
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


def _overlap(spans: list[tuple[Floats, Floats]], depth: int) -> tuple[Floats, Floats]:
    low, high = np.concatenate(spans, axis=1)
    return covered(low, high, depth)


def _time(table: Table) -> Column:
    return table.need("TIME", "--gti")


def _read(table: Table, default: Clock | None) -> Times:
    columns = [table.need(name, "a table of good times") for name in ("START", "STOP")]
    start, stop = table.floats(columns)
    if (bad := np.flatnonzero(~(start <= stop))).size:
        raise InputError(
            f"{table}: row {bad[0] + 1} runs from {start[bad[0]]} to {stop[bad[0]]}, which is no interval. "
            "Mend the table."
        )
    return Times(start, stop, Clock.of(table, columns[0], default))


def _by_subspace(events: Hdu, hdus: list[Hdu]) -> list[tuple[Chips, list[Hdu]]]:
    """By the data subspace keywords. Component n has nDSREFi and nDSVALi where it differs from the first."""
    kinds = {key[5:]: str(events.get(key)).upper() for key in events.header if re.fullmatch(r"DSTYP\d+", key)}
    times = [i for i, kind in kinds.items() if kind == "TIME" and events.get(f"DSREF{i}")]
    chip = next((i for i, kind in kinds.items() if kind in _CHIP_COLUMNS), None)
    prefixes = {match[1] for key in events.header if (match := re.fullmatch(r"(\d*)DS(VAL|REF)\d+", key))}
    names = {f"{hdu.name}{hdu.get('EXTVER', default='')}": hdu for hdu in hdus}
    names |= {hdu.name: hdu for hdu in hdus if [other.name for other in hdus].count(hdu.name) == 1}
    names |= {str(hdu.get("HDUNAME")).upper(): hdu for hdu in hdus}
    groups: list[tuple[Chips, list[Hdu]]] = []
    for n in sorted(prefixes) if times else ():
        try:
            tables = [names[str(events.get(f"{n}DSREF{i}", f"DSREF{i}")).lstrip(":").upper()] for i in times]
            chips = (
                (kinds[chip], _ranges(str(events.get(f"{n}DSVAL{chip}", f"DSVAL{chip}")))) if chip else None
            )
        except (KeyError, ValueError):
            return []
        groups.append((chips, tables))
    return groups


def _ranges(text: str) -> tuple[tuple[float, float], ...]:
    ends = [part.split(":") for part in text.replace(" ", "").split(",")]
    return tuple((float(part[0] or "-inf"), float(part[-1] or "inf")) for part in ends)


def _by_name(tables: list[Hdu], lists: list[Hdu]) -> list[tuple[Chips, list[Hdu]]]:
    """By a keyword such as CCD_ID, or a name such as STDGTI04 or GTI4."""
    columns = {name.upper() for hdu in lists for name in hdu.columns}
    for column in _CHIP_COLUMNS:
        named = [
            re.fullmatch(r"(?:STD)?GTI(\d\d?)", hdu.name) if column in columns else None for hdu in tables
        ]
        numbers = [hdu.number_of(column, m and int(m[1])) for hdu, m in zip(tables, named, strict=True)]
        if None not in numbers and len(set(numbers)) == len(numbers):
            return [((column, ((n, n),)), [hdu]) for n, hdu in zip(numbers, tables, strict=True)]
    return []
