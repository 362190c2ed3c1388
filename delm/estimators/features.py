"""Hidden activations as scikit-learn's output containers."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils.validation import _check_feature_names_in, check_is_fitted

from delm.compat import _get_output_config
from delm.engine.inputs import is_lazy


class Features:
    """It stands apart from `TransformerMixin`, whose wrappers would compute a lazy output."""

    def _activations(self, X: Any, n_layers: int) -> Any:
        raise NotImplementedError

    def _widths(self) -> list[int]:
        raise NotImplementedError

    def transform(self, X: Any, layer: int = -1) -> Any:
        """Compute a hidden layer's activations.

        Parameters
        ----------
        X : array of shape (n_rows, ...)
        layer : int, default=-1
            The hidden layer's index, from 0. The default is the last.

        Returns
        -------
        H : array of shape (n_rows, n_units)
            A lazy Dask array for zarr or Dask input, and a NumPy array otherwise. After
            `set_output(transform="pandas")`, a Dask or a pandas data frame.
        """
        check_is_fitted(self)
        depth = len(self._widths())
        if not isinstance(layer, Integral) or not -depth <= layer < depth:
            raise ValueError(f"layer must be from 0 to {depth - 1}, or negative, not {layer!r}.")
        H = self._activations(X, layer % depth + 1)
        container = _get_output_config("transform", self)["dense"]
        return H if container == "default" else _framed(H, self._names(H.shape[1]), X, container)

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """Call `fit`, and then `transform` on the same rows."""
        return self.fit(X, y, **fit_params).transform(X)  # type: ignore[attr-defined]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns of `transform`'s output by the class and the unit, as `elmregressor0`.

        Parameters
        ----------
        input_features : array of str, optional
            Only compared with the names seen at `fit`.

        Returns
        -------
        names : ndarray of str
        """
        check_is_fitted(self)
        _check_feature_names_in(self, input_features, generate_names=False)
        return self._names(self._widths()[-1])

    def _names(self, width: int) -> np.ndarray:
        return np.array([f"{type(self).__name__.lower()}{i}" for i in range(width)], object)


def _framed(H: Any, names: np.ndarray, X: Any, container: str) -> Any:
    if is_lazy(H):
        if container != "pandas":
            raise ValueError(
                f"Lazy features cannot be a {container} frame. Use set_output(transform='pandas'), "
                "which gives a Dask data frame, or compute X first."
            )
        import dask.dataframe as dd

        return dd.from_dask_array(H, columns=list(names))
    if container == "polars":
        import polars

        return polars.DataFrame(H, schema=list(names), orient="row")
    import pandas as pd

    index = X.index if isinstance(X, pd.DataFrame) else None
    return pd.DataFrame(H, index=index, columns=names, copy=False)
