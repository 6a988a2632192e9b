"""Catalogues of known sources, as others publish or save them, to match ours against."""

import os
import re
import warnings
from typing import Any

import astropy.units as u
import numpy as np
from astropy.coordinates import Angle, SkyCoord
from astropy.table import Column, Table

from skysift.errors import InputError, OptionError
from skysift.formats.hdus import find_hdu
from skysift.formats.maps import MapReader
from skysift.formats.naming import expand
from skysift.formats.source_files import table_format
from skysift.store.folder import Folder

_POSITIONS = {
    "icrs": (r"_?RA_?(J?2000|ICRS|DEG)?", r"_?DEC?_?(J?2000|ICRS|DEG)?"),
    "galactic": (r"_?GLON|L|LII", r"_?GLAT|B|BII"),
}
_UNITS = {  # in degrees
    r"|°|d|deg(ree)?s?|j?2000(\.0)?|icrs|fk5|.*:.*|[hd]ms": 1.0,
    r"h|hrs?|hours?|hourangle": 15.0,
    r"rad(ian)?s?": 180 / np.pi,
    r"arcmin": 1 / 60,
    r"arcsec": 1 / 3600,
}
_NAMES = (
    "SOURCE_NAME",
    "NAME",
    "IAUNAME",
    "IAU_NAME",
    "MAIN_ID",
    "DESIGNATION",
    "SOURCE",
    "OBJECT",
    "ID",
    "SRCID",
)


def origin(catalogue: Any) -> list[Folder]:
    return (
        [Folder.at(expand(os.fspath(catalogue))[0].path)] if isinstance(catalogue, str | os.PathLike) else []
    )


def table_of(positions: SkyCoord) -> Table:
    return Table({"ra": positions.icrs.ra.deg.reshape(-1), "dec": positions.icrs.dec.deg.reshape(-1)})


def read_known(catalogue: Any) -> tuple[SkyCoord, Any]:
    """The positions and names in a Table or a file. Rows without a position are left out."""
    if isinstance(catalogue, SkyCoord):
        catalogue = table_of(catalogue)
    if not isinstance(catalogue, Table | str | os.PathLike):
        raise OptionError("match must be a catalogue's path, an astropy Table or a SkyCoord.")
    label = "The catalogue" if isinstance(catalogue, Table) else os.fspath(catalogue)
    tables = [catalogue] if isinstance(catalogue, Table) else _tables(label)
    for table in tables:
        named = {
            re.sub(r"\s*[(\[].*|\.", "", name).strip().upper(): name for name in reversed(table.colnames)
        }
        for frame, patterns in _POSITIONS.items():
            found = [
                next((named[key] for key in reversed(named) if re.fullmatch(p, key)), None) for p in patterns
            ]
            if all(found):
                lon, lat = (
                    _degrees(label, table[name], frame == "icrs" and not i) for i, name in enumerate(found)
                )
                known = np.isfinite(lon + lat)
                if not known.any() or (abs(lat[known]) > 90).any():
                    raise InputError(
                        f"{label}: {found[0]} and {found[1]} hold no positions, or latitudes beyond 90°. "
                        "Mend them."
                    )
                column = next((named[key] for key in _NAMES if key in named), None)
                names = (
                    [f"row {i}" for i in range(len(table))]
                    if column is None
                    else np.ma.filled(table[column].astype(str), "")
                )
                texts = np.array(
                    [(n.decode(errors="replace") if isinstance(n, bytes) else str(n)).strip() for n in names]
                )
                return SkyCoord(lon[known], lat[known], unit="deg", frame=frame), texts[known]
    columns = ", ".join(name for table in tables[:1] for name in table.colnames[:20])
    raise InputError(
        f"{label} has no columns RA and DEC, or GLON and GLAT (it has {columns or 'none'}). Rename them."
    )


def _tables(text: str) -> list[Table]:
    (src, *more), reader = expand(text), MapReader()
    if more:
        raise InputError(f"{text} matches several files. Name one catalogue.")
    form = table_format(src.path)
    with warnings.catch_warnings(action="ignore"):
        if form == "fits" or src.path.lower().endswith((".gz", ".ftz")):
            hdus = reader.hdus(src.path)[1]
            chosen = [find_hdu(hdus, src.hdu)] if src.hdu else [hdu for hdu in hdus if hdu.shape is None]
            return [
                Table.read(hdu.file.local, format="fits", hdu=hdu.number, unit_parse_strict="silent")
                for hdu in chosen
            ]
        try:
            return [
                Table.read(src.path, format=form)
                if form in ("votable", "ascii.ecsv")
                else _text_table(src.path)
            ]
        except (ValueError, IndexError, KeyError) as error:
            raise InputError(
                f"{src} cannot be read as a table ({str(error).strip()[:150]}). Save it as UTF-8 CSV, or as "
                "FITS."
            ) from None


def _text_table(name: str) -> Table:
    """As a spreadsheet saves it: any separator, empty rows, and perhaps a title above the header."""
    with open(name, encoding="utf-8-sig") as file:
        lines = [line.lstrip("# ") if i == 0 else line for i, line in enumerate(file.read().splitlines())]
    lines = [line for line in lines if line.strip(' \t,;|"')]
    wanted = re.compile(
        r"(?i)(?<![a-z])(ra|glon|l)(j?2000|deg)?(?![a-z]).*(?<![a-z])(dec?|glat|b)(j?2000|deg)?(?![a-z])|(?<![a-z])dec?(?![a-z]).*(?<![a-z])ra(?![a-z])"
    )
    start = next((i for i, line in enumerate(lines[:50]) if wanted.search(line)), 0)
    header = lines[start].lstrip("# ")
    separator = max(",;\t|", key=header.count) if set(",;\t|") & set(header) else " "
    # All as text, so that a name such as 007 stays whole.
    return Table.read(
        [header, *lines[start + 1 :]],
        format="ascii.csv",
        delimiter=separator,
        comment="#",
        guess=False,
        fast_reader=False,
        converters={"*": str},
    )


def _degrees(label: str, column: Any, hours: bool) -> Any:
    """Numbers are in the column's unit, or that in its name, or degrees. Sexagesimal RA is in hours."""
    stated = str(column.unit or next(iter(re.findall(r"[(\[](.*?)[)\]]", column.name)), "")).strip().lower()
    scale = next((factor for spelling, factor in _UNITS.items() if re.fullmatch(spelling, stated)), None)
    if scale is None:
        raise InputError(
            f"{label}: {column.name} is in {stated}, which is not a known angle. Give it in degrees."
        )
    if column.dtype.kind in "iuf":
        return np.ma.filled(np.ma.asarray(getattr(column, "value", column), float), np.nan) * scale
    degrees = []
    for row, value in enumerate(column):
        text = "" if value is np.ma.masked else str(value).strip().replace("−", "-")
        try:
            if re.fullmatch(r"[-+]?\d*[.,]?\d*(e[-+]?\d+)?|nan", text, re.IGNORECASE):
                degrees.append(float(text.replace(",", ".") or "nan") * scale)
            else:
                degrees.append(Angle(text, unit=u.hourangle if hours else u.deg).deg)
        except ValueError:
            raise InputError(
                f"{label}: {column.name} holds {text!r} in row {row + 1}, which is no angle. Mend it."
            ) from None
    return np.array(degrees)


def add_matches(table: Table, known: tuple[SkyCoord, Any]) -> None:
    positions, names = known
    nearest, distance = np.zeros(0, int), np.zeros(0) * u.deg
    if len(table):
        nearest, distance, _ = SkyCoord(table["ra"], table["dec"]).match_to_catalog_sky(positions)
    table["match_name"] = Column(names[nearest], description="nearest known source")
    table["match_distance"] = Column(distance.to_value(u.deg), unit="deg", description="distance to it")
