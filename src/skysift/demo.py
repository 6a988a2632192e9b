"""The whole job on a simulated sky whose truth is known."""

import os
from typing import Annotated, Any

import numpy as np
import xarray as xr
from astropy.coordinates import SkyCoord
from astropy.table import Table
from matplotlib.figure import Figure

from skysift.analysis.multiscale import multiscale
from skysift.analysis.scan import scan
from skysift.analysis.simulation import BUBBLE_COUNTS, bubbles, simulate
from skysift.analysis.sources.detect import detect
from skysift.config.options import Option, PathLike, checked, path
from skysift.report.page import make_report
from skysift.report.plotting import plot
from skysift.store.single_file import claimed_file

SHAPE = (8, 900, 1800)
_APERTURE = "0.4deg"
_NEAR = 1.0  # degrees within which a row is the source that was hidden
_FILES = {
    "cube": "cube.zarr",
    "scan": "scan.zarr",
    "multiscale": "multiscale.zarr",
    "sources": "sources.ecsv",
    "picture": "sky.png",
    "report": "report.html",
}


@checked
def demo(
    folder: Annotated[PathLike, Option("Where the stores and the report go.", path, "DIR")] = "skysift-demo",
) -> dict[str, Any]:
    """Simulate a sky with sources and bubbles that its model lacks, search for them, and write a report."""
    paths = {name: os.path.join(folder, file) for name, file in _FILES.items()}
    cube = simulate(SHAPE, output=paths["cube"], overwrite=True)
    pixels = scan(paths["cube"], output=paths["scan"], overwrite=True)
    structure = multiscale(paths["cube"], sum_bands=True, output=paths["multiscale"], overwrite=True)
    sources = detect(
        paths["cube"],
        radius=_APERTURE,
        correction="bonferroni",
        alpha=0.01,
        output=paths["sources"],
        overwrite=True,
    )
    _save_picture(pixels, structure, sources, paths["picture"])
    shown = [paths[name] for name in ("scan", "multiscale", "sources", "cube")]
    make_report(shown, output=paths["report"], overwrite=True)

    hidden = Table(cube.skysift.summary()["unmodelled_sources"])
    near = _positions(sources)[:, None].separation(_positions(hidden)).deg < _NEAR
    found, others = int(near.any(axis=0).sum()), int((~near.any(axis=1)).sum())
    seen = _bubbles_seen(pixels, structure)
    findings = [
        f"detect found {found} of the {len(hidden)} point sources that the model lacks, and {others} others.",
        f"The model also lacks two faint bubbles. scan rejects it in {seen['rejected']:,} of their "
        f"{seen['pixels']:,} pixels, and so cannot see them.",
        f"multiscale recovers them: {seen['inside']:.2f} counts a pixel inside, where "
        f"{seen['simulated']:.2f} were simulated, and {seen['outside']:.3f} outside.",
        f"Open the report in a browser: {os.path.abspath(paths['report'])}",
    ]
    story = {"paths": paths, "scan": pixels.skysift.summary(), "sources_found": found, "bubbles": seen}
    return {**story, "findings": findings}


def _positions(table: Table) -> SkyCoord:
    return SkyCoord(table["glon"], table["glat"], unit="deg", frame="galactic")


def _bubbles_seen(pixels: xr.Dataset, structure: xr.Dataset) -> dict[str, Any]:
    """What each test makes of the bubbles, against what was simulated."""
    wcs, (height, width) = structure.skysift.wcs, SHAPE[1:]
    lon = wcs.pixel_to_world_values(np.arange(width), height / 2)[0]
    lat = wcs.pixel_to_world_values(width / 2, np.arange(height))[1][:, None]
    shape = bubbles((lon + 180) % 360 - 180, lat)
    inside, residual = shape == 1, structure.residual.values
    return {
        "pixels": int(inside.sum()),
        "rejected": int((pixels.residual > 0).any("energy").values[inside].sum()),
        "simulated": float((SHAPE[0] * BUBBLE_COUNTS * shape * np.cos(np.radians(lat)))[inside].mean()),
        "inside": float(residual[inside].mean()),
        "outside": float(residual[shape == 0].mean()),
    }


def _save_picture(pixels: xr.Dataset, structure: xr.Dataset, sources: Table, file: str) -> None:
    figure = Figure(figsize=(12, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot(pixels, bands=0, sources=sources, ax=left)
    plot(structure, limit=0.6, ax=right)
    left.set_title("scan and detect: the point sources that the model lacks", size=11)
    right.set_title("multiscale: also two bubbles, too faint for any one pixel", size=11)
    with claimed_file(file, "picture", overwrite=True) as out, out.writing() as partial:
        figure.savefig(partial, format="png", dpi=110, metadata={"Comment": "creator: skysift"})
