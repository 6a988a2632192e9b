"""One shape as a region file writes it, read into numbers.

The `regions` package reads coordinates, sizes and their units. It passes over physical coordinates and
several of CIAO's shapes, so each shape is first put as one that it knows.
"""

import dataclasses
import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

from skysift.errors import InputError
from skysift.sky.shapes import IMAGE, PHYSICAL, Shape

SYSTEMS = {
    **{name: name for name in (IMAGE, PHYSICAL, "icrs", "fk5", "fk4", "galactic")},
    "j2000": "fk5",
    "b1950": "fk4",
    "ecliptic": "barycentricmeanecliptic",
}
_FORMS = {
    "circle": "x, y, radius",
    "annulus": "x, y, inner radius, outer radius",
    "ellipse": "x, y, radius, radius, angle",
    "box": "x, y, width, height, angle",
    "rectangle": "x1, y1, x2, y2, in pixels",
    "polygon": "x1, y1, x2, y2, x3, y3, …",
    "pie": "x, y, inner radius, outer radius, angle, angle",
    "sector": "x, y, angle, angle",
    "panda": "x, y, angle, angle, count, inner radius, outer radius, count",
    "field": "",
    "point": "x, y",
    "line": "x1, y1, x2, y2",
}
_SYNONYMS = {"rotbox": "box", "rotrectangle": "rectangle", "elliptannulus": "ellipse"}
_ZERO = re.compile(r"""[-+]?0*\.?0+(e[-+]?\d+)?["'drip]?""")
_FULL_TURN = 1e-3  # degrees by which the rounded angles of a whole ring may differ from 360°


@dataclass(frozen=True)
class Entry:
    origin: str  # its file and line
    system: str  # a key of SYSTEMS
    kind: str
    values: tuple[str, ...]
    negated: bool = False
    name: str = ""

    def shape(self) -> Shape:
        kind = _SYNONYMS.get(self.kind, self.kind)
        if kind not in _FORMS:
            raise InputError(
                f"{self.origin}: the shape '{self.kind}' is unknown. Draw it with these: {', '.join(_FORMS)}."
            )
        try:
            shape = self._read(kind)
            if not all(map(math.isfinite, (*shape.x, *shape.y, shape.angle, *shape.sector))):
                raise ValueError("a number is not finite")
        except (ValueError, LookupError, TypeError) as error:
            written = f"{self.kind}({','.join(self.values)})"[:200]
            cause = (
                f" ({str(error).strip('.')[:150]})" if isinstance(error, ValueError) and str(error) else ""
            )
            raise InputError(
                f"{self.origin}: {written} cannot be read in {self.system} coordinates{cause}. Write it as "
                f"{self.kind}({_FORMS[kind]}), with position and size both on the sky or both in pixels."
            ) from None
        return dataclasses.replace(shape, negated=self.negated, name=self.name, origin=self.origin)

    def bare_sizes(self) -> list[str]:
        """Those without a unit, but for 0, which needs none."""
        kind, rest = _SYNONYMS.get(self.kind, self.kind), self.values[2:]
        pairs = rest[: len(rest) // 2 * 2]
        sizes = {"circle": rest, "annulus": rest, "ellipse": pairs, "box": pairs}
        sizes |= {"pie": rest[:-2], "panda": rest[3:5]}
        return [size for size in sizes.get(kind, ()) if size[-1].isdigit() and not _ZERO.fullmatch(size)]

    def _read(self, kind: str) -> Shape:
        centre, rest, count = self.values[:2], self.values[2:], len(self.values)
        if (kind, count) == ("circle", 3):
            return self._ring("circle", centre, (), rest)
        if kind == "annulus" and count >= 4:  # several rings, one around the other
            return self._ring("circle", centre, rest[:1], rest[-1:])
        if kind in ("ellipse", "box") and (count == 4 or (count > 4 and count % 2)):
            sizes, angle = (rest, "0") if count == 4 else (rest[:-1], rest[-1])
            return self._ring(kind, centre, sizes[:2] if len(sizes) > 2 else (), sizes[-2:], angle)
        if (kind, count) == ("pie", 6):
            return _sector(self._ring("circle", centre, rest[:1], rest[1:2]), *rest[2:])
        if (kind, count) == ("panda", 8):
            return _sector(self._ring("circle", centre, rest[3:4], rest[4:5]), *rest[:2])
        if kind in ("pie", "sector") and count == 4:
            return _sector(_unbounded(self._plain("point", centre)), *rest)
        if (kind, count) == ("field", 0):
            return _unbounded(self._plain("point", ("0", "0")))
        if kind == "rectangle" and count in (4, 5) and self.system in (IMAGE, PHYSICAL):
            x1, y1, x2, y2, turn = map(float, (*self.values, "0")[:5])
            sides = abs(x2 - x1) / 2, abs(y2 - y1) / 2
            return Shape("box", self.system, ((x1 + x2) / 2,), ((y1 + y2) / 2,), sides, angle=turn)
        if (kind, count) in (("point", 2), ("line", 4)) or (
            kind == "polygon" and count >= 6 and not count % 2
        ):
            return self._plain(kind, self.values)
        raise ValueError(f"it has {count} values")

    def _ring(
        self, kind: str, centre: tuple[str, ...], inner: tuple[str, ...], outer: tuple[str, ...], *angle: str
    ) -> Shape:
        if any(map(_ZERO.fullmatch, outer)):  # detection tools list such sources, which cover nothing
            return dataclasses.replace(self._plain("point", centre), kind=kind)
        shape = self._plain(kind, (*centre, *outer, *angle))
        if not inner or any(map(_ZERO.fullmatch, inner)):
            return shape
        hole = self._plain(kind, (*centre, *inner, *angle)).outer
        if hole[0] > shape.outer[0] or hole[1] > shape.outer[1]:
            raise ValueError("its inner edge lies beyond its outer")
        return dataclasses.replace(shape, inner=hole)

    def _plain(self, kind: str, values: tuple[str, ...]) -> Shape:
        from regions import Regions  # slow to load

        in_pixels = self.system in (IMAGE, PHYSICAL)
        if self.system == PHYSICAL:
            if any(value.endswith("i") for value in values):
                raise ValueError("'i' marks image pixels")
            values = tuple(value.removesuffix("p") for value in values)
        text = f"{IMAGE if in_pixels else self.system}\n{kind}({','.join(values)})"
        with warnings.catch_warnings(action="ignore"):
            found = Regions.parse(text, format="ds9")
        if len(found) != 1:  # it skips what it cannot read
            raise ValueError
        region = found[0]
        places = {"polygon": ["vertices"], "line": ["start", "end"]}.get(kind, ["center"])
        x, y = zip(*(pair for name in places for pair in _pairs(getattr(region, name))), strict=True)
        if kind == "circle":
            outer = (_number(region.radius),) * 2
        else:
            outer = _number(getattr(region, "width", 0)) / 2, _number(getattr(region, "height", 0)) / 2
        return Shape(kind, SYSTEMS[self.system], x, y, outer, angle=_number(getattr(region, "angle", 0)))


def _number(value: Any) -> float:
    return float(value.to_value("deg") if hasattr(value, "unit") else value)


def _pairs(place: Any) -> list[tuple[float, float]]:
    x, y = (place.x + 1, place.y + 1) if hasattr(place, "xy") else (place.data.lon.deg, place.data.lat.deg)
    return [(float(x), float(y))] if place.isscalar else list(zip(x.tolist(), y.tolist(), strict=True))


def _unbounded(point: Shape) -> Shape:
    return dataclasses.replace(point, kind="circle", outer=(math.inf, math.inf))


def _sector(shape: Shape, first: str, last: str) -> Shape:
    start, stop = (float(angle.removesuffix("d")) for angle in (first, last))
    width = (stop - start) % 360
    is_whole = not width or abs(abs(stop - start) - 360) < _FULL_TURN
    return dataclasses.replace(shape, sector=(start, 360.0 if is_whole else width))
