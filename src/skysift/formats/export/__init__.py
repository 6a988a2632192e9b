"""Cubes and results as FITS."""
