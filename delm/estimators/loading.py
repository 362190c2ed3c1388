"""Rebuilding a saved estimator."""

from typing import Any

from delm.estimators import (
    alignment,
    autoencoders,
    conceptors,
    elm,
    lrf,
    memories,
    mlmo,
    multilayer,
    reservoirs,
)
from delm.estimators.base import Estimator
from delm.storage.models import read_model, unreadable_model
from delm.storage.stores import Path, StorageOptions

# The only classes that a saved model can name.
_ESTIMATORS: dict[str, type[Estimator]] = {
    cls.__name__: cls
    for cls in (
        alignment.FeedbackAlignmentClassifier,
        alignment.FeedbackAlignmentRegressor,
        autoencoders.ELMAutoencoder,
        autoencoders.SparseELMAutoencoder,
        autoencoders.StackedELMAutoencoder,
        conceptors.ConceptorClassifier,
        conceptors.ConceptorFilter,
        elm.ELMClassifier,
        elm.ELMRegressor,
        elm.RandomFeatures,
        lrf.LRFAutoencoder,
        lrf.LRFELMClassifier,
        lrf.LRFELMRegressor,
        lrf.LRFFeatures,
        memories.PatternMemory,
        memories.RandomFeatureMemory,
        mlmo.MLMOELMClassifier,
        mlmo.MLMOELMRegressor,
        mlmo.MOELMAutoencoder,
        multilayer.HELMClassifier,
        multilayer.HELMRegressor,
        multilayer.MLELMClassifier,
        multilayer.MLELMRegressor,
        reservoirs.EchoStateRegressor,
        reservoirs.Reservoir,
    )
}


def load(path: Path, *, storage_options: StorageOptions = None) -> Estimator:
    """Read a model that `save` wrote. No code in the file is run.

    Parameters
    ----------
    path : path or URL
    storage_options : dict, optional
        Passed to fsspec.

    Returns
    -------
    model : a fitted estimator, which predicts exactly as the saved one did
    """
    contents = read_model(path, storage_options)
    try:
        model = _unfitted(contents)
        model._restore(contents)
    except (KeyError, TypeError, AttributeError) as error:
        raise unreadable_model(path, error) from error
    return model


def _unfitted(settings: dict[str, Any]) -> Estimator:
    model = _ESTIMATORS[settings["estimator"]](**settings["parameters"])
    return model.set_params(features=model.features and _unfitted(model.features))
