"""Zarr stores: reading any, writing ours with checksums, and publishing them whole."""
