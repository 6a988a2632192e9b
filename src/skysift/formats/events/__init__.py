"""Event lists, binned into cubes."""
