"""The stored formats: datasets, arrays and models in zarr, and checkpoints."""
