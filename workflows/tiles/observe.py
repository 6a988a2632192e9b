"""Simulate a field as four tiles that overlap by 56 pixels: `python observe.py`."""

from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

SIDE, STEP, PIXEL_DEGREES = 256, 200, 0.01
SOURCES = [(60, 70), (400, 90), (215, 120), (100, 245), (240, 212), (330, 380)]  # x and y in the field

if __name__ == "__main__":
    field = WCS(naxis=2)
    field.wcs.ctype, field.wcs.cdelt = ["RA---TAN", "DEC--TAN"], [-PIXEL_DEGREES, PIXEL_DEGREES]
    field.wcs.crval, field.wcs.crpix = [150.0, 2.0], [(SIDE + STEP + 1) / 2] * 2
    y, x = np.indices((SIDE + STEP,) * 2)
    sky = 0.3 + sum(10 * np.exp(-((x - column) ** 2 + (y - row) ** 2) / 4) for column, row in SOURCES)
    counts = np.random.default_rng(0).poisson(sky).astype(np.int16)

    (data := Path(__file__).parent / "data").mkdir(exist_ok=True)
    for row, column in np.ndindex(2, 2):
        part = np.s_[row * STEP : row * STEP + SIDE, column * STEP : column * STEP + SIDE]
        fits.writeto(data / f"tile_{row}{column}.fits", counts[part], field[part].to_header(), overwrite=True)
