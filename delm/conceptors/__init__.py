"""Conceptors and reservoirs, after Jaeger's report (arXiv:1403.3369)."""

from delm.conceptors.algebra import Conceptor, adapt_feature_conceptor, feature_conceptor
from delm.conceptors.classifier import ConceptorClassifier, ConceptorFilter
from delm.conceptors.memories import PatternMemory, RandomFeatureMemory
from delm.conceptors.reservoirs import EchoStateRegressor, Reservoir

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
