"""Reducing and mapping a dataset: partitions, their placement, and caches."""
