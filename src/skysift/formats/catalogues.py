"""Catalogues of known sources, as others publish or save them, to match ours against."""

import os
from typing import Any

import astropy.units as u
import numpy as np
from astropy.coordinates import SkyCoord
from astropy.table import Column, Table

from skysift.errors import InputError, OptionError
from skysift.formats.catalogue_files import read_tables
from skysift.formats.naming import expand
from skysift.formats.position_columns import bare, read_positions
from skysift.store.folder import Folder, without_credentials
from skysift.store.locations import folder_at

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
        [folder_at(expand(os.fspath(catalogue))[0].path)] if isinstance(catalogue, str | os.PathLike) else []
    )


def table_of(positions: SkyCoord) -> Table:
    return Table({"ra": positions.icrs.ra.deg.reshape(-1), "dec": positions.icrs.dec.deg.reshape(-1)})


def read_known(catalogue: Any) -> tuple[SkyCoord, Any]:
    """The positions and names in a Table or a file. Rows without a position are left out."""
    if isinstance(catalogue, SkyCoord):
        catalogue = table_of(catalogue)
    if not isinstance(catalogue, Table | str | os.PathLike):
        raise OptionError("match must be a catalogue's path, an astropy Table or a SkyCoord.")
    label = "The catalogue" if isinstance(catalogue, Table) else without_credentials(os.fspath(catalogue))
    tables = [catalogue] if isinstance(catalogue, Table) else read_tables(os.fspath(catalogue))
    for table in tables:
        if positions := read_positions(label, table):
            lon, lat, frame = positions
            if not (known := np.isfinite(lon + lat)).any():
                problem = "no row with a position" if len(table) else "column names but no rows"
                raise InputError(f"{label} has {problem}. Name a catalogue that lists sources.")
            return SkyCoord(lon[known], lat[known], unit="deg", frame=frame), _names(table)[known]
    columns = ", ".join(name for table in tables[:1] for name in table.colnames[:20])
    raise InputError(
        f"{label} has no columns RA and DEC, or GLON and GLAT (it has {columns or 'none'}). Rename them."
    )


def _names(table: Table) -> Any:
    named = {bare(name).upper(): name for name in reversed(table.colnames)}
    column = next((named[key] for key in _NAMES if key in named), None)
    if column is None:
        return np.array([f"row {i}" for i in range(len(table))])
    names = np.ma.filled(table[column].astype(str), "")
    return np.array([(n.decode(errors="replace") if isinstance(n, bytes) else str(n)).strip() for n in names])


def add_matches(table: Table, known: tuple[SkyCoord, Any]) -> None:
    positions, names = known
    nearest, distance = np.zeros(0, int), np.zeros(0) * u.deg
    if len(table):
        nearest, distance, _ = SkyCoord(table["ra"], table["dec"]).match_to_catalog_sky(positions)
    table["match_name"] = Column(names[nearest], description="nearest known source")
    table["match_distance"] = Column(distance.to_value(u.deg), unit="deg", description="distance to it")
