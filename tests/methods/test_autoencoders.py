import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from helpers import assert_close, in_zarr, table
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LinearRegression, Ridge

import delm
from delm.maths.weights import orthonormal, unit_vector

X, LABELS, Y = table(300, 8)
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, len(X))
AS_PUBLISHED = {"standardize": False, "random_state": 4}

CLOSED_FORM = [
    delm.ELMAutoencoder(5),
    delm.ELMAutoencoder(8),
    delm.SparseELMAutoencoder(12, activation="tanh"),
    delm.StackedELMAutoencoder((12, 12, 4), normalize_rows=True, whiten=True),
    delm.MLELMRegressor((6, 6, 30)),
    delm.HELMRegressor((10, 10, 30)),
]


def pre_activations(X, n_units, depth=0):
    rng = np.random.default_rng([4, depth])
    return X @ orthonormal(rng, X.shape[1], n_units) + unit_vector(rng, n_units)


def dense_beta(X, n_units, alpha, weights, depth=0):
    H, roots = scipy.special.expit(pre_activations(X, n_units, depth)), np.sqrt(weights)[:, None]
    if n_units == X.shape[1]:
        return scipy.linalg.orthogonal_procrustes(H * roots, X * roots)[0]
    return Ridge(alpha, fit_intercept=False).fit(H, X, weights).coef_.T


@pytest.mark.parametrize("n_units", [3, 8, 20])
def test_each_form_matches_its_dense_solution(many_tasks, n_units):
    model = delm.ELMAutoencoder(n_units, encoder_alpha=0.3, **AS_PUBLISHED)
    model.fit(da.from_array(X + 1, (70, 3)), sample_weight=WEIGHTS)
    beta = dense_beta(X + 1, n_units, 0.3, WEIGHTS)
    assert_close(model.components_, beta)
    assert_close(
        model.transform(X), X @ beta.T if n_units == 8 else scipy.special.expit(X @ beta.T)
    )


def test_a_stack_passes_on_g_of_x_beta():
    sizes, alphas = (5, 5, 12), (0.3, 1, 2)
    model = delm.MLELMRegressor(
        sizes, activation="sigmoid", encoder_alpha=alphas, alpha=0.01, **AS_PUBLISHED
    )
    model.fit(X, Y, WEIGHTS)
    rows = X
    for depth, (n_units, alpha) in enumerate(zip(sizes, alphas, strict=True)):
        Z = rows @ dense_beta(rows, n_units, alpha, WEIGHTS, depth).T
        rows = Z if depth == 1 else scipy.special.expit(Z)
        assert_close(model.transform(X, layer=depth), rows, 1e-7)
    assert_close(model.predict(X), Ridge(0.01).fit(rows, Y, WEIGHTS).predict(rows))


def test_scaled_layers_are_g_of_x_beta_with_a_gain_set_from_the_data():
    model = delm.ELMAutoencoder(20, activation="identity", weight_scale=0.7, random_state=0)
    codes = model.fit_transform(X * np.logspace(-3, 3, 8))
    assert_close(codes, model.gain_ * scipy.stats.zscore(X) / 8**0.5 @ model.components_.T)
    assert codes.std() == pytest.approx(0.7)


@pytest.mark.parametrize("penalty", [0.5, 10])
def test_fista_matches_lasso(many_tasks, penalty):
    model = delm.SparseELMAutoencoder(
        12, activation="tanh", encoder_alpha=penalty, max_iter=50_000, tol=1e-11, **AS_PUBLISHED
    ).fit(X)
    oracle = Lasso(penalty / (2 * len(X)), fit_intercept=False, tol=1e-13, max_iter=10**6)
    expected = oracle.fit(np.tanh(pre_activations(X, 12)), X).coef_.T
    assert_close(model.components_, expected, 1e-6)
    assert (expected == 0).any()
    np.testing.assert_array_equal(model.components_ == 0, expected == 0)


def test_sparse_settings_that_cannot_work_say_so():
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        delm.SparseELMAutoencoder(12, max_iter=2).fit(X)
    with pytest.raises(ValueError, match="makes every weight of layer 1 zero"):
        delm.SparseELMAutoencoder(12, encoder_alpha=1e9).fit(X)
    with pytest.raises(ValueError, match="two or more sizes"):
        delm.HELMRegressor(10).fit(X, Y)


def degenerate(dtype):
    return np.c_[X[:, :3], X[:, 0] - X[:, 1], X[:, 2], np.zeros(300), np.full((300, 2), 7)].astype(
        dtype
    )


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-7), ("f4", 1e-3)])
def test_equal_width_is_one_rotation_even_without_full_rank(standardize, dtype, tolerance):
    rows = degenerate(dtype)
    model = delm.ELMAutoencoder(8, standardize=standardize, random_state=0)
    beta = model.fit(rows).components_
    assert_close(beta.T @ beta, np.eye(8), tolerance)
    assert_close(model.inverse_transform(model.transform(rows)), rows, tolerance)
    assert_close(model.fit(rows[::-1]).components_, beta, tolerance)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("model", CLOSED_FORM, ids=repr)
@pytest.mark.parametrize(
    "rows", [degenerate("f4"), np.ones((300, 8)), X[:3]], ids=["rank 3", "constant", "3 rows"]
)
def test_degenerate_input_trains(model, rows):
    assert np.isfinite(clone(model).fit(rows, Y[: len(rows)]).transform(X)).all()


def test_inverse_transform_is_least_squares_in_the_users_units(tmp_path):
    rows = X * np.logspace(-2, 2, 8) + 5
    model = delm.ELMAutoencoder(5, random_state=0).fit(rows)
    codes = model.transform(rows)
    restored = model.inverse_transform(in_zarr(tmp_path / "codes", codes, (50, 5)))
    assert_close(restored.compute(), LinearRegression().fit(codes, rows).predict(codes), 1e-6)

    wide = delm.StackedELMAutoencoder((30, 60), random_state=0).fit(rows)
    lower, upper = wide.transform(rows, layer=0), wide.transform(rows)
    expected = (
        LinearRegression()
        .fit(lower, rows)
        .predict(LinearRegression().fit(upper, lower).predict(upper))
    )
    assert_close(wide.inverse_transform(upper), expected, 1e-3)
    with pytest.raises(ValueError, match="expecting 60 features"):
        wide.inverse_transform(rows)


@pytest.mark.parametrize("model", CLOSED_FORM, ids=repr)
def test_the_same_model_from_zarr_on_a_cluster_and_after_saving(tmp_path, request, model):
    model = clone(model).set_params(random_state=0)
    expected = model.fit(X, Y).transform(X)
    request.getfixturevalue("many_tasks")
    request.getfixturevalue("client")
    model.fit(in_zarr(tmp_path / "X", X, (41, 3)), Y).save(tmp_path / "model")
    assert_close(delm.load(tmp_path / "model").transform(X), expected, 1e-7)


@pytest.mark.parametrize("family", [delm.MLELMClassifier, delm.HELMClassifier])
@pytest.mark.parametrize("activation", ["sine", "sigmoid", "tanh"])
def test_no_hand_tuning_is_needed_whatever_the_scale(family, activation):
    images, labels = load_digits(return_X_y=True)
    images = (1000 * images - 50).astype(np.float32)
    model = family((50, 50, 500), activation=activation, random_state=0).fit(
        images[::2], labels[::2]
    )
    assert model.score(images[1::2], labels[1::2]) > 0.97


def test_contrast_normalisation_and_zca(many_tasks):
    images = load_digits().data[:400]
    images[0] = 0.1
    model = delm.RandomFeatures(5, normalize_rows=True, whiten=True, random_state=0)
    normalize, centre, zca = model.fit(da.from_array(images, 70))._network.preprocessing
    expected = np.vstack([np.zeros(64), scipy.stats.zscore(images[1:], axis=1)])
    assert_close(normalize(images), expected)
    covariance = np.cov(expected.T, ddof=0)
    root = scipy.linalg.sqrtm(covariance + 0.1 * covariance.trace() / 64 * np.eye(64))
    assert_close(zca(centre(expected)), (expected - expected.mean(0)) @ np.linalg.inv(root))
    assert_close(model.transform(3 * images + 40), model.transform(images))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (delm.ELMAutoencoder(5), "survey gram measure gram"),
        (delm.MLELMRegressor((5, 9)), "survey gram measure cache measure gram measure gram"),
        (delm.MLELMRegressor((8,)), "survey gram gram"),
        (delm.HELMRegressor((5, 9)), "survey gram measure cache measure gram"),
        (delm.ELMRegressor(5, whiten=True), "survey scatter measure gram measure"),
    ],
    ids=repr,
)
def test_passes(passes, model, expected):
    model.fit(X, Y)
    assert [name for name, n_rows in passes if n_rows == len(X)] == expected.split()
