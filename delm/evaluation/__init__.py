"""Using a fitted network: predictions, metrics, explanations, splits and cross-validation."""
