"""Figures of what is not a map: spectra, light curves, profiles and distributions."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps

from skysift.errors import OptionError
from skysift.report.labels import literal, span_title, with_units

MOST_CURVES = 64
MOST_IN_LEGEND = 12


def curve_colours(count: int) -> Any:
    """In order, since curves stand for bands or bins."""
    return colormaps["viridis"](np.linspace(0, 0.9, count)) if count > 1 else ["C0"]


def draw_curves(ax: Any, values: xr.DataArray, along: str | None) -> None:
    """One curve along a dimension for each position along the other, if there is one."""
    if along is None and values.ndim == 1:
        along = str(values.dims[0])
    others = [str(dim) for dim in values.dims if dim != along]
    if along not in values.dims or len(others) > 1 or values.size > MOST_CURVES * values.sizes[along]:
        raise OptionError(
            f"{values.name} has the dimensions {dict(values.sizes)}. Curves run along one of them, with at "
            f"most {MOST_CURVES} positions along one other. Select those, or name another dimension in "
            "`along`."
        )
    rows = np.atleast_2d(values.transpose(*others, along).values)
    x, coords = values[along].values, values.coords.to_dataset()
    style = {"drawstyle": "steps-mid"} if x.dtype.kind in "iufM" and len(x) > 1 else {"marker": "o", "ls": ""}
    for i, (row, colour) in enumerate(zip(rows, curve_colours(len(rows)), strict=True)):
        named = others and i % -(-len(rows) // MOST_IN_LEGEND) == 0
        label = literal(span_title(coords, others[0], range(i, i + 1))) if named else None
        ax.plot(x, row, color=colour, label=label, **style)
    if along == "energy" and x.dtype.kind == "f" and x.max() > 10 * x.min() > 0:
        ax.set_xscale("log")
        if (rows > 0).any() and not (rows < 0).any():
            ax.set_yscale("log", nonpositive="mask")
    ax.set_xlabel(literal(with_units(str(along), values[along].attrs)))
    ax.set_ylabel(literal(with_units(str(values.name), values.attrs)))
    if others:
        ax.legend(fontsize=8, frameon=False)
