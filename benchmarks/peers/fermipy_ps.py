"""Time fermipy's gtpsmap on a counts and a model cube, with its default apertures, and save its map."""

import json
import sys

import numpy as np
from astropy.io import fits
from fermipy import gtpsmap
from timing import best

counts, model, saved = sys.argv[1:]
bands = fits.getdata(counts, "EBOUNDS")
lowest, highest = bands["E_MIN"].astype(float) / 1000, float(bands["E_MAX"][-1]) / 1000
options = {"cmap": counts, "mmap": model, "wmap": "", "outfile": "", "chatter": 0}
options |= {"emin": lowest[0], "emax": highest, "nbinloge": len(bands)}
options |= {
    "fixedradius": -1,
    "psfpar0": 4.0,
    "psfpar1": 100.0,
    "psfpar2": 0.9,
    "psfpar3": 0.1,
    "psfpar0lst": "",
}
options |= {"maxpoissoncount": 100, "prob_epsilon": 1e-7, "nbinpdf": 50, "scaleaxis": 20}
options |= {"ipix": -1, "jpix": -1, "dpix": 0}
cost = best(lambda: np.save(saved, gtpsmap.run(options)["psmap"]), 1)
radii = np.hypot(4.0 * (100 / lowest) ** 0.9, 0.1)
print(json.dumps({"wall": cost.wall, "cpu": cost.cpu, "radii": radii.tolist()}))
