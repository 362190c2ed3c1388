"""Predictions, streaming scores and cross-validation."""
