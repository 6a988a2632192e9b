"""The rows that blocks found, as a table with sky positions and units."""

from typing import Any

import numpy as np
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.table import Column, Table

from skysift.sky.geometry import Geometry
from skysift.sky.healpix import HealpixGeometry
from skysift.sky.scales import pixel_degrees
from skysift.sky.sphere import lonlat_of, to_pixel

_MEANINGS = {
    "x": ("pix", "column, from 0"),
    "y": ("pix", "row, from 0"),
    "cell": (None, "NESTED HEALPix pixel of the peak"),
    "ra": ("deg", "right ascension, ICRS"),
    "dec": ("deg", "declination, ICRS"),
    "glon": ("deg", "Galactic longitude"),
    "glat": ("deg", "Galactic latitude"),
    "position_err": ("deg", "1 sigma error along one axis"),
    "counts": ("count", "counts in the aperture, or in the PSF's 68% radius"),
    "model": ("count", "model in the same pixels"),
    "excess": ("count", "counts - model"),
    "significance": (None, "Gaussian sigma of one test"),
    "signed_logp": (None, "-log10 p"),
    "ts": (None, "test statistic"),
    "amplitude": ("count", "source counts"),
    "amplitude_err": ("count", "its error"),
    "flux": (None, "photon flux"),
    "flux_err": (None, "its error"),
}


def source_table(found: Table, geometry: Geometry, coords: xr.Dataset, in_pixels: bool) -> Table:
    rows = {name: found[name].value for name in found.colnames}
    pixel, position, errors = rows.pop("pixel"), rows.pop("position").reshape(-1, 3), rows.pop("error")
    planes = {dim: rows.pop(dim) for dim in found.colnames if dim in rows and dim not in _MEANINGS}
    columns = _positions(geometry, pixel, position, in_pixels)

    # Photons are known only to their pixel, and a centroid's own bias is a small part of one.
    scale = pixel_degrees(geometry) or 1.0
    errors = errors if in_pixels else np.degrees(errors) / scale
    errors = np.sqrt(errors**2 + 1 / (12 * np.maximum(rows["counts"], 1)) + 0.01**2)
    columns["position_err"] = errors * scale
    columns |= {"counts": rows.pop("counts").astype(np.int64), "model": (model := rows.pop("model"))}
    columns |= {"excess": columns["counts"] - model, **rows}

    table = Table()
    for name, values in columns.items():
        units, meaning = _MEANINGS[name]
        if name.startswith("flux"):
            units = found[name].unit
        elif name == "position_err" and not pixel_degrees(geometry):
            units = "pix"
        table[name] = Column(values, unit=units, description=meaning)
    for dim, index in planes.items():
        labels = coords[dim].values[index] if dim in coords else index
        units = coords[dim].attrs.get("units") if dim in coords else None
        table[dim] = Column(
            labels if labels.dtype.kind in "iuf" else labels.astype(str), unit="d" if units == "MJD" else None
        )
        table[dim].description = f"the cube's {dim} coordinate" + (f", in {units}" if units else "")
        if dim == "time":
            table["epoch"] = Column(index, description="position along time, from 0")
    keys = (-columns["excess"].round(3), -columns["significance"].astype(np.float32))
    return table[np.lexsort((pixel, *reversed(planes.values()), *keys))]


def position_columns(geometry: Geometry, pixel: Any, position: Any, in_pixels: bool) -> list[Column]:
    """The columns that say where rows are, from their pixels and their (x, y, 0) or unit vectors."""
    return [
        Column(values, name, unit=_MEANINGS[name][0], description=_MEANINGS[name][1])
        for name, values in _positions(geometry, pixel, position, in_pixels).items()
    ]


def _positions(geometry: Geometry, pixel: Any, position: Any, in_pixels: bool) -> dict[str, Any]:
    lon, lat = lonlat_of(position.T)
    if isinstance(geometry, HealpixGeometry):
        cells = geometry.cells
        columns = {"cell": cells.start + pixel if isinstance(cells, range) else cells[pixel]}
    else:
        x, y = geometry.in_parent(position[:, 0], position[:, 1])
        if not in_pixels and len(pixel):
            x, y = to_pixel(geometry.parent_wcs(), lon, lat)
        elif geometry.on_sky and len(pixel):
            lon, lat = geometry.lonlat(x, y)
        columns = {"x": x, "y": y}
    if geometry.on_sky:
        sky = SkyCoord(lon, lat, unit="deg", frame=geometry.frame())
        icrs, galactic = sky.icrs, sky.galactic
        columns |= {"ra": icrs.ra.deg, "dec": icrs.dec.deg, "glon": galactic.l.deg, "glat": galactic.b.deg}
    return columns
