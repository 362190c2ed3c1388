"""Read and write delm's stored formats: zarr datasets, arrays and models, and checkpoints."""
