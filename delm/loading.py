"""`delm.load`, which rebuilds a saved estimator."""

from typing import TYPE_CHECKING, Any

import delm
from delm.data.secrets import hiding_secrets
from delm.estimators.parameters import ESTIMATORS
from delm.input_types import Json
from delm.storage.models import read_model, unreadable_model
from delm.storage.stores import Path, StorageOptions

if TYPE_CHECKING:
    from delm.estimators.base import Estimator


@hiding_secrets()
def load(path: Path, *, storage_options: StorageOptions = None) -> Any:
    """Read a model that `save` wrote. No code in the file is run.

    Parameters
    ----------
    path : path, URL or zarr store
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
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise unreadable_model(path, error) from error
    return model


def estimator_class(name: str) -> type["Estimator"]:
    """Return the delm estimator class with this name, importing its module if necessary."""
    if name not in ESTIMATORS:
        getattr(delm, name if name in dir(delm) else "conceptors")  # importing registers it
    return ESTIMATORS[name]


def _unfitted(settings: Json) -> "Estimator":
    """Build an unfitted estimator, and any `features` estimators in it, from saved settings."""
    model = estimator_class(settings["estimator"])(**settings["parameters"])
    if model.features and "columns" in model.features:
        return model.set_params(
            features={k: _unfitted(v) for k, v in model.features["columns"].items()}
        )
    return model.set_params(features=model.features and _unfitted(model.features))
