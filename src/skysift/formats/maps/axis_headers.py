"""Read a map's other axes from its bands table, or else from its header."""

import contextlib
import dataclasses
import math
import re
from typing import Any

import numpy as np

from skysift.errors import InputError
from skysift.formats.fits.axes import ENERGY_UNITS, Axis, energy_unit
from skysift.formats.fits.channels import ChannelSelection
from skysift.formats.fits.clocks import dated
from skysift.formats.fits.hdus import Hdu, find_hdu
from skysift.schema import SPATIAL
from skysift.version import CREATOR

_ENERGY = re.compile(r"(?i)$|.*ENER|E$|E_|LOG(10)?.?E|PI$|PHA$|CHAN|BAND")
_TIME = re.compile(r"(?i)TIME|UTC|TT$|TAI|TDB|MJD|MET$|EPOCH")


def bands_table(hdu: Hdu, hdus: list[Hdu]) -> Hdu | None:
    if (named := hdu.get("BANDSHDU")) is not None:
        return find_hdu(hdus, str(named))
    if str(hdus[0].get("CREATOR")).startswith(CREATOR):  # we name a table wherever one applies
        return None
    tables = {other.name: other for other in reversed(hdus) if other.shape is None}
    return next(
        (tables[n] for n in (f"{hdu.name}_BANDS", "EBOUNDS", "BANDS", "ENERGIES") if n in tables), None
    )


def read_axes(hdu: Hdu, table: Hdu | None, sizes: dict[int, int]) -> tuple[list[Axis], Axis | None]:
    """An axis for each FITS axis in `sizes`, and the one band of a map that has no such axis."""
    from_header = [_from_header(hdu, number, size) for number, size in sizes.items()]
    stated = _stated_band(hdu)

    def band_beside(axes: list[Axis]) -> Axis | None:
        return stated if all(axis.name != "energy" for axis in axes) else None

    if table is None:
        return _distinct(from_header), band_beside(from_header)
    columns, planes = table_columns(table), math.prod(sizes.values())
    for name in ("NSIDE", "CDELT", "CRPIX", *(["NPIX"] if hdu.get("PIXTYPE") is None else [])):
        if name in columns and (columns[name][0] != columns[name][0][:1]).any():
            raise InputError(
                f"{hdu} has another {'NSIDE' if name == 'NSIDE' else 'grid'} in each band ({name} in "
                f"{table.name}), but the bands of a cube share one grid. Resample them to one, or write a "
                "file for each band."
            )
    found = _from_table(table, columns)
    if (
        len(found) == 1
        and found[0].points is not None
        and found[0].size == planes + 1
        and table.name == "ENERGIES"
    ):
        found = [Axis("energy", planes, found[0].points[:-1], found[0].points[1:], None, found[0].units)]
    if not sizes:
        bands = next((axis for axis in found if axis.name == "energy"), None)
        if bands is None or (bands.size > 1 and (stated or bands.low is None or bands.high is None)):
            return [], stated
        return [], bands if bands.size == 1 else dataclasses.replace(bands.span(), is_selection=True)
    if [axis.size for axis in found] == list(sizes.values()):
        if hdu.get("BANDSHDU") or table.get("AXCOLS1") or from_header[0].name == "energy":
            return found, band_beside(found)
    elif hdu.shape is None and found and math.prod(axis.size for axis in found) == planes:
        return found, band_beside(found)  # a HEALPix table's columns run over all the axes
    # An EBOUNDS table describes the energy axis alone, if there is one.
    energy = [axis for axis in from_header if axis.name == "energy"]
    if found and energy and not any([axis.size] == [other.size for other in found] for axis in energy):
        raise InputError(
            f"{hdu} has {energy[0].size} planes, but its table {table.name} describes "
            f"{', '.join(map(str, found))}. Mend the file, so that they agree."
        )
    chosen = next((axis for axis in energy if found and axis.size == found[0].size), None)
    return _distinct([found[0] if axis is chosen else axis for axis in from_header]), None


def table_columns(table: Hdu) -> dict[str, tuple[Any, str | None]]:
    columns = table.table()
    order = np.argsort(columns["CHANNEL"][0].ravel(), kind="stable") if "CHANNEL" in columns else slice(None)
    return {name: (values[order], unit) for name, (values, unit) in columns.items()}


def _from_table(table: Hdu, columns: dict[str, tuple[Any, str | None]]) -> list[Axis]:
    """The first axis varies fastest down the rows."""
    groups = [
        str(table.get(f"AXCOLS{i}")).upper().replace(" ", "").split(",")
        for i in range(1, 10)
        if table.get(f"AXCOLS{i}")
    ]
    usual = (
        ["E_MIN", "E_MAX"],
        ["ENERGY_MIN", "ENERGY_MAX"],
        ["ENERG_LO", "ENERG_HI"],
        ["EMIN", "EMAX"],
        ["ENERGY"],
    )
    groups = groups or [names for names in usual if set(names) <= set(columns)][:1]
    if missing := [name for names in groups for name in names if name not in columns]:
        raise InputError(f"{table}: AXCOLS names the column {missing[0]}, which it lacks. Mend the table.")
    axes, stride = [], 1
    for number, names in enumerate(groups):
        name = _dimension(re.sub(r"_?(MIN|LO|INDEX)$", "", names[0]))
        values = [
            np.asarray(columns[column][0]).reshape(table.get("NAXIS2"), -1)[::stride, 0]
            for column in names[:2]
        ]
        again = np.flatnonzero(np.all([part == part[:1] for part in values], axis=0))[1:]
        size = int(again[0]) if again.size and number < len(groups) - 1 else len(values[0])
        stride *= max(size, 1)
        if values[0].dtype.kind not in "iuf" or names[0].endswith("_INDEX"):
            axes.append(Axis(name, size))
            continue
        units = [columns[column][1] for column in names[:2]]
        if name == "energy" and table.get("CREATOR") != CREATOR:
            units = [
                energy_unit(unit or units[0]) or ("MeV" if table.name == "ENERGIES" else "keV")
                for unit in units
            ]
        ends = [
            Axis(name, size, points=part[:size].astype(np.float64), units=unit)
            for part, unit in zip(values, units, strict=True)
        ]
        low, high = ends[0].points, ends[-1].in_units(units[0]).points
        if len(ends) == 2 and name == "energy" and not (np.isfinite(high) & (low >= 0) & (high > low)).all():  # type: ignore[operator, arg-type]
            raise InputError(
                f"{table}: {names[0]} and {names[1]} are not the rising edges of bands. Mend the table."
            )
        axes.append(dated(Axis(name, size, low, high, None, units[0]) if len(ends) == 2 else ends[0], table))
    return _distinct(axes)


def _from_header(hdu: Hdu, number: int, size: int) -> Axis:
    ctype = str(hdu.get(f"CTYPE{number}", default=""))
    name, units = _dimension(ctype), hdu.get(f"CUNIT{number}")
    step = hdu.number_of(f"CD{number}_{number}") or hdu.number_of(f"CDELT{number}")
    # Only the standard's ENER can be trusted: gtbin writes a linear "Energy" axis for logarithmic bands.
    if not step or (name == "energy" and ctype not in ("ENER", "ENER-LOG")):
        return Axis(name, size)
    start = hdu.number_of(f"CRVAL{number}", 0)
    step *= hdu.number_of(f"PC{number}_{number}", 1)
    offsets = step * (np.arange(2 * size + 1) / 2 + 0.5 - hdu.number_of(f"CRPIX{number}", 0))
    values = start * np.exp(offsets / start) if ctype.endswith("-LOG") and start else start + offsets
    if name != "energy":
        axis = Axis(name, size, points=values[1::2], units=units and str(units))
        return axis if ctype.upper() == "MJD" else dated(axis, hdu)
    low, high = np.sort([values[:-1:2], values[2::2]], axis=0)
    return (
        Axis(name, size, low, high, None, energy_unit(units) or "J") if low.min() >= 0 else Axis(name, size)
    )


def _stated_band(hdu: Hdu) -> Axis | None:
    """From E_MIN, E_MAX and EUNIT, or from the selection of ENERGY or PI that the mission's tools record."""
    stated = [(f"{hdu.get('E_MIN')}:{hdu.get('E_MAX')}", hdu.get("EUNIT"), False)]
    for n in (
        key[5:] for key in hdu.header if key.startswith("DSTYP") and str(hdu.get(key)).upper() == "ENERGY"
    ):
        stated.append((str(hdu.get(f"DSVAL{n}")), hdu.get(f"DSUNI{n}", f"DSUNIT{n}"), True))
    for text, units, is_selection in stated:
        with contextlib.suppress(ValueError):
            low, high = np.array(text.split(":"), np.float64)[:, None]
            if str(units).lower() in ENERGY_UNITS and 0 <= low[0] < high[0] < np.inf:
                return Axis("energy", 1, low, high, None, energy_unit(units), is_selection)
    channels = ChannelSelection.of(hdu)
    return channels.band() if channels else None


def _dimension(label: str) -> str:
    if _ENERGY.match(label):
        return "energy"
    if _TIME.match(label):
        return "time"
    name = re.sub(r"\W+", "_", label.split("-")[0].lower(), flags=re.ASCII).strip("_")
    return f"axis_{name}" if name in (*SPATIAL, "", "sky", "counts", "model", "mask", "exposure") else name


def _distinct(axes: list[Axis]) -> list[Axis]:
    """Of two unnamed axes, the second is time, as in a cube."""
    named: list[Axis] = []
    for axis in axes:
        taken = {other.name for other in named}
        spare = (
            ["time"]
            if axis.name == "energy" and axis.centres is None and all(a.name != "time" for a in axes)
            else []
        )
        name = next(name for name in (axis.name, *spare, f"axis_{len(named) + 3}") if name not in taken)
        named.append(dataclasses.replace(axis, name=name))
    return named
