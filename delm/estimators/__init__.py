"""The scikit-learn faces: each declares parameters, builds a recipe and exposes the network."""
