"""Figures of a fit: counts beside model, and the covariance."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from skysift.errors import SkysiftError
from skysift.kernels.pixels import Floats
from skysift.schema import LEADING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SIDE = 1024  # larger images are binned
_CELLS = 12 * 128**2


def residual_plot(cube: xr.Dataset) -> "Figure":
    """The residual is the signed root of the Poisson deviance, which is near normal at a few counts too."""
    use = (
        cube.counts.notnull() & cube.model.notnull() & cube.get("mask", True) & (cube.get("exposure", 1) > 0)
    )
    pair = cube[["counts", "model"]].where(use)
    kept = [dim for dim in cube.counts.dims if dim not in LEADING][-2:] or list(cube.counts.dims)[-1:]
    pair = pair.sum([dim for dim in cube.counts.dims if dim not in kept], min_count=1)
    if kept == ["cell"] and "nside" in getattr(cube.coords.get("sky"), "attrs", ()):
        return _images(*_projected(pair))
    if len(kept) == 1:
        return _curves(pair.compute(), str(kept[0]))
    pair = pair.reset_coords(drop=True)
    pair = pair.assign_coords({dim: np.arange(pair.sizes[dim]) for dim in kept if dim not in pair.coords})
    ends = [pair[dim].values[[0, -1]] + np.array([-0.5, 0.5]) for dim in kept[::-1]]
    if (side := math.ceil(max(pair.sizes.values()) / _SIDE)) > 1:
        bins: Any = pair.assign(used=pair.counts.notnull()).coarsen(dict.fromkeys(kept, side), boundary="pad")
        pair = (sums := bins.sum()).where(sums.used > 0)
    pair = pair.compute()
    return _images(
        pair.counts.values, pair.model.values, np.concatenate(ends).tolist(), list(map(str, kept[::-1]))
    )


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
    try:
        import matplotlib.pyplot
    except ModuleNotFoundError:
        raise SkysiftError("Plots need matplotlib. Install it with: pip install matplotlib") from None
    return matplotlib.pyplot


def _deviations(counts: Floats, model: Floats) -> Floats:
    from scipy.special import kl_div

    return np.sign(counts - model) * np.sqrt(2 * np.maximum(kl_div(counts, model), 0))


def _images(counts: Floats, model: Floats, extent: list[float], labels: list[str]) -> "Figure":
    pyplot = _pyplot()
    from matplotlib.colors import AsinhNorm, Normalize

    figure, axes = pyplot.subplots(1, 3, figsize=(13, 4.4), sharex=True, sharey=True, layout="constrained")
    scale = AsinhNorm(float(np.nanmean(counts)) or 1.0, 0, max(np.nanmax(counts), 1))
    panels = {"counts": counts, "model": model, "residual (σ)": _deviations(counts, model).clip(-99, 99)}
    for axis, (title, image), norm in zip(
        axes, panels.items(), (scale, scale, Normalize(-5, 5)), strict=True
    ):
        colours = pyplot.get_cmap("magma" if norm is scale else "RdBu_r").with_extremes(bad="0.7")
        bar = figure.colorbar(
            axis.imshow(image, colours, norm, origin="lower", extent=extent), location="bottom", shrink=0.8
        )
        if norm is scale:
            bar.set_ticks(
                ticks := [float(f"{tick:.1g}") for tick in scale.inverse(np.linspace(0, 0.9, 5))],
                labels=[f"{tick:g}" for tick in ticks],
            )
        axis.set(title=title, xlabel=labels[0])
    axes[0].set_ylabel(labels[1])
    return figure


def _curves(pair: xr.Dataset, dim: str) -> "Figure":
    figure, (top, bottom) = _pyplot().subplots(2, sharex=True, height_ratios=(3, 1), layout="constrained")
    top.plot(pair[dim], pair.counts, ".", color="0.4", label="counts")
    top.plot(pair[dim], pair.model, color="C3", label="model")
    top.legend()
    bottom.axhline(0, color="C3")
    bottom.plot(pair[dim], _deviations(pair.counts.values, pair.model.values), ".", color="0.4")
    bottom.set(xlabel=dim, ylabel="residual (σ)")
    return figure


def _projected(pair: xr.Dataset) -> tuple[Floats, Floats, list[float], list[str]]:
    """A HEALPix map on a plate carrée grid around its pixels."""
    import astropy.units as u
    from astropy_healpix import lonlat_to_healpix

    from skysift.sky.geometry import geometry_of

    sky: Any = geometry_of(pair)
    lon, lat = sky.lonlat(np.asarray(sky.cells[:: max(len(sky.cells) // _CELLS, 1)]))
    wrapped = (lon + 180) % 360 - 180
    lon, pad = (wrapped if np.ptp(wrapped) <= np.ptp(lon) + 1 else lon), 30 / sky.nside
    extent = [lon.max() + pad, lon.min() - pad, max(lat.min() - pad, -90), min(lat.max() + pad, 90)]
    grid = np.meshgrid(
        np.linspace(extent[0], extent[1], _SIDE), np.linspace(extent[2], extent[3], _SIDE // 2)
    )
    cells = lonlat_to_healpix(grid[0] * u.deg, grid[1] * u.deg, sky.nside, order="nested")
    wanted, where = np.unique(cells, return_inverse=True)
    shown = pair.reindex(cell=wanted).compute()
    counts, model = (shown[name].values[where].reshape(cells.shape) for name in ("counts", "model"))
    return counts, model, extent, ["longitude (deg)", "latitude (deg)"]
