"""The multi-objective ELM auto-encoder (MO-ELMAE), and MLMO-ELM, which is a stack of them.

`terms` defines the objective, in the *encoder* β_X and the *head* β_T. `trainer` trains one layer
by L-BFGS. `stack` trains all the layers together, by default as an ensemble of minibatch runs.
"""
