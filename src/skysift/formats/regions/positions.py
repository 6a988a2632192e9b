"""The regions of a file as a table of positions."""

import numpy as np
import xarray as xr
from astropy.table import Column, Table

from skysift.errors import InputError
from skysift.formats.regions.masks import pixel_axes
from skysift.formats.regions.reading import RegionFile
from skysift.kernels.types import Floats
from skysift.sky.frames import CelestialFrame
from skysift.sky.geometry import geometry_of
from skysift.sky.image import ImageGeometry
from skysift.sky.physical import physical_of
from skysift.sky.shapes import PHYSICAL, SKY, Shape
from skysift.sky.sphere import lonlat_of, unit_vectors

_ICRS = CelestialFrame("icrs")


def position_table(regions: RegionFile, coords: xr.Dataset | None) -> Table:
    """A row for the middle of each shape that is not excluded, named by its text.

    Shapes in pixels give `x` and `y`, and also `ra` and `dec` if `coords` are those of a cube on the sky.
    """
    shapes = [next((shape for shape in term if not shape.negated), None) for term in regions.terms]
    listed = [shape for shape in shapes if shape is not None]
    for shape in listed:
        if shape.kind == "line" or (np.isinf(shape.outer[0]) and shape.sector[1] == 360):
            raise InputError(
                f"{shape.origin}: a line or a field marks no one position. Draw a point or a circle."
            )
    geometry = None if coords is None else geometry_of(coords)
    physical = None if coords is None else physical_of(coords)
    pixels, vectors = np.full((2, len(listed)), np.nan), np.full((3, len(listed)), np.nan)
    for system in {shape.system for shape in listed}:
        rows = [row for row, shape in enumerate(listed) if shape.system == system]
        if (first := listed[rows[0]]).space == SKY:
            middles = np.transpose([_middle(listed[row]) for row in rows])
            vectors[:, rows] = CelestialFrame(system).turn(middles, _ICRS)
            continue
        if coords is None and first.system == PHYSICAL:
            raise InputError(
                f"{first.origin} is in physical coordinates, which mean nothing without an image. Save the "
                "regions in sky coordinates, such as fk5."
            )
        along_x, along_y = pixel_axes(first, geometry, physical)
        x, y = np.transpose([(np.mean(listed[row].x), np.mean(listed[row].y)) for row in rows])
        pixels[:, rows] = x, y = along_x.numbers(x), along_y.numbers(y)
        if isinstance(geometry, ImageGeometry) and geometry.on_sky:
            vectors[:, rows] = CelestialFrame.of_grid(geometry).turn(
                unit_vectors(*geometry.lonlat(x, y)), _ICRS
            )
    names = [shape.name or f"region {number}" for number, shape in enumerate(listed, 1)]
    table = Table({"name": np.array(names, object)})
    if all(shape.space != SKY for shape in listed) and listed:
        table["x"], table["y"] = pixels
    if "x" not in table.colnames or np.isfinite(vectors).any():
        if np.isnan(vectors).any() and (geometry is None or not geometry.on_sky):
            raise InputError(
                f"{regions.label} mixes positions on the sky and in pixels. Save them in one system."
            )
        ra, dec = lonlat_of(vectors)
        table["ra"], table["dec"] = Column(ra % 360, unit="deg"), Column(dec, unit="deg")
    return table


def _middle(shape: Shape) -> Floats:
    total = unit_vectors(shape.x, shape.y).sum(axis=1)
    return total / np.linalg.norm(total)
