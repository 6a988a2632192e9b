"""The whole job on a simulated sky whose truth is known."""

import os
from typing import Annotated, Any

import numpy as np

from skysift.analysis.scan import scan
from skysift.options import Option, PathLike, checked, path
from skysift.simulation import simulate

SHAPE = (8, 900, 1800)


@checked
def demo(
    folder: Annotated[PathLike, Option("Where the stores go.", path, "DIR")] = "skysift-demo",
) -> dict[str, Any]:
    """Simulate a sky with sources and bubbles that its model lacks, and search for them."""
    paths = {name: os.path.join(folder, f"{name}.zarr") for name in ("cube", "scan")}
    cube = simulate(SHAPE, output=paths["cube"], overwrite=True)
    pixels = scan(paths["cube"], output=paths["scan"], overwrite=True)

    rejected = (pixels.residual > 0).any("energy").values
    hidden = cube.skysift.summary()["unmodelled_sources"]
    y, x = np.nonzero(rejected)
    near = np.array([np.hypot((x - s["x"]) * np.cos(np.radians(s["glat"])), y - s["y"]) < 5 for s in hidden])
    found, elsewhere = int(near.any(axis=1).sum()), int((~near.any(axis=0)).sum())
    findings = [
        f"The pixel test found {found} of the {len(hidden)} point sources that the model lacks, "
        f"and {elsewhere} lone pixels elsewhere.",
        f"Open the maps with xarray.open_zarr({paths['scan']!r}).",
    ]
    return {"paths": paths, "scan": pixels.skysift.summary(), "sources_found": found, "findings": findings}
