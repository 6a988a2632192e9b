"""Gather the files of one variable into one map that fits the counts."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from skysift.errors import InputError
from skysift.formats.fits.axes import Axis
from skysift.formats.maps.derived import Interpolated, Squeezed, Stacked
from skysift.formats.maps.matching import grids_differ, on_axes, on_grid, resampled, same_bins
from skysift.formats.maps.reader import MapGrid, MapReader, SkyMap
from skysift.formats.maps.units import exposures_in_one_unit, models_in_one_unit
from skysift.formats.naming import Src, expand
from skysift.formats.regions.masks import RegionMask
from skysift.formats.regions.reading import RegionFile
from skysift.schema import PLURAL
from skysift.store.arrays import Array
from skysift.store.locations import folder_at

_NEVER_RESAMPLED = "Counts are never resampled: ingest each on its own, and add them with `skysift mosaic`."


def read_counts(reader: MapReader, sources: Sequence[Src], dim: str) -> tuple[SkyMap, list[int]]:
    """The counts, and how many planes along `dim` each source fills. Even a single epoch gets its axis."""
    named: dict[Any, Src] = {}
    for src in sources:
        if (
            earlier := named.setdefault((folder_at(src.path).path, str(src.hdu).upper(), src.column), src)
        ) is not src:
            raise InputError(
                f"{earlier} is named twice, which would count its photons twice. Name each file once."
            )
    first = reader.read(sources[0], "counts")
    maps = [first]
    for src in sources[1:]:
        found = reader.read(src, "counts", first.geometry)
        on_grid(first, found, _NEVER_RESAMPLED)  # both ways, so that no pixel with counts is dropped
        maps.append(on_grid(found, first, _NEVER_RESAMPLED))
    counts = stack(maps, dim) if len(maps) > 1 or dim == "time" else first
    bands = counts.axis(dim) if dim == "energy" and len(maps) > 1 else None
    if (
        bands
        and bands.centres is not None
        and np.unique([bands.centres if bands.low is None else bands.low, bands.centres], axis=1).shape[1]
        < bands.size
    ):
        raise InputError(
            f"Some of {counts.label} hold the same bands: {bands}. If they are epochs, add --stack time."
        )
    return counts, [found.array.sizes.get(dim, 1) for found in maps]


def read_like(reader: MapReader, texts: Sequence[str], role: str, counts: MapGrid, dim: str) -> SkyMap:
    """One file for the whole cube, or one for each band or epoch."""
    maps = [_read(reader, src, role, counts) for text in texts for src in expand(text, stores=True)]
    if role == "exposure":
        maps = exposures_in_one_unit(maps)
    elif role in ("model", "uncertainty"):
        maps = models_in_one_unit(maps)
    if role == "exposure" and (len(maps) == 1 or dim != "energy"):
        maps = [_at_band_centres(found, counts) for found in maps]
    # Resampling comes after the interpolation in energy, which then has fewer pixels to work on.
    maps = [resampled(m, counts, role) if reader.resample and grids_differ(m, counts) else m for m in maps]
    if role in ("mask", "exclude", "exposure", "psf_scale") and len(maps) == 1:  # these may serve any band
        maps = [dataclasses.replace(maps[0], band=None)]
    if len(maps) == 1 and (role == "psf_scale" or not ((axis := counts.axis(dim)) and axis.size == 1)):
        return on_axes(maps[0], counts)
    stacked = stack(maps, dim, dated=False)
    if (size := stacked.array.sizes[dim]) != (wanted := (counts.axis(dim) or Axis(dim, 1)).size):
        named = " To add them up instead, name each, as in --model iso=FILE." * (role == "model")
        raise InputError(
            f"--{role} gives {size} {PLURAL[dim]} ({stacked.label}), but the counts have {wanted}. "
            f"Give one file for each.{named}"
        )
    if role == "model" and dim == "time" and (epochs := counts.axis("time")):
        _check_periods(maps, epochs)
    return on_axes(stacked, counts)


def _read(reader: MapReader, src: Src, role: str, counts: MapGrid) -> SkyMap:
    """On the grid of the counts, unless it is to be resampled."""
    if (regions := reader.regions(src)) is not None:
        return SkyMap(
            regions.label,
            counts.geometry,
            undistorted=counts.undistorted,
            array=_region_mask(regions, src, role, counts),
        )
    found = reader.read(src, role, counts.geometry)
    if reader.resample and grids_differ(found, counts):
        return found
    way = "Add --resample" if reader.resample is not None else "Give it to `skysift ingest --resample`"
    return on_grid(found, counts, f"{way}, or make both on the same grid.")


def _region_mask(regions: RegionFile, src: Src, role: str, counts: MapGrid) -> Array:
    if role not in ("mask", "exclude"):
        raise InputError(f"{src} holds regions, and no {role}. Give regions to --mask or --exclude.")
    if role == "exclude" and regions.excluded and not regions.terms:
        raise InputError(
            f"{src} holds only exclusions, so it stands for all that lies outside them. To drop what lies "
            "inside them, give it to `skysift ingest --mask`, or remove their minus signs."
        )
    mask = RegionMask(regions, counts.geometry, counts.physical)
    mask.location = folder_at(src.path)
    if mask.is_empty():
        cause = "Are its coordinates those of this image?" if regions.terms else "It lists no shape."
        warnings.warn(f"{src} holds no pixel of {counts.label}. {cause}", stacklevel=2)
    return mask


def _check_periods(maps: Sequence[SkyMap], epochs: Axis) -> None:
    """Models that state times of their own must be in the order of the counts."""
    periods = _joined([found.period for found in maps], "time", len(maps))
    if periods.size != epochs.size or periods.units != epochs.units:
        return
    if periods.low is None or periods.high is None or epochs.low is None or epochs.high is None:
        return
    if np.ptp(periods.low) and (apart := (periods.high <= epochs.low) | (periods.low >= epochs.high)).any():
        raise InputError(
            f"{maps[int(apart.argmax())].label} is paired with epoch {apart.argmax()}, but was made for "
            "other times (TSTART and TSTOP, or GTI). Name the models in the order of the counts."
        )


def map_for_cube(text: str, role: str, coords: xr.Dataset, sizes: dict[str, int], reader: MapReader) -> Array:
    """A map on the grid of a cube that exists already, given its coordinates and sizes."""
    grid = dataclasses.replace(MapGrid.of_cube("the cube", coords, sizes), band=None)
    return read_like(reader, [text], role, grid, "energy").array


def stack(maps: Sequence[SkyMap], dim: str, dated: bool = True) -> SkyMap:
    first = maps[0]
    others = tuple(axis for axis in first.axes if axis.name != dim)
    for found in maps[1:]:
        bare = dataclasses.replace(found, band=found.band if dim != "energy" else None)
        theirs = {axis.name: axis for axis in bare.axes if axis.name != dim}
        pairs = [(axis, theirs.pop(axis.name, None)) for axis in others]
        pairs += [(first.band, bare.band)] if first.band and bare.band else []
        if theirs or not all(b is not None and same_bins(a, b) for a, b in pairs):
            shown = [
                ", ".join(map(str, (*m.axes, *filter(None, [m.band])))) or "one image" for m in (found, first)
            ]
            raise InputError(
                f"{found.label} and {first.label} cannot be stacked along {dim}, since their other axes "
                f"differ: {shown[0]} against {shown[1]}. Make all files with the same bands."
            )
    array = Stacked([found.array for found in maps], dim)
    parts = [
        found.axis(dim) or (found.band if dim == "energy" else found.period if dated else None)
        for found in maps
    ]
    joined = _joined(parts, dim, array.sizes[dim])
    # Planes cut from one cube all record its selection of events, and a model may be of a part of that.
    if any(part and part.is_selection for part in parts) and not (
        dated and np.ptp(joined.centres if joined.centres is not None else 0)
    ):
        joined = Axis(dim, joined.size)
    if dim == "time" and dated and joined.centres is None and any(_has_values(part) for part in parts):
        undated = [found.label for found, part in zip(maps, parts, strict=True) if not _has_values(part)]
        cause = f"{undated[0]} states no times" if undated else "The epochs' times are on different clocks"
        warnings.warn(f"{cause}, so the cube carries none.", stacklevel=2)
    if dim == "time" and joined.low is not None and len(maps) > 1 and not np.ptp(joined.low):
        warnings.warn("Every epoch states the same start time, so the cube carries no times.", stacklevel=2)
        joined = Axis(dim, joined.size)
    label = first.label + (f" and {len(maps) - 1} more" if len(maps) > 1 else "")
    # One WCS serves all planes, so it must be true of each.
    grid = next((found for found in maps if found.undistorted), first)
    return SkyMap(
        label,
        grid.geometry,
        (joined, *others),
        first.band if dim != "energy" else None,
        grid.undistorted,
        grid.physical,
        array=array,
        units=first.units,
    )


def _has_values(axis: Axis | None) -> bool:
    return axis is not None and axis.centres is not None


def _joined(parts: Sequence[Axis | None], dim: str, size: int) -> Axis:
    known = [part.in_units(parts[0].units if parts[0] else None) for part in parts if part is not None]
    if len(known) < len(parts) or len({part.units for part in known}) > 1:
        return Axis(dim, size)
    columns = [[getattr(part, key) for part in known] for key in ("low", "high", "points")]
    low, high, points = (
        None if any(v is None for v in values) else np.concatenate(values) for values in columns
    )
    return Axis(dim, size, low, high, points, known[0].units)


def _at_band_centres(exposure: SkyMap, counts: MapGrid) -> SkyMap:
    """An exposure on an energy axis of its own, interpolated in log energy."""
    own, bands = exposure.axis("energy"), counts.axis("energy") or counts.band
    if own is None or own.size == 1:
        return (
            dataclasses.replace(
                exposure,
                array=Squeezed(exposure.array, "energy"),
                axes=tuple(a for a in exposure.axes if a is not own),
            )
            if own
            else exposure
        )
    if bands is not None and same_bins(own, bands) and (own.points is None or bands.centres is None):
        return exposure
    if bands is None or bands.centres is None or own.centres is None or not (own.units and bands.units):
        raise InputError(
            f"{exposure.label} has {own}, but the counts have {bands or 'no bands'}, and it cannot be "
            "interpolated without the energies of both. Give those of the counts with --energy-edges, and "
            "their unit."
        )
    own = own.in_units(bands.units)
    nodes = np.asarray(own.centres)
    reach = np.concatenate([values for values in (own.low, own.high, nodes) if values is not None])
    if bands.centres.min() < reach.min() * 0.999 or bands.centres.max() > reach.max() * 1.001:
        raise InputError(
            f"{exposure.label} has {own}, which does not cover the counts' {bands}. Make it over their "
            "whole range."
        )
    order = np.argsort(nodes)
    with np.errstate(divide="ignore"):
        positions = np.interp(np.log(bands.centres), np.log(nodes[order].clip(1e-300)), order)
    array: Array = Interpolated(exposure.array, positions)
    axes = [axis for axis in exposure.axes if axis.name != "energy"]
    if counts.axis("energy") is None:
        return dataclasses.replace(exposure, array=Squeezed(array, "energy"), axes=tuple(axes))
    return dataclasses.replace(exposure, array=array, axes=(*axes, bands))
