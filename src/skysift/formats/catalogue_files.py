"""The tables in a catalogue's file: FITS, VOTable, ECSV, or text as a spreadsheet saves it."""

import csv
import io
import re
import warnings
import zlib

import numpy as np
from astropy.table import Table
from astropy.utils.data import get_readable_fileobj

from skysift.errors import InputError
from skysift.formats.files import FITS_START
from skysift.formats.hdus import find_hdu
from skysift.formats.maps import MapReader
from skysift.formats.naming import Src, expand
from skysift.formats.position_columns import find_pair
from skysift.formats.source_files import UNREADABLE, parse_table, table_format
from skysift.store.folder import without_credentials
from skysift.store.locations import folder_at

_MOST_TITLES = 50  # lines above the header, other than comments
_COMMENT = re.compile(r"\s*#(?!\d+(?![\d.:]))")  # but #1 is a name
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum):?")


def read_tables(text: str) -> list[Table]:
    src, *more = expand(text)
    if more:
        raise InputError(f"{without_credentials(text)} matches several files. Name one catalogue.")
    form = table_format(without_credentials(src.path).lower().removesuffix(".gz"))
    with warnings.catch_warnings(action="ignore"), folder_at(src.path).open() as packed:
        try:
            with get_readable_fileobj(packed, encoding="binary") as file:
                start = file.read(len(FITS_START))
                is_fits = form == "fits" or start == FITS_START
                data = start if is_fits else start + file.read()
            if not data.strip():
                raise InputError(f"{src} is empty. Check the path, or save the catalogue again.")
            if is_fits:
                return _fits_tables(src)
            if form == "votable":
                return _votables(data)
            return [parse_table(data, form) if form == "ascii.ecsv" else _text_table(data)]
        except InputError:
            raise
        except (*UNREADABLE, EOFError, zlib.error, csv.Error) as error:
            raise InputError(
                f"{src} cannot be read as a table ({str(error).strip()[:150]}). Save it as UTF-8 CSV, or as "
                "FITS."
            ) from None


def _fits_tables(src: Src) -> list[Table]:
    hdus = MapReader().hdus(src.path)[1]
    chosen = [find_hdu(hdus, src.hdu)] if src.hdu else [hdu for hdu in hdus if hdu.shape is None]
    return [
        Table.read(hdu.file.local, format="fits", hdu=hdu.number, unit_parse_strict="silent")
        for hdu in chosen
    ]


def _votables(data: bytes) -> list[Table]:
    from astropy.io.votable import parse

    document, tables = parse(io.BytesIO(data)), []
    systems = {system.ID: system for system in document.iter_coosys()}
    for element in document.iter_tables():
        tables.append(table := element.to_table(use_names_over_ids=True))
        pair, fields = find_pair(table.colnames), dict(zip(table.colnames, element.fields, strict=True))
        if pair and (stated := systems.get(fields[pair[1]].ref)):
            table.meta.update(RADESYS=(stated.system or "").removeprefix("eq_"), EQUINOX=stated.equinox)
    return tables


def _text_table(data: bytes) -> Table:
    """All as text, so that a name such as 007 stays whole."""
    lines = [line for line in data.decode("utf-8-sig").splitlines() if line.strip(' \t,;|"')]
    start, names, separator = _header(lines)
    rows = _cells([line for line in lines[start + 1 :] if not _COMMENT.match(line)], separator)
    if rows and _TOTAL.fullmatch(next(filter(None, rows[-1]), "")):  # a sum of angles may pass for one
        rows.pop()
    for number, row in enumerate(rows, 1):
        if any(row[len(names) :]) and find_pair(names):
            raise ValueError(f"row {number} has {len(row)} cells, but the header has {len(names)}")
        row += [""] * (len(names) - len(row))
    kept = [name for name in dict.fromkeys(names) if name]
    return Table([np.array([row[i] for row in rows], str) for i in map(names.index, kept)], names=kept)


def _header(lines: list[str]) -> tuple[int, list[str], str]:
    """Its place, cells and separator. A title may name RA and Dec too, so the rows below must fit it."""
    found: list[tuple[int, list[str], str]] = []
    plain: list[tuple[int, list[str], str]] = []
    for number, line in enumerate(lines):
        separator = max(",;\t|", key=line.count) if set(",;\t|") & set(line) else " "
        reading = number, _cells([line.lstrip("# ")], separator)[0], separator
        if find_pair(reading[1]):
            found.append(reading)
        elif not _COMMENT.match(line):
            plain.append(reading)
            fitting = [header for header in found if len(header[1]) == len(_cells([line], header[2])[0])]
            if fitting or len(plain) > _MOST_TITLES:
                found = fitting or found
                break
    if not found:
        return plain[0] if plain else (0, [], " ")
    return max(found, key=lambda header: (not _COMMENT.match(lines[header[0]]), header[0]))


def _cells(lines: list[str], separator: str) -> list[list[str]]:
    rows = csv.reader((line.strip(" ") + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]
