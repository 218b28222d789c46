"""Running tasks on Dask."""
