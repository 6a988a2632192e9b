"""Read a region file: ds9's or CIAO's text, or a FITS table."""

import codecs
import dataclasses
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from astropy.utils.data import get_readable_fileobj

from skysift.errors import InputError
from skysift.formats.files import FITS_START, InputFile
from skysift.formats.fits.hdus import Hdu, find_hdu, read_hdus
from skysift.formats.naming import Src
from skysift.formats.regions.entries import SYSTEMS, Entry
from skysift.sky.shapes import IMAGE, PHYSICAL, Shape
from skysift.store.folder import without_credentials
from skysift.store.locations import folder_at
from skysift.store.scratch import Scratch

MOST_BYTES = 100 << 20
_ENDINGS = (".reg", ".reg.gz", ".region", ".ds9")
_OTHER_SYSTEMS = re.compile(r"linear|amplifier|detector|tile|wcs[a-z0]?")
_STATEMENT = re.compile(r"""(?:\{[^{}]*\}|="[^"]*"|='[^']*'|[^;])+""")
_SHAPE = re.compile(r"([-+!*&|\s]*)([a-z]+)\s*\(([^()]*)\)")
_BARE_SHAPE = re.compile(r"([-+!]?)\s*(?:[a-z]+\s+(?=point))?([a-z]+)\s*\(?([-+\d.][^()]*)\)?")
_NAME = re.compile(r"""(?i)\btext\s*=\s*(?:\{([^{}]*)\}|"([^"]*)"|'([^']*)')""")
_INCLUDE = re.compile(r"(?i)\binclude\s*=\s*(\w+)")
_LOOKS_LIKE_REGIONS = re.compile(
    rb"(?im)\A\W*Region file format"
    rb"|^(\w+ ?; ?)?[-+!]?(circle|ellipse|annulus|(rot)?box|polygon|pie|point|field) ?\("
)
_PLAIN_SIGNS = str.maketrans("−–′’″”", "--''\"\"")
# Which values of a FITS row's R and ROTANG a shape takes.
_FITS_VALUES = {
    "circle": (1, 0),
    "annulus": (2, 0),
    "ellipse": (2, 1),
    "box": (2, 1),
    "rotbox": (2, 1),
    "elliptannulus": (4, 1),
    "rotrectangle": (0, 1),
    "pie": (2, 2),
    "sector": (0, 2),
}


@dataclass
class RegionFile:
    """The union of some terms, less the excluded shapes. With no term, that is all but those."""

    label: str
    terms: list[list[Shape]] = field(default_factory=list)  # each is the intersection of its shapes
    excluded: list[Shape] = field(default_factory=list)

    @property
    def shapes(self) -> list[Shape]:
        return [*itertools.chain(*self.terms), *self.excluded]

    def add(self, term: list[Shape]) -> None:
        if len({shape.space for shape in term}) > 1:
            raise InputError(
                f"{term[0].origin} joins shapes on the sky and in pixels. Use one kind in a line."
            )
        self.terms.append(term)


def is_region_text(path: str) -> bool:
    """By its name, or else by its first lines."""
    with folder_at(path).open() as file:
        start = file.read(1 << 12)
    if start.startswith(FITS_START):
        return False
    is_named = without_credentials(path).lower().endswith(_ENDINGS)
    return is_named or bool(_LOOKS_LIKE_REGIONS.search(start.removeprefix(codecs.BOM_UTF8)))


def region_table(hdus: list[Hdu], wanted: str | None) -> Hdu | None:
    """The table of regions that is named, or else the first."""
    chosen = [find_hdu(hdus, wanted)] if wanted else hdus
    return next((hdu for hdu in chosen if is_region_table(hdu)), None)


def is_region_table(hdu: Hdu) -> bool:
    """A catalogue may have a column SHAPE too, but then has no other sign of regions."""
    columns = {name.upper() for name in hdu.columns}
    return "SHAPE" in columns and (hdu.name.startswith("REG") or bool(columns & {"ROTANG", "COMPONENT"}))


def read_regions(src: Src) -> RegionFile:
    with folder_at(src.path).open() as packed, get_readable_fileobj(packed, encoding="binary") as file:
        data = file.read(MOST_BYTES + 1)
    if data.startswith(FITS_START):
        scratch = Scratch()
        try:
            if (table := region_table(read_hdus(InputFile.open(src.path, scratch)), src.hdu)) is None:
                raise InputError(f"{src} holds no table of regions, with a SHAPE column. Check the path.")
            return table_regions(table)
        finally:
            scratch.close()
    if len(data) > MOST_BYTES:
        raise InputError(f"{src} is larger than {MOST_BYTES >> 20} MB. Give so many regions as a mask image.")
    if b"\0" in data:
        raise InputError(f"{src} is not a region file in plain text. Save it as UTF-8.")
    return text_regions(data.decode("utf-8-sig", "replace"), str(src))


def text_regions(text: str, label: str) -> RegionFile:
    found, system, included = RegionFile(label), None, True
    for number, line in enumerate(text.splitlines(), 1):
        origin = f"{label}, line {number}"
        for statement in () if line.lstrip().startswith("#") else _STATEMENT.findall(line):
            body, _, properties = statement.partition("#")
            # The two bars join the parts of a composite, each of which is a shape of its own.
            body = body.translate(_PLAIN_SIGNS).lower().strip().removesuffix("||").strip()
            word = re.split(r"[\s(]", body, maxsplit=1)[0]
            if _OTHER_SYSTEMS.fullmatch(word):
                raise InputError(
                    f"{origin}: {word} coordinates are not read. Save the regions in fk5, icrs, galactic, "
                    "image or physical coordinates."
                )
            if word in SYSTEMS:
                system, body = word, body.removeprefix(word).strip()
            if word == "global":
                included = _is_included(statement, included)
            elif body and word not in ("text", "composite"):
                _add_line(found, list(_entries(body, properties, system, included, origin)))
    return found


def _is_included(properties: str, default: bool) -> bool:
    """ds9 writes 0 for an exclusion, and the `regions` package may write False."""
    stated = _INCLUDE.search(_NAME.sub("", properties))
    return default if stated is None else stated[1].lower() not in ("0", "false")


def _entries(
    body: str, properties: str, system: str | None, included: bool, origin: str
) -> Iterator[tuple[str, Entry]]:
    """Each shape of a statement, after its operator: + for a union, * for an intersection, or -."""
    matches, end = [], 0
    while match := _SHAPE.match(body, end):
        matches.append(match)
        end = match.end()
    if end < len(body):
        if (match := _BARE_SHAPE.fullmatch(body)) is None:
            raise InputError(
                f"{origin}: {body[:80]!r} is no shape or coordinate system. Mend it, or start it with #."
            )
        matches = [match]
    name = "".join(filter(None, named.groups())).strip() if (named := _NAME.search(properties)) else ""
    is_left_out = not _is_included(properties, included)
    for signs, kind, listed in (match.groups() for match in matches):
        values = tuple(value.rstrip(".") for value in re.split(r"[\s,]+", listed.replace("''", '"')) if value)
        operator = "-" if "-" in signs or is_left_out else "*" if set(signs) & set("*&") else "+"
        negated = ("!" in signs) != (operator == "-")
        entry = Entry(origin, system or PHYSICAL, kind, values, negated, name)
        yield operator, entry if system else _in_implied_system(entry)


def _in_implied_system(entry: Entry) -> Entry:
    """CIAO names none: a position is physical, unless it is sexagesimal, or marked as degrees or image."""
    x = entry.values[0] if entry.values else ""
    if not re.search("[:dh]", x):
        return dataclasses.replace(entry, system=IMAGE if x.endswith("i") else PHYSICAL)
    if bare := entry.bare_sizes():
        raise InputError(
            f'{entry.origin}: the size {bare[0]} may be in pixels or degrees. Add its unit, as in 5" or 0.1d.'
        )
    return dataclasses.replace(entry, system="icrs")


def _add_line(found: RegionFile, entries: list[tuple[str, Entry]]) -> None:
    shapes = [(operator, entry.shape()) for operator, entry in entries]
    if all(shape.negated for _, shape in shapes) and all(operator != "+" for operator, _ in shapes[1:]):
        found.excluded += [dataclasses.replace(shape, negated=False) for _, shape in shapes]
        return
    if shapes[0][0] == "*":
        raise InputError(
            f"{shapes[0][1].origin} starts with an intersection. Join it to the line that it continues."
        )
    terms: list[list[Shape]] = []
    for operator, shape in shapes:
        if operator == "+" or not terms:
            terms.append([])
        terms[-1].append(shape)
    for term in terms:
        found.add(term)


def table_regions(hdu: Hdu) -> RegionFile:
    """By the FITS REGION standard (Rots and McDowell): rows of one COMPONENT intersect."""
    columns, found = hdu.table(), RegionFile(str(hdu))
    position = next((pair for pair in (("X", "Y"), ("RA", "DEC")) if set(pair) <= set(columns)), None)
    if position is None:
        raise InputError(
            f"{hdu} has no columns X and Y (it has {', '.join(hdu.columns[:20])}). Save the regions in sky "
            "or physical coordinates."
        )
    on_sky = position[0] == "RA" or str(columns["X"][1]).lower().startswith("deg")
    components: dict[int, list[Shape]] = {}
    for row, written in enumerate(columns["SHAPE"][0]):
        written, origin = str(written).strip().lower(), f"{hdu}, row {row + 1}"
        x, y, sizes, angles = (
            np.atleast_1d(columns[name][0][row]).tolist()
            if name in columns
            else [0.0] * 2 * (name == "ROTANG")
            for name in (*position, "R", "ROTANG")
        )
        kind = written.lstrip("! ")
        if kind == "elliptannulus" and len(angles) > 1 and abs(angles[1] - angles[0]) > 0:
            raise InputError(
                f"{origin}: the two ellipses of the annulus have different angles. Give them as the rows "
                "ELLIPSE and !ELLIPSE of one component."
            )
        values = _row_values(kind, list(zip(x, y, strict=False)), sizes, angles)
        entry = Entry(origin, "icrs" if on_sky else PHYSICAL, kind, tuple(map(repr, values)), kind != written)
        if "COMPONENT" in columns:
            components.setdefault(int(columns["COMPONENT"][0][row]), []).append(entry.shape())
        else:
            _add_line(found, [("+", entry)])
    for term in components.values():
        found.add(term)
    return found


def _row_values(
    kind: str, points: list[tuple[float, float]], sizes: list[float], angles: list[float]
) -> list[float]:
    """In the order in which text lists them. A row's arrays are padded to the longest."""
    if kind == "polygon":
        if points[0] in points[1:]:
            points = points[: points.index(points[0], 1)]
        while len(points) > 3 and (points[-1] == (0, 0) or np.isnan(points[-1]).any()):
            points.pop()
    else:
        points = points[: {"rectangle": 2, "rotrectangle": 2, "line": 2, "field": 0}.get(kind, 1)]
    radii, turns = _FITS_VALUES.get(kind, (0, 0))
    if kind == "pie" and not np.nan_to_num(sizes[:2]).any():  # the standard's has no radii, and CIAO's has
        radii = 0
    if kind == "box" and np.isnan(angles[0]):  # nor has its box an angle
        turns = 0
    return [*itertools.chain(*points), *sizes[:radii], *angles[:turns]]
