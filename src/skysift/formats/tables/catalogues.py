"""Catalogues of known sources, as others publish or save them, to match ours against."""

import os
from typing import Any, TypeAlias

import astropy.units as u
import numpy as np
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.table import Column, Table

from skysift.config.options import PathLike
from skysift.errors import InputError, OptionError
from skysift.formats.tables.catalogue_files import read_table
from skysift.formats.tables.position_columns import find_name, label_of, read_positions

TableLike: TypeAlias = PathLike | Table | SkyCoord


def as_table(sources: TableLike, option: str, coords: xr.Dataset | None = None) -> Table:
    """The value of an option that takes sources: a path, a Table or a SkyCoord.

    `coords` are those of the cube, by which regions in pixels are placed.
    """
    if isinstance(sources, SkyCoord):
        return Table({"ra": sources.icrs.ra.deg.reshape(-1), "dec": sources.icrs.dec.deg.reshape(-1)})
    if isinstance(sources, str | os.PathLike):
        return read_table(os.fspath(sources), coords)
    if not isinstance(sources, Table):
        raise OptionError(f"{option} must be a catalogue's path, an astropy Table or a SkyCoord.")
    return sources


def read_known(catalogue: TableLike, coords: xr.Dataset | None = None) -> tuple[SkyCoord, Any]:
    """The positions and names of the rows that have a position."""
    table = as_table(catalogue, "match", coords)
    positions = read_positions(table)
    if not (placed := np.isfinite(positions.spherical.lon + positions.spherical.lat)).any():
        problem = "no row with a position" if len(table) else "column names but no rows"
        raise InputError(f"{label_of(table)} has {problem}. Name a catalogue that lists sources.")
    return positions[placed], _names(table)[placed]


def _names(table: Table) -> Any:
    """Python strings, which NumPy does not pad to the longest."""
    if (column := find_name(name for name in table.colnames if len(table[name].shape) == 1)) is None:
        return np.array([f"row {i}" for i in range(len(table))], object)
    cells = ("" if cell is None else cell for cell in table[column].tolist())
    names = (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell) for cell in cells)
    return np.array([name.strip() for name in names], object)


def add_matches(table: Table, known: tuple[SkyCoord, Any]) -> None:
    positions, names = known
    nearest, distance = np.zeros(0, int), np.zeros(0) * u.deg
    if len(table):
        nearest, distance, _ = read_positions(table).match_to_catalog_sky(positions)
    table["match_name"] = Column(names[nearest].astype(str), description="nearest known source")
    table["match_distance"] = Column(distance.to_value(u.deg), unit="deg", description="distance to it")
