"""Training by gradients: the network, the optimisers, the steps, and the loop around them."""
