"""The scikit-learn estimators. Each declares its parameters and builds a `Recipe` to fit."""
