"""Numerical routines on in-memory arrays. The costly ones run in NumPy or on a GPU."""
