"""Add cubes on any grids into one, without interpolating a count."""
