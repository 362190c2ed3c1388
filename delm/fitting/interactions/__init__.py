"""Interaction effects: a shrunk mean residual for each combination of some columns' values."""
