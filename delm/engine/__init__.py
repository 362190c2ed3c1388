"""Running passes over a dataset on threads or a Dask cluster. `plan.py` defines the terms."""
