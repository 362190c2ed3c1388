"""The numerical core, on arrays in memory. Its hot kernels run on any of the `devices`."""
