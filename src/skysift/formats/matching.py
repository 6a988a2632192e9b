"""Put a map on the grid and bands of the counts, or say how it differs. The sky is never resampled."""

import dataclasses

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.wcs.utils import proj_plane_pixel_scales

from skysift.errors import InputError
from skysift.formats.axes import Axis
from skysift.formats.derived import Squeezed
from skysift.formats.healpix_tables import CellArray
from skysift.formats.maps import MapGrid, SkyMap
from skysift.schema import PLURAL
from skysift.sky.geometry import Geometry
from skysift.sky.healpix import HealpixGeometry, numbers
from skysift.sky.image import ImageGeometry
from skysift.wording import show_sizes

PIXEL_TOLERANCE = 0.05  # headers that place every pixel this close differ only by rounding
EDGE_TOLERANCE = 1e-4


def on_grid(found: SkyMap, grid: Geometry, owner: str) -> SkyMap:
    """A HEALPix map may cover more sky than the grid, and is then read only there."""
    own = found.geometry
    if isinstance(own, HealpixGeometry) and isinstance(grid, HealpixGeometry):
        difference = _healpix_difference(own, grid)
    elif isinstance(own, ImageGeometry) and isinstance(grid, ImageGeometry):
        difference = _image_difference(own, grid)
    else:
        difference = "one is a HEALPix map and the other an image"
    if difference:
        raise InputError(
            f"{found.label} and {owner} are on different grids: {difference}. "
            "Make both on the same grid; skysift does not resample."
        )
    if isinstance(found.array, CellArray) and isinstance(grid, HealpixGeometry):
        return dataclasses.replace(found, array=found.array.on(grid.cells), geometry=grid)
    return found


def on_axes(found: SkyMap, counts: MapGrid) -> SkyMap:
    """Each axis of a map must be one of the counts', with the same bins."""
    array = found.array
    for axis in found.axes:
        theirs = counts.axis(axis.name)
        if axis.size == 1 and (theirs is None or theirs.size > 1):
            array = Squeezed(array, axis.name)
            found = dataclasses.replace(found, band=axis) if axis.name == "energy" else found
        elif theirs is None or not same_bins(axis, theirs):
            raise _other_bins(found, axis, counts, theirs)
    whole = counts.axis("energy") or counts.band
    if found.band is not None and whole is not None and whole.low is not None and whole.high is not None:
        own, span = found.band.in_units(whole.units), whole.span()
        # A selection of events only bounds the band of a map that was made from them.
        pairs = [(own, span)] * (own.is_selection and not whole.is_selection) + [(span, own)] * (
            whole.is_selection and not own.is_selection
        )
        if not same_bins(own, span) and not any(_holds(outer, inner) for outer, inner in pairs):
            raise _other_bins(found, found.band, counts, whole)
    return dataclasses.replace(found, array=array, axes=tuple(a for a in found.axes if a.name in array.dims))


def same_bins(axis: Axis, other: Axis) -> bool:
    """True also where either does not say what its bins are."""
    axis = axis.in_units(other.units)
    if axis.size != other.size or axis.centres is None or other.centres is None:
        return axis.size == other.size
    if axis.name == "time" and axis.units != other.units:
        return True
    binned = [a for a in (axis, other) if a.low is not None and a.high is not None]
    if len(binned) == 1:  # points must lie inside the bins
        points = (axis if binned[0] is other else other).centres
        return bool(((points > binned[0].low) & (points < binned[0].high)).all())  # type: ignore[operator]
    ours, theirs = (np.array([a.low, a.high] if binned else a.points) for a in (axis, other))
    scale = np.abs(theirs) if axis.name == "energy" else np.ptp(theirs) or np.abs(theirs)
    return bool((np.abs(ours - theirs) <= EDGE_TOLERANCE * scale).all())


def _holds(outer: Axis, inner: Axis) -> bool:
    low, high = np.asarray(outer.low) * (1 - EDGE_TOLERANCE), np.asarray(outer.high) * (1 + EDGE_TOLERANCE)
    ends = np.array([inner.points] if inner.low is None else [inner.low, inner.high])
    return bool(((low <= ends) & (ends <= high)).all())


def _other_bins(found: SkyMap, axis: Axis, counts: MapGrid, theirs: Axis | None) -> InputError:
    what = PLURAL.get(axis.name, f"{axis.name} bins")
    return InputError(
        f"{found.label} and {counts.label} have different {what}: "
        f"{axis.in_units(theirs.units if theirs else None)} against {theirs or 'none'}. Make both with the "
        f"same {what}."
    )


def _healpix_difference(own: HealpixGeometry, grid: HealpixGeometry) -> str | None:
    if own.nside != grid.nside:
        return f"NSIDE {own.nside} against {grid.nside}"
    if own.frame_name and grid.frame_name and own.frame_name != grid.frame_name:
        return f"the frame is {own.frame_name} against {grid.frame_name}"
    if own.all_sky:
        return None
    covered = len(
        own.cells if grid.all_sky else np.intersect1d(numbers(own.cells), numbers(grid.cells), True)
    )
    return (
        f"it lacks {len(grid.cells) - covered:,} of the other's pixels" if covered < len(grid.cells) else None
    )


def _image_difference(own: ImageGeometry, grid: ImageGeometry) -> str | None:
    if own.sizes != grid.sizes:
        return f"the shape is {show_sizes(own.sizes)} against {show_sizes(grid.sizes)}"
    if not own.header or not grid.header or own == grid:
        return None
    a, b = own.wcs(), grid.wcs()
    types = f"{'/'.join(a.wcs.ctype)} against {'/'.join(b.wcs.ctype)}"
    if own.on_sky != grid.on_sky:
        return f"the axes are {types}"
    offset = _largest_offset(own, grid)
    if offset <= PIXEL_TOLERANCE:
        return None
    if own.on_sky and (
        own.frame().name != grid.frame().name or not own.frame().is_equivalent_frame(grid.frame())
    ):
        names = [f"{g.frame().name} {getattr(g.frame(), 'equinox', '')}".strip() for g in (own, grid)]
        return f"the frame is {names[0]} against {names[1]} ({types})"
    if list(a.wcs.ctype) != list(b.wcs.ctype):
        return f"the projection is {types}"
    scales = [" × ".join(f"{scale:.6g}" for scale in proj_plane_pixel_scales(wcs)) for wcs in (a, b)]
    if not np.allclose(proj_plane_pixel_scales(a), proj_plane_pixel_scales(b), rtol=1e-5, atol=0):
        return f"the pixel size is {scales[0]} against {scales[1]}"
    turn = np.linalg.solve(b.pixel_scale_matrix, a.pixel_scale_matrix)
    if flipped := [axis for axis, value in zip("xy", turn.diagonal(), strict=True) if value < -0.999]:
        return f"it is flipped in {' and '.join(flipped)}"
    if not np.allclose(turn, np.eye(2), atol=1e-4):
        return f"it is rotated by {np.degrees(np.arctan2(turn[1, 0], turn[0, 0])):.3g}°"
    return f"it is shifted by up to {offset:.3g} pixels (CRVAL or CRPIX)"


def _largest_offset(own: ImageGeometry, grid: ImageGeometry) -> float:
    """In pixels, over a lattice that spans the image."""
    x, y = np.meshgrid(*(np.linspace(0, size - 1, 12) for size in (len(own.columns), len(own.rows))))
    a, b = own.wcs(), grid.wcs()
    if not own.on_sky:
        return float(np.abs(np.array(b.wcs_world2pix(*a.wcs_pix2world(x, y, 0), 0)) - [x, y]).max())
    points = [
        SkyCoord(
            *g.lonlat(*g.in_parent(x, y)),
            unit="deg",
            frame=g.frame(),
        )
        for g in (own, grid)
    ]
    apart = points[1].transform_to(points[0].frame, merge_attributes=False).separation(points[0]).deg
    return float(np.nanmax(apart) / proj_plane_pixel_scales(b).min()) if np.isfinite(apart).any() else np.inf
