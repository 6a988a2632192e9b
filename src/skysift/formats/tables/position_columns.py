"""Which columns of a catalogue hold names and positions, and in what unit and frame."""

import re
from collections.abc import Iterable
from typing import Any

import astropy.units as u
import numpy as np
from astropy.coordinates import Angle, SkyCoord
from astropy.table import Table
from astropy.wcs import WCS
from astropy.wcs.utils import wcs_to_celestial_frame

from skysift.errors import InputError
from skysift.kernels.types import Indices
from skysift.sky.geometry import Geometry
from skysift.sky.healpix import HealpixGeometry
from skysift.sky.sphere import to_pixel

LABEL = "skysift_file"  # the key in a table's `meta` that names its file, for messages

# Best first, in capitals and without spaces, hyphens or underscores.
_NAMES = (
    "SOURCENAME",
    "NAME",
    "IAUNAME",
    "MAINID",
    "DESIGNATION",
    "SOURCE",
    "OBJECT",
    "ID",
    "SRCID",
    "(SRC|OBJ|OBJECT|TARGET|PSR)NAME",
    "(?!.*(FILE|FIELD|TILE|SURVEY|CLASS|TYPE|ASSOC|MATCH))(.+NAME|NAME.+)",  # those name something else
    "TARGET|IDENTIFIER|PSRJ?|PULSAR",
    "(SOURCE|OBJ|OBJECT)ID",
)
# Best first. Only a whole pair counts, and l and b only in like case: B is also a magnitude.
_PAIRS = (
    *(
        ("icrs", f"(?i)_?RA_?{ending}", f"(?i)_?DEC?_?{ending}")
        for ending in ("J?2000", "ICRS", "DEG", "", "(J?2000|ICRS|DEG)?")
    ),
    ("galactic", "(?i)_?GLON", "(?i)_?GLAT"),
    ("galactic", "(?i)LII", "(?i)BII"),
    ("galactic", "l", "b"),
    ("galactic", "L", "B"),
)
_DEGREES = r"°|d|deg(ree)?s?|dms|\W?d+:\D*"
_UNITS = {  # in degrees
    rf"|{_DEGREES}|j?2000(\.0)?|icrs|fk5|\D*:\D*|hms": 1.0,
    r"h|hrs?|hours?|hourangle": 15.0,
    r"rad(ian)?s?": 180 / np.pi,
    r"arcmin": 1 / 60,
    r"arcsec": 1 / 3600,
}
_BLANK = r"[-–—]*|nan|n/?a|null|none"


def bare(name: str) -> str:
    """A column's name without its unit or its dots."""
    return re.sub(r"\s*[(\[].*|\.", "", name).strip()


def find_pair(names: Iterable[str]) -> tuple[str, str, str] | None:
    """The frame, and the columns of longitude and latitude."""
    stems = {name: bare(name) for name in names}
    for frame, *patterns in _PAIRS:
        lon, lat = ([name for name, stem in stems.items() if re.fullmatch(p, stem)] for p in patterns)
        if lon and lat:
            return frame, lon[0], lat[0]
    return None


def find_name(names: Iterable[str]) -> str | None:
    """The column that names the sources."""
    stems = {name: re.sub(r"[ _-]", "", bare(name)).upper() for name in names}
    return next((name for form in _NAMES for name, stem in stems.items() if re.fullmatch(form, stem)), None)


def label_of(table: Table) -> str:
    return table.meta.get(LABEL, "The catalogue")


def is_on_sky(table: Table) -> bool:
    return bool(find_pair(table.colnames)) or any(isinstance(c, SkyCoord) for c in table.itercols())


def no_positions(label: str, table: Table) -> InputError:
    columns = ", ".join(table.colnames[:20])[:400] or "none"
    return InputError(f"{label} has no columns RA and DEC, or GLON and GLAT (it has {columns}). Rename them.")


def read_positions(table: Table) -> SkyCoord:
    """The position of every row. It is NaN where blank, so that rows never shift."""
    for column in table.itercols():
        if isinstance(column, SkyCoord):
            return SkyCoord(_floats(column.icrs.ra.deg), _floats(column.icrs.dec.deg), unit="deg")
    label = label_of(table)
    if not (pair := find_pair(table.colnames)):
        raise no_positions(label, table)
    frame, lon, lat = pair
    equatorial = frame == "icrs"
    if equatorial and not re.search("(?i)2000|icrs", lon):
        frame = _stated_frame(label, table.meta)
    angles = _degrees(label, table[lon], lon, equatorial), _degrees(label, table[lat], lat, False)
    faults = (lon, np.isinf(angles[0]), "no angle"), (lat, abs(angles[1]) > 90, "beyond 90°")
    for name, is_wrong, fault in faults:
        if is_wrong.any():
            row = is_wrong.argmax()
            raise InputError(
                f"{label}: {name} holds {table[name][row]} in row {row + 1}, which is {fault}. Mend it, or "
                "leave it blank."
            )
    return SkyCoord(*angles, unit="deg", frame=frame)


def _stated_frame(label: str, meta: Any) -> Any:
    """By the FITS rules, in which an equinox alone implies FK4 or FK5, and nothing implies ICRS."""
    system, equinox = str(meta.get("RADESYS") or meta.get("RADECSYS") or "").upper(), meta.get("EQUINOX")
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = ["RA---CAR", "DEC--CAR"]
    try:
        wcs.wcs.radesys = "FK5" if "J2000" in system else system
        wcs.wcs.equinox = float(str(equinox or "nan").lstrip("JB"))
        return wcs_to_celestial_frame(wcs)
    except ValueError:
        raise InputError(
            f"{label}: RADESYS '{system}' with EQUINOX {equinox} is no known frame. Give the positions in "
            "ICRS, FK5 or FK4."
        ) from None


def _floats(values: Any) -> Any:
    return np.asarray(np.ma.filled(values.astype(float), np.nan))


def _scale(unit: str) -> float | None:
    return next((factor for spelling, factor in _UNITS.items() if re.fullmatch(spelling, unit)), None)


def _degrees(label: str, column: Any, name: str, hours: bool) -> Any:
    """The unit is the column's, or that in its name or first row. Without one, sexagesimal RA is in hours."""
    in_name = re.search(r"(?i)(?<=[(\[]).*?(?=[)\]])|deg$", name)
    stated = str(column.unit or (in_name[0] if in_name else "")).strip().lower()
    numeric = column.dtype.kind in "iuf"
    texts = [] if numeric else ["" if value is np.ma.masked else str(value).strip() for value in column]
    if texts and (first := texts[0].strip("()[]").lower()) and _scale(first):
        stated, texts[0] = first, ""
    if (scale := _scale(stated)) is None:
        raise InputError(f"{label}: {name} is in {stated}, which is not a known angle. Give it in degrees.")
    if numeric:
        return _floats(column) * scale
    unit = u.hourangle if hours and not re.fullmatch(_DEGREES, stated) else u.deg
    degrees = np.full(len(texts), np.nan)
    for row, text in enumerate(text.replace("−", "-") for text in texts):
        try:
            if re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", text, re.IGNORECASE):
                degrees[row] = float(text.replace(",", ".")) * scale
            elif not re.fullmatch(_BLANK, text, re.IGNORECASE):
                degrees[row] = Angle(text, unit=unit).deg
        except ValueError:
            raise InputError(
                f"{label}: {name} holds {text!r} in row {row + 1}, which is no angle. Mend it."
            ) from None
    return degrees


def pixel_places(table: Table, geometry: Geometry) -> Indices:
    """For each row, the index of its pixel along y and x, or along cell; -1 outside the map.

    Sky positions come first. The columns x and y, or cell, number the pixels as the map's coordinates do.
    """
    if is_on_sky(table) and (geometry.on_sky or not set(geometry.sizes) <= set(table.colnames)):
        place = read_positions(table).transform_to(geometry.frame(), merge_attributes=False).spherical
        if isinstance(geometry, HealpixGeometry):
            return geometry.places_at(place.lon.deg, place.lat.deg)[:, None]
        x, y = to_pixel(geometry.wcs(), place.lon.deg, place.lat.deg)
    elif not set(geometry.sizes) <= set(table.colnames):
        raise no_positions(label_of(table), table)
    elif isinstance(geometry, HealpixGeometry):
        return geometry.places(np.nan_to_num(_floats(table["cell"]), nan=-1).astype(np.int64))[:, None]
    else:
        y, x = ((_floats(table[dim]) - run.start) / run.step for dim, run in geometry.pixels.items())
    index = np.floor(np.column_stack([y, x]) + 0.5)
    is_inside = ((index >= 0) & (index < list(geometry.sizes.values()))).all(axis=1, keepdims=True)
    return np.where(is_inside, index, -1).astype(np.int64)
