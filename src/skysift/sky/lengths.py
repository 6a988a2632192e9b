"""A radius as users give it: an angle, or a number of pixels."""

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Union

if TYPE_CHECKING:
    from astropy.units import Quantity

_DEGREES = {"deg": 1.0, "arcmin": 1 / 60, "arcsec": 1 / 3600, "mas": 1 / 3.6e6, "rad": 180 / math.pi}
_SPELLINGS = {
    "px": r"px|pix(el)?s?",
    "deg": r"°|d|deg(ree)?s?",
    "arcmin": r"['′’]|amin|arc[ -]?min(ute)?s?",
    "arcsec": r"[\"″”]|''|asec|arc[ -]?sec(ond)?s?",
    "mas": r"mas",
    "rad": r"rad(ian)?s?",
}
MOST_PIXELS = 100_000


@dataclass(frozen=True, order=True)
class Length:
    value: float
    in_pixels: bool  # else in degrees

    def __str__(self) -> str:
        return f"{self.value:.12g}{'px' if self.in_pixels else 'deg'}"

    def as_option(self) -> str:
        """As a result records it, with every digit."""
        return f"{self.value!r}".removesuffix(".0") + ("px" if self.in_pixels else "deg")

    def __mul__(self, factor: float) -> "Length":
        return Length(self.value * factor, self.in_pixels)


LengthLike = Union[str, Length, "Quantity"]


def length(value: Any) -> Length:
    """From text or an astropy Quantity. A bare number could be degrees or pixels, and is refused."""
    if isinstance(value, Length):
        return value
    text = str(value)
    if (own := getattr(value, "unit", None)) is not None:
        text = f"{own.to('deg', value.value)} deg" if own.is_equivalent("deg") else f"{value.value} {own}"
    if match := re.fullmatch(
        r"\s*\+?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*\*?\s*(.+?)\s*", text[:100].lower()
    ):
        for unit, spelling in _SPELLINGS.items():
            size = float(match[1]) * _DEGREES.get(unit, 1)
            if re.fullmatch(spelling, match[2]) and 0 < size <= (MOST_PIXELS if unit == "px" else 180):
                return Length(size, unit == "px")
    raise ValueError(
        f"a size with its unit, such as 0.1deg, 6arcmin or 2px, above 0 and up to 180deg or {MOST_PIXELS}px"
    )
