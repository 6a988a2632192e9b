"""numba and NumPy on plain arrays: no xarray, Dask or I/O."""
