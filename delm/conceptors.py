"""Conceptors and reservoirs, after Jaeger's report (arXiv:1403.3369)."""

from delm.estimators.conceptors import ConceptorClassifier, ConceptorFilter
from delm.estimators.memories import PatternMemory, RandomFeatureMemory
from delm.estimators.reservoirs import EchoStateRegressor, Reservoir
from delm.maths.conceptors import Conceptor, adapt_feature_conceptor, feature_conceptor

__all__ = [
    "Conceptor",
    "ConceptorClassifier",
    "ConceptorFilter",
    "EchoStateRegressor",
    "PatternMemory",
    "RandomFeatureMemory",
    "Reservoir",
    "adapt_feature_conceptor",
    "feature_conceptor",
]
