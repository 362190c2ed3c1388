"""The readout (the linear output layer): ridge solvers, other losses, and online updates."""
