"""Figures of a fit: counts beside model, and the covariance."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from skysift.kernels.deviance import deviation
from skysift.kernels.types import Floats
from skysift.schema import LEADING
from skysift.sky.marker import SKY

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def residual_plot(cube: xr.Dataset) -> "Figure":
    """Counts, model and residual in σ, summed over bands and epochs: as maps, or else as curves."""
    kept = [dim for dim in cube.counts.dims if dim not in LEADING] or list(cube.counts.dims)[-1:]
    if len(kept) > 1 or (kept == ["cell"] and SKY in cube.coords):
        return cube.skysift.plot(
            ["counts", "model", "deviation"], sum_bands=True, sum_time=True, average=True
        )
    use = (
        cube.counts.notnull() & cube.model.notnull() & cube.get("mask", True) & (cube.get("exposure", 1) > 0)
    )
    pair = cube[["counts", "model"]].where(use)
    pair = pair.sum([dim for dim in cube.counts.dims if dim not in kept], min_count=1)
    return _curves(pair.compute(), str(kept[0]))


def corner_plot(values: Mapping[str, float], covariance: Floats, truth: Mapping[str, float]) -> "Figure":
    names, count = list(values), len(values)
    centres, errors = np.array(list(values.values())), np.sqrt(covariance.diagonal())
    figure, axes = _pyplot().subplots(
        count, count, figsize=(1.5 * count + 1.5,) * 2, squeeze=False, sharex="col", layout="constrained"
    )
    turn, offsets = np.linspace(0, 2 * np.pi, 100), np.linspace(-4, 4, 100)
    for (row, column), axis in np.ndenumerate(axes):
        if column > row:
            axis.set_visible(False)
            continue
        if row == column:
            axis.plot(centres[row] + offsets * errors[row], np.exp(-(offsets**2) / 2))
            axis.set_yticks([])
        else:
            phase = np.arccos(np.clip(covariance[row, column] / (errors[row] * errors[column]), -1, 1))
            for sigma in (1, 2):
                x, y = errors[column] * np.cos(turn), errors[row] * np.cos(turn + phase)
                axis.fill(centres[column] + sigma * x, centres[row] + sigma * y, color="C0", alpha=0.3)
            if names[row] in truth:
                axis.axhline(truth[names[row]], color="C3", linewidth=1)
            axis.set_ylabel(names[row] if column == 0 else None)
        if names[column] in truth:
            axis.axvline(truth[names[column]], color="C3", linewidth=1)
        axis.set_xlabel(names[column] if row == count - 1 else None)
        axis.tick_params(labelsize="x-small", labelleft=column == 0)
    return figure


def _pyplot() -> Any:
    import matplotlib.pyplot

    return matplotlib.pyplot


def _curves(pair: xr.Dataset, dim: str) -> "Figure":
    figure, (top, bottom) = _pyplot().subplots(2, sharex=True, height_ratios=(3, 1), layout="constrained")
    top.plot(pair[dim], pair.counts, ".", color="0.4", label="counts")
    top.plot(pair[dim], pair.model, color="C3", label="model")
    top.legend()
    bottom.axhline(0, color="C3")
    bottom.plot(pair[dim], deviation(pair.counts.values, pair.model.values), ".", color="0.4")
    bottom.set(xlabel=dim, ylabel="residual (σ)")
    return figure
