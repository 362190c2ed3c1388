"""The ridge readout: its solvers, penalties, reweighting and online updates."""
