"""How each library fits a random layer under a ridge, for peers.py.

Each function takes standardised float32 X, targets T with a column each, and a folder. It does its
imports and writes any files, and gives the function to time, which gives the one that predicts.
"""

import contextlib
import io
import itertools

import numpy as np

BATCH = 10_000


def grid(**choices):
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def random_layer(n_inputs, n_units, gain, dtype):
    rng = np.random.default_rng(0)
    weights = gain * rng.standard_normal((n_inputs, n_units)) / n_inputs**0.5
    return weights.astype(dtype), (gain * rng.standard_normal(n_units) / 2).astype(dtype)


def delm_elm(X, T, folder, n_units, **settings):
    import delm

    model = delm.ELMRegressor(n_units, random_state=0, verbose=False, **settings)
    if T.shape[1] == 1:
        return lambda: model.fit(X, T).predict
    model = delm.ELMClassifier(**model.get_params())
    y = T.argmax(axis=1)
    return lambda: model.fit(X, y).decision_function


def hpelm_elm(X, T, folder, n_units, precision, is_hdf5, activation, gain, alpha):
    import hpelm

    dtype = np.float32 if precision == "single" else np.float64
    with contextlib.redirect_stdout(io.StringIO()):
        model = (hpelm.HPELM if is_hdf5 else hpelm.ELM)(
            X.shape[1], T.shape[1], precision=precision, batch=BATCH, norm=alpha
        )
    data = [X.astype(dtype, copy=False), T.astype(dtype, copy=False)]
    if is_hdf5:
        for i, array in enumerate(data):
            hpelm.make_hdf5(array, f"{folder}/{i}.h5", dtype=dtype)
        data = [f"{folder}/0.h5", f"{folder}/1.h5"]

    def fit():
        model.add_neurons(n_units, activation, *random_layer(X.shape[1], n_units, gain, dtype))
        with contextlib.redirect_stdout(io.StringIO()):
            model.train(*data)
        return model.nnet._predict

    return fit


def scikit_elm(X, T, folder, n_units, activation, gain, alpha):
    from skelm import ELMRegressor

    # It has no biases, and weights of variance 1/L, so its input needs a constant and a scale.
    def scaled(X):
        constant = np.full(len(X), X.shape[1] ** 0.5 / 2, X.dtype)
        return np.column_stack([X, constant]) * X.dtype.type(gain * (n_units / X.shape[1]) ** 0.5)

    model = ELMRegressor(alpha, BATCH, n_neurons=n_units, ufunc=activation, random_state=0)
    X, T = scaled(X), T.squeeze()

    def fit():
        model.fit(X, T)
        return lambda X: model.predict(scaled(X))

    return fit


def rbf_sampler(X, T, folder, n_units, gain, alpha):
    from sklearn.kernel_approximation import RBFSampler
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    if 4 * len(X) * n_units > 10e9:
        raise MemoryError
    model = make_pipeline(
        RBFSampler(gamma=gain**2 / (2 * X.shape[1]), n_components=n_units, random_state=0),
        Ridge(alpha * 2 / n_units, solver="cholesky", copy_X=False),
    )
    return lambda: model.fit(X, T).predict


def dask_array(X, T, folder, n_units, activation, gain, alpha):
    import dask
    import dask.array as da
    import scipy.linalg
    from threadpoolctl import threadpool_limits

    g = {"relu": lambda Z: np.maximum(Z, 0, out=Z), "tanh": lambda Z: np.tanh(Z, out=Z)}[activation]

    def fit():
        weights, bias = random_layer(X.shape[1], n_units, gain, X.dtype)
        rows, targets = (da.from_array(array, (BATCH, -1), name=False) for array in (X, T))
        H = rows.map_blocks(
            lambda X: g(X @ weights + bias), chunks=(rows.chunks[0], n_units), meta=X[:0]
        )
        with threadpool_limits(1):
            HH, HT = dask.compute(H.T @ H, H.T @ targets)
        coef = scipy.linalg.solve(HH + alpha * np.eye(n_units), HT, assume_a="sym")
        return lambda X: g(X @ weights + bias) @ coef

    return fit


def mlp(X, T, folder, n_units, max_iter, width):
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    if T.shape[1] == 1:
        model = MLPRegressor(hidden_layer_sizes=width, max_iter=max_iter, random_state=0)
        return lambda: model.fit(X, T[:, 0]).predict
    model = MLPClassifier(width, max_iter=max_iter, random_state=0)
    y = T.argmax(axis=1)
    return lambda: model.fit(X, y).predict_proba


SCALES = {"gain": (0.5, 1, 2), "alpha": (0.1, 10)}
# For each name: the function, its fixed settings, and those to choose among.
LIBRARIES = {
    "delm, defaults": (delm_elm, {}, [{}]),
    "delm, fixed alpha": (delm_elm, {}, grid(activation=("relu", "tanh"), alpha=(0.1, 10))),
    **{
        f"hpelm, {precision}, {'HDF5' if is_hdf5 else 'in memory'}": (
            hpelm_elm,
            {"precision": precision, "is_hdf5": is_hdf5},
            grid(activation=("tanh", "sigm"), **SCALES),
        )
        for precision in ("single", "double")
        for is_hdf5 in (False, True)
    },
    "scikit-elm": (scikit_elm, {}, grid(activation=("relu", "tanh"), **SCALES)),
    "RBFSampler and Ridge": (rbf_sampler, {}, grid(**SCALES)),
    "dask.array": (dask_array, {}, grid(activation=("relu", "tanh"), **SCALES)),
}
