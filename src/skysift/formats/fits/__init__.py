"""What maps and event lists share of FITS: HDUs, raw arrays, table columns, axes, clocks and channels."""
