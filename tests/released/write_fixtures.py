"""Write 0.1.0.tar.gz. Run this with skysift 0.1.0 installed, in an empty folder such as /srv/survey."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
from astropy.io import fits

import skysift

SKY = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 80, "CRVAL2": 20, "CDELT1": -0.1, "CDELT2": 0.1}
WORKFLOW = """\
ingest: {counts: counts.fits, model: model.fits}
output: products
steps:
  - {name: pixels, run: scan, alpha: 1e-3}
  - {name: sources, run: detect, radius: 1px}
  - {name: maps, run: export, input: pixels}
"""

assert skysift.__version__ == "0.1.0"
counts = np.random.default_rng(0).poisson(2, (20, 30)).astype("i2")
counts[6, 9] = 60
fits.writeto("counts.fits", counts, fits.Header(SKY))
fits.writeto("model.fits", np.full(counts.shape, 2, "f4"), fits.Header(SKY))
skysift.read_fits(counts="counts.fits", model="model.fits", output="cube.zarr")
skysift.scan("cube.zarr", output="scan.zarr")
skysift.ts_map("cube.zarr", "gaussian:1px", output="ts.zarr")
skysift.fit("cube.zarr", output="fit.zarr")
Path("survey.yaml").write_text(WORKFLOW)
skysift.run_workflow("survey.yaml")
shutil.rmtree("products/_log")  # which names the host
names = sorted(Path().iterdir())
with tarfile.open(Path(__file__).with_name("0.1.0.tar.gz"), "w:gz") as archive:
    for name in names:
        archive.add(name)
