import numpy as np
import pytest
import zarr
from sklearn.linear_model import Ridge

import delm


def table(n_rows=600, n_columns=6, n_classes=3, seed=0):
    """Features, labels and two real targets, all related and noisy."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns))
    signal = np.tanh(X @ np.random.default_rng(0).standard_normal((n_columns, n_classes)))
    noisy = signal + 0.2 * rng.standard_normal(signal.shape)
    return X, noisy.argmax(axis=1), noisy[:, :2] * [1, 50] + [0, 1000]


def in_zarr(path, array, chunks, **options):
    stored = zarr.create_array(path, shape=array.shape, dtype=array.dtype, chunks=chunks, **options)
    stored[:] = array
    return stored


def assert_close(actual, expected, tolerance=1e-8):
    """Equal to within a share of the largest value expected."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def excess(model, X, y, w):
    """How far each target's objective is above its minimum, as a share of it."""
    H, w = model.transform(X).astype(float), np.ones(len(X)) if w is None else w
    T = 2.0 * np.equal.outer(y, model.classes_) - 1 if y.ndim == 1 else y
    ridge = Ridge(model.alpha_).fit(H, T, w)
    own, exact = (
        w @ np.square(H @ coef.T + fit.intercept_ - T) + model.alpha_ * np.square(coef).sum(axis=1)
        for fit, coef in ((model, model.output_weights_), (ridge, ridge.coef_))
    )
    return (own / exact - 1).max()


def require_hub():
    """Skip the test if the default pretrained network cannot be downloaded."""
    try:
        delm.PretrainedFeatures().fit(["A text"])
    except FileNotFoundError:
        pytest.skip("The Hugging Face hub is out of reach.")
