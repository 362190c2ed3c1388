"""The scikit-learn faces of the training functions."""
