"""The numerical core: NumPy and SciPy on arrays in memory."""
