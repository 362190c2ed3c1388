"""The steps that all fits share. Start with `fit.py`, which runs them in order."""
