import itertools

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import skysift


@pytest.fixture(scope="session")
def table():
    """A FITS table from keywords and columns, each of values or (values, unit), or a fits.Column."""

    def make(name, header=(), **columns):
        ready = [value for value in columns.values() if isinstance(value, fits.Column)]
        plain = {
            k: v if isinstance(v, tuple) else (v, None)
            for k, v in columns.items()
            if not isinstance(v, fits.Column)
        }
        hdu = fits.table_to_hdu(Table({key: np.asarray(values) for key, (values, _) in plain.items()}))
        for key, (_, unit) in plain.items():
            hdu.columns[key].unit = unit
        hdu = fits.BinTableHDU.from_columns([*hdu.columns, *ready], name=name)
        hdu.header.update(dict(header))
        return hdu

    return make


@pytest.fixture
def write(tmp_path, table):
    """Write an event list. Without columns of its own for that, every event is at RA 10°, Dec 20°."""
    numbers = itertools.count()

    def run(header=(), others=(), name=None, placed=False, **columns):
        if not placed and "RA" not in columns:
            first = next(iter(columns.values()))
            size = len(first[0] if isinstance(first, tuple) else getattr(first, "array", first))
            columns |= {"RA": (np.full(size, 10.0), "deg"), "DEC": (np.full(size, 20.0), "deg")}
        path = tmp_path / (name or f"events{next(numbers)}.fits")
        fits.HDUList([fits.PrimaryHDU(), table("EVENTS", header, **columns), *others]).writeto(
            path, overwrite=True
        )
        return path

    return run


@pytest.fixture(scope="session")
def spot():
    """Bin on the one pixel around RA 10°, Dec 20°."""
    return lambda events, **options: (
        skysift.bin_events(events, center=(10, 20), width=1, pixel_size=1, **options)
        .isel(x=0, y=0)
        .counts.values.tolist()
    )
