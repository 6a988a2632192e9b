"""The units that headers state for a map's values, and maps brought to one unit."""

import dataclasses
import re
import warnings
from collections.abc import Sequence

import astropy.units as u

from skysift.errors import InputError
from skysift.formats.maps.derived import PerPixel, Scaled
from skysift.formats.maps.reader import SkyMap

# Spellings that pipelines use, and astropy does not know or takes for something else (S is siemens).
_SPELLINGS = {
    "s": ("s", "sec", "secs", "second", "seconds"),
    "ks": ("ks", "ksec"),
    "cm": ("cm",),
    "count": ("count", "counts", "cts", "cnt", "cnts"),
    "photon": ("photon", "photons"),
    "pixel": ("pixel", "pixels"),
}
_STANDARD = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_PURE_NUMBERS = (u.count, u.photon, u.pixel)
Stated = tuple[str, str | None]  # a map's label and its unit


def unit_name(stated: str | None) -> str | None:
    """A BUNIT as astropy reads it, or None if it is no unit, as XMM-Newton's "Primary Array" is not."""
    if stated in (None, "N/A"):  # which astropy reads as newtons per ampere
        return None
    text = re.sub(r"(?i)\s+per\s+", " / ", str(stated))
    text = re.sub("[A-Za-z]+", lambda word: _STANDARD.get(word[0].lower(), word[0]), text)
    return None if _parsed(text) is None else text


def exposures_in_one_unit(maps: Sequence[SkyMap]) -> list[SkyMap]:
    """Each in the unit of the first. One without a unit goes only with others that have none."""
    first = maps[0]
    stated = {found.units for found in maps} - {None}
    if len(stated) <= 1 and not any(map(unit_name, stated)):
        return list(maps)
    target = _physical(first.units)
    return [first, *(_converted(found, _physical(found.units), target, first) for found in maps[1:])]


def exposure_factor(own: Stated, first: Stated) -> float:
    """What brings one exposure to the unit of another, by the same rules."""
    if own[1] == first[1] or not (unit_name(own[1]) or unit_name(first[1])):
        return 1.0
    return _factor(own, first, _physical(own[1]), _physical(first[1]))


def models_in_one_unit(maps: Sequence[SkyMap]) -> list[SkyMap]:
    """As plain counts, which a model without a unit is taken to hold, or else in the unit of the first."""
    maps = list(map(_per_pixel, maps))
    units = [_physical(found.units) or u.one for found in maps]
    target = u.one if units[0].is_equivalent(u.one) else units[0]
    return [_converted(found, unit, target, maps[0]) for found, unit in zip(maps, units, strict=True)]


def _per_pixel(found: SkyMap) -> SkyMap:
    """A model in counts for each unit of solid angle, as counts in each pixel."""
    if (unit := _physical(found.units)) is None or not unit.is_equivalent(1 / u.sr):
        return found
    if not found.geometry.on_sky:
        raise InputError(
            f"{found.label} is in '{found.units}', but has no sky coordinates to give its pixels' size. "
            "Multiply it by their solid angle, and set BUNIT to count."
        )
    array = PerPixel(found.array, found.geometry, float(unit.to(1 / u.sr)))
    return dataclasses.replace(found, array=array, units="count")


def _parsed(text: str) -> u.UnitBase | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # of style, such as two slashes
            return u.Unit(text)
    except (ValueError, TypeError):
        return None


def _physical(stated: str | None) -> u.UnitBase | None:
    """The unit without its counts, photons and pixels, which pipelines write or leave out at will."""
    if (name := unit_name(stated)) is None or not isinstance(unit := _parsed(name), u.UnitBase):
        return None
    for base, power in zip(unit.bases, unit.powers, strict=True):
        if base in _PURE_NUMBERS:
            unit = unit / base**power
    return unit


def _factor(own: Stated, first: Stated, unit: u.UnitBase | None, target: u.UnitBase | None) -> float:
    if unit is None or target is None or not unit.is_equivalent(target):
        stated = [
            f"{label} is in '{text}'" if text else f"{label} states no unit" for label, text in (own, first)
        ]
        raise InputError(
            f"{stated[0]} and {stated[1]}, and the one cannot be converted to the other. Make both the same "
            "quantity, and state its unit in BUNIT."
        )
    return float(unit.to(target))


def _converted(found: SkyMap, unit: u.UnitBase | None, target: u.UnitBase | None, first: SkyMap) -> SkyMap:
    factor = _factor((found.label, found.units), (first.label, first.units), unit, target)
    array = found.array if factor == 1 else Scaled(found.array, factor)
    return dataclasses.replace(found, array=array, units=found.units if factor == 1 else str(target))
