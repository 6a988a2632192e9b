"""`--energy-edges`, as users type it."""

import re
from typing import Annotated, Any

import astropy.units as u
import numpy as np
from numpy.typing import ArrayLike

from skysift.config.options import Option
from skysift.formats.fits.axes import Axis, energy_unit

_WHAT = "rising edges with a unit, as in 0.3,0.6,1.1keV, or bands one by one, as in 0.2-0.6,1-2.3keV"
_ENERGY = r"(\d+\.?\d*(?:[eE][-+]?\d+)?|\.\d+)\s*([A-Za-z]+)?"
_BAND = re.compile(rf"\s*{_ENERGY}(?:\s*(?:-|–|:|\.\.)\s*{_ENERGY})?\s*[,;]?")


def energy_edges(value: Any) -> Axis:
    """From text, a Quantity, edges, or pairs of edges. The last unit serves the numbers without one."""
    if isinstance(value, Axis):
        return value
    try:
        values, units = (
            _typed(value)
            if isinstance(value, str)
            else (np.array(value, float), getattr(value, "unit", None))
        )
        if units is not None and not u.Unit(units).is_equivalent(u.eV):
            raise ValueError
    except (ValueError, TypeError):
        raise ValueError(_WHAT) from None
    if values.ndim == 1:
        values = np.stack([values[:-1], values[1:]], axis=1)
    if (
        values.shape[1:] != (2,)
        or not values.size
        or not (np.isfinite(values).all() and (values[:, 0] >= 0).all() and (np.diff(values) > 0).all())
    ):
        raise ValueError(_WHAT)
    return Axis("energy", len(values), values[:, 0], values[:, 1], None, units and str(units))


def _typed(text: str) -> tuple[Any, str | None]:
    text = re.sub(r"[\[\]()*]", " ", text).strip()
    matches = list(_BAND.finditer(text))
    if sum(len(match[0]) for match in matches) != len(text):
        raise ValueError
    rows = [[(match[i], energy_unit(match[i + 1])) for i in (1, 3) if match[i]] for match in matches]
    named = [unit for row in rows for _, unit in row if unit]
    if len(set(named)) > 1 and any(row[-1][1] is None for row in rows):
        raise ValueError
    units = named[-1] if named else None
    values = [
        [float(n) * (u.Unit(unit or row[-1][1] or units).to(units) if units else 1) for n, unit in row]
        for row in rows
    ]
    array = np.array(values)
    return array[:, 0] if array.shape[1:] == (1,) else array, units


EnergyEdges = Annotated[
    str | ArrayLike | None,
    Option(
        "The bands' edges: 0.3,0.6,1.1keV, or 0.2-0.6,1-2.3keV if they do not meet.", energy_edges, "EDGES"
    ),
]
