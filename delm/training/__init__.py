"""Gradient-based training: the network, the optimisers, minibatch steps and the training loop."""
