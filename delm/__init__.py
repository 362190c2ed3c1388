"""Extreme Learning Machines for data too large for memory, on zarr and Dask.

The names here and in `delm.conceptors`, `delm.datasets` and `delm.plotting` are the public API.
Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from delm import conceptors as conceptors
    from delm import datasets as datasets
    from delm import plotting as plotting
    from delm.engine.settings import config as config
    from delm.estimators.alignment import FeedbackAlignmentClassifier as FeedbackAlignmentClassifier
    from delm.estimators.alignment import FeedbackAlignmentRegressor as FeedbackAlignmentRegressor
    from delm.estimators.autoencoders import ELMAutoencoder as ELMAutoencoder
    from delm.estimators.autoencoders import SparseELMAutoencoder as SparseELMAutoencoder
    from delm.estimators.autoencoders import StackedELMAutoencoder as StackedELMAutoencoder
    from delm.estimators.conceptors import ConceptorClassifier as ConceptorClassifier
    from delm.estimators.elm import ELMClassifier as ELMClassifier
    from delm.estimators.elm import ELMRegressor as ELMRegressor
    from delm.estimators.elm import RandomFeatures as RandomFeatures
    from delm.estimators.loading import load as load
    from delm.estimators.lrf import LRFAutoencoder as LRFAutoencoder
    from delm.estimators.lrf import LRFELMClassifier as LRFELMClassifier
    from delm.estimators.lrf import LRFELMRegressor as LRFELMRegressor
    from delm.estimators.lrf import LRFFeatures as LRFFeatures
    from delm.estimators.mlmo import MLMOELMClassifier as MLMOELMClassifier
    from delm.estimators.mlmo import MLMOELMRegressor as MLMOELMRegressor
    from delm.estimators.mlmo import MOELMAutoencoder as MOELMAutoencoder
    from delm.estimators.multilayer import HELMClassifier as HELMClassifier
    from delm.estimators.multilayer import HELMRegressor as HELMRegressor
    from delm.estimators.multilayer import MLELMClassifier as MLELMClassifier
    from delm.estimators.multilayer import MLELMRegressor as MLELMRegressor
    from delm.storage.conversion import convert as convert
    from delm.storage.datasets import open_dataset as open_dataset
    from delm.storage.datasets import write_array as write_array
    from delm.storage.datasets import write_dataset as write_dataset

# Imported on first use, so that `delm --help` is instant and workers never load scikit-learn.
_HOMES = {
    "ConceptorClassifier": "estimators.conceptors",
    "ELMAutoencoder": "estimators.autoencoders",
    "ELMClassifier": "estimators.elm",
    "ELMRegressor": "estimators.elm",
    "FeedbackAlignmentClassifier": "estimators.alignment",
    "FeedbackAlignmentRegressor": "estimators.alignment",
    "HELMClassifier": "estimators.multilayer",
    "HELMRegressor": "estimators.multilayer",
    "LRFAutoencoder": "estimators.lrf",
    "LRFELMClassifier": "estimators.lrf",
    "LRFELMRegressor": "estimators.lrf",
    "LRFFeatures": "estimators.lrf",
    "MLELMClassifier": "estimators.multilayer",
    "MLELMRegressor": "estimators.multilayer",
    "MLMOELMClassifier": "estimators.mlmo",
    "MLMOELMRegressor": "estimators.mlmo",
    "MOELMAutoencoder": "estimators.mlmo",
    "RandomFeatures": "estimators.elm",
    "SparseELMAutoencoder": "estimators.autoencoders",
    "StackedELMAutoencoder": "estimators.autoencoders",
    "config": "engine.settings",
    "convert": "storage.conversion",
    "load": "estimators.loading",
    "open_dataset": "storage.datasets",
    "write_array": "storage.datasets",
    "write_dataset": "storage.datasets",
}

_MODULES = ("conceptors", "datasets", "plotting")

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"delm.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'delm' has no attribute {name!r}")
    return getattr(import_module(f"delm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
