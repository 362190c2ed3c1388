"""Re-exports of scikit-learn's base classes, which `bases.pyi` gives types.

scikit-learn is untyped, so a type checker would otherwise let an estimator take any parameter.
"""

from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
)

__all__ = [
    "BaseEstimator",
    "ClassifierMixin",
    "MultiOutputMixin",
    "RegressorMixin",
    "TransformerMixin",
]
