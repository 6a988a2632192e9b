"""The energy of each event, from a column of energies, of channels, or a formula."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import astropy.units as u
import numpy as np

from skysift.errors import InputError
from skysift.formats.events.expressions import Expression
from skysift.formats.events.intervals import Lookup, covered
from skysift.formats.fits.axes import Axis, energy_unit
from skysift.formats.fits.channels import ChannelSelection, Mission
from skysift.formats.fits.tables import EventColumn, RawRows, Table
from skysift.kernels.types import Floats

Energies = Callable[[RawRows], Floats]


@dataclass(frozen=True)
class EnergyColumn:
    formula: Expression
    unit: str | None

    def __str__(self) -> str:
        return f"{self.formula.text} {self.unit or ''}".strip()


def energy_column(value: Any) -> EnergyColumn:
    """A column or a formula, and perhaps its unit."""
    text = str(value).strip()
    match = re.fullmatch(r"(?is)(.*[^\s,*])(?:[\s,*]|(?<=[\d)]))\s*([kMGTP]?eV)", text[-4000:])
    return EnergyColumn(
        Expression("--energy-column", match[1] if match else text), match and energy_unit(match[2])
    )


def band_edges(table: Table, given: EnergyColumn | None, bands: Axis) -> tuple[Energies, Floats, Floats]:
    """The events' energies, and the bands' edges in the same unit."""
    name, energies, unit = _energies(table, given, physical=bool(bands.units))
    if bands.units and not unit:
        raise InputError(
            f"{table}: {name} has no unit of energy, but the bands are in {bands.units}. "
            f"{_how_to_calibrate(table, name)}; or give --energy-edges without a unit, to bin by its values."
        )
    if unit and not bands.units:
        raise InputError(
            f"{table}: {name} is in {unit}, but the bands have no unit. Give it, as in --energy-edges "
            f"1,3,10{unit}."
        )
    converted = bands.in_units(unit)
    if converted.units != unit:
        raise InputError(f"The bands are in {bands.units}, which is no unit of energy. Give --energy-edges.")
    edges: Any = converted.low, converted.high
    if converted is not bands:  # 1.1 keV must be 1100 eV exactly, since events can be too
        edges = ([float(f"{edge:.14g}") for edge in side] for side in edges)
    low, high = map(np.array, edges)
    if given and not given.formula.text.isidentifier():
        # A formula may round a channel that starts on an edge to just below it.
        low, high = (side - 1e-14 * np.abs(side) for side in (low, high))
    return energies, low, high


def channel_edges(table: Table, selection: ChannelSelection) -> tuple[Energies, Floats, Floats] | None:
    """The events' PI and the ranges of it that are selected, if this list has the same channels."""
    if not _mission(table).shares_channels_with(selection.mission) or not (column := table.find("PI")):
        return None
    if selection.mission.pi_is_in_ev and {_unit(column), selection.unit} - {"eV", None}:
        return None
    low, high = np.array(selection.ranges).T
    return partial(RawRows.floats, column=column), *covered(low, np.nextafter(high, np.inf))


def _mission(table: Table) -> Mission:
    return Mission.of(table.hdu, table.hdus[0])


def _how_to_calibrate(table: Table, name: str) -> str:
    """A formula is offered only for the mission that it is known to hold for."""
    if name.upper() != "PI":
        return f"Add its unit, as in --energy-column '{name} keV', or write a formula there"
    if scales := _mission(table).scales:
        ways = (f"--energy-column '{scale.formula(name)}' for {scale.detector}" for scale in scales)
        return f"Add {' or '.join(ways)}"
    return (
        "Look up the energies of its channels in the instrument's response or manual, and add "
        f"--energy-column 'WIDTH*{name}+START keV' with those numbers"
    )


def _energies(table: Table, given: EnergyColumn | None, physical: bool) -> tuple[str, Energies, str | None]:
    if given and not given.formula.text.isidentifier():
        return given.formula.text, given.formula.formula(table), given.unit
    if given:
        column: EventColumn | None = table.need(given.formula.text, "--energy-column", exact=True)
    else:
        column = table.find("ENERGY") or table.find("PI")
    if column is None:
        raise InputError(
            f"{table} has no column ENERGY or PI to sort its events into bands. Name one with "
            f"--energy-column. {table.offer()}"
        )
    values = partial(RawRows.floats, column=column)
    if unit := (given and given.unit) or _unit(column):
        return column.name, values, unit
    if physical and column.name.upper() == "PI":
        if _mission(table).pi_is_in_ev:
            return column.name, values, "eV"
        if calibrated := _by_channel(table, column):
            return column.name, *calibrated
    return column.name, values, None


def _unit(column: EventColumn) -> str | None:
    unit = energy_unit(column.unit)
    return unit if unit and u.Unit(unit, parse_strict="silent").is_equivalent(u.eV) else None


def _by_channel(table: Table, column: EventColumn) -> tuple[Energies, str] | None:
    """The middle of each channel, by the file's own EBOUNDS."""
    bounds = next((Table(hdu, table.hdus) for hdu in table.hdus if hdu.name == "EBOUNDS"), None)
    if not bounds or str(bounds.hdu.get("CHANTYPE", default="PI")).upper() != "PI":
        return None
    columns = [bounds.need(name, "the calibration of PI") for name in ("CHANNEL", "E_MIN", "E_MAX")]
    channel, low, high = bounds.floats(columns)
    channel, order = np.unique(channel, return_index=True)
    lookup = Lookup.of(channel - 0.5, channel + 0.5, (low + high)[order] / 2)

    def energies(rows: RawRows) -> Floats:
        lookup.add(rows.floats(column), found := np.zeros(rows.size))
        return found

    return energies, _unit(columns[1]) or "keV"
