"""Datasets, memory plans and passes: the only code that builds Dask graphs."""
