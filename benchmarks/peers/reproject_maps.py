"""Time reproject on arrays in memory: reproject_maps.py mosaic|healpix|image TARGET FILE..."""

import dataclasses
import json
import sys

from astropy.io import fits
from astropy.wcs import WCS
from reproject import reproject_from_healpix, reproject_interp
from reproject.mosaicking import reproject_and_coadd
from timing import best


def loaded(hdu):
    return hdu.data.astype(float), WCS(hdu.header)


task, target, *files = sys.argv[1:]
header = fits.getheader(target)
grid = {"output_projection": WCS(header), "shape_out": (header["NAXIS2"], header["NAXIS1"])}
if task == "mosaic":
    maps = list(zip(*(map(loaded, fits.open(file)[1:]) for file in files), strict=True))
    options = {"reproject_function": reproject_interp, "combine_function": "sum", **grid}
    cost = best(lambda: [reproject_and_coadd(list(images), **options) for images in maps], repeats=1)
elif task == "healpix":
    values = fits.getdata(files[0]).field(0).astype(float)
    cost = best(lambda: reproject_from_healpix((values, "galactic"), nested=False, **grid), repeats=1)
else:
    source = loaded(fits.open(files[0])[0])
    cost = best(lambda: reproject_interp(source, **grid), repeats=1)
print(json.dumps(dataclasses.asdict(cost)))
