"""Numbers, lists and names as messages and tables show them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any


def number_text(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.1f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"


def some(count: int, noun: str) -> str:
    """Such as '1 file' or '2,000 files'."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first_few(parts: Sequence[Any], most: int, separator: str = ", ") -> str:
    return separator.join([*map(str, parts[:most]), *["…"] * (len(parts) > most)])


def printable(text: Any) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text))


def in_ascii(text: Any) -> str:
    """As FITS allows it."""
    return re.sub(r"[^ -~]", "?", str(text))


def show_place(place: Mapping[str, Any]) -> str:
    return ", ".join(f"{dim}={i}" for dim, i in place.items())


def at_place(place: Mapping[str, Any]) -> str:
    """Such as ' at y=3, x=4', or nothing for a single value."""
    return f" at {show_place(place)}" if place else ""


def show_sizes(sizes: Mapping[Any, int]) -> str:
    return "(" + ", ".join(f"{dim}: {size}" for dim, size in sizes.items()) + ")"
