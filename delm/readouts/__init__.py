"""The ridge readout: its solvers, penalties, Newton steps and online updates."""
