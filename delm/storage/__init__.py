"""The stored formats: datasets, arrays and models, all in zarr."""
