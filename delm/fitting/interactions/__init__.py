"""Interaction effects: a smoothed mean residual for each cell (combination of column values)."""
