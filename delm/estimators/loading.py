"""Rebuilding a saved estimator."""

import delm
from delm.estimators.base import Estimator, is_fitted_attribute
from delm.estimators.job import Network
from delm.storage.models import read_model, unreadable_model
from delm.storage.stores import Path, StorageOptions


def _estimator_class(name: str) -> type[Estimator]:
    """A saved model can name only one of the public estimators."""
    found = getattr(delm, name) if name in delm.__all__ else None
    if not (isinstance(found, type) and issubclass(found, Estimator)):
        raise KeyError(name)
    return found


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
        model = _estimator_class(contents["estimator"])(**contents["parameters"])
        model._network = Network(**contents["network"])
        attributes = contents["attributes"]
        model.__dict__.update({k: v for k, v in attributes.items() if is_fitted_attribute(k)})
    except (KeyError, TypeError, AttributeError) as error:
        raise unreadable_model(path, error) from error
    return model
