import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, table
from sklearn.datasets import load_breast_cancer, load_digits, make_friedman1
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import accuracy_score, r2_score

import delm

ACTIVATIONS = ["sigmoid", "tanh", "relu", "sine", "rbf"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("weights", ["gaussian", "orthogonal"])
@pytest.mark.parametrize("solver", ["direct", "dual"])
def test_regressor_is_ridge_on_its_own_features(many_tasks, activation, weights, solver):
    X, _, y = table(300)
    w = np.random.default_rng(0).uniform(0, 2, 300)
    model = delm.ELMRegressor(
        40, activation=activation, weights=weights, solver=solver, alpha=0.5, random_state=0
    ).fit(X, y, w)
    H = model.transform(X)
    ridge = Ridge(0.5).fit(H, y, w)
    assert_close(model.output_weights_, ridge.coef_)
    assert_close(model.intercept_, ridge.intercept_)
    assert_close(model.predict(X), ridge.predict(H))
    assert model.score(X, y, w) == pytest.approx(r2_score(y, ridge.predict(H), sample_weight=w))
    assert model.score(X, y) > 0.6


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("n_rows", [50, 500, 3000])
def test_classifier_is_ridge_at_the_alpha_it_chose(many_tasks, n_classes, n_rows):
    X, y, _ = table(n_rows, n_classes=n_classes)
    X, y = np.vstack([X, X[:20]]), np.r_[y, y[20:40]]  # repeats, some with other labels
    model = delm.ELMClassifier(80, random_state=0).fit(X, y)
    H = model.transform(X)
    ridge = RidgeClassifier(model.alpha_).fit(H, y)
    assert model.solver_ == ("dual" if n_rows == 50 else "direct")
    assert_close(model.decision_function(X), ridge.decision_function(H))
    assert model.score(X, y) == accuracy_score(y, ridge.predict(H))


@pytest.mark.parametrize("n_rows", [15, 200])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_alpha_zero_is_the_pseudoinverse(n_rows, dtype):
    X, _, y = table(n_rows)
    model = delm.ELMRegressor(30, activation="tanh", alpha=0, random_state=0).fit(
        X.astype(dtype), y
    )
    H = model.transform(X).astype(float)
    expected = np.linalg.pinv(H - H.mean(0), 1e-6) @ (y - y.mean(0))
    assert_close(model.output_weights_.T, expected, 1e-8 if dtype is np.float64 else 1e-4)


@pytest.mark.parametrize(
    "names",
    [
        np.array(["pear", "äpfel", ""]),
        np.array(["x", "yy", "zzz"], object),
        np.array([b"a", b"b\xff", b"c"]),
        np.array([-7, 0, 2**62 + 1]),
        np.array([1.0, 2.0, 5.0]),
        np.array([True, False, False]),
        np.array(["2020-01-01", "1999-05-05", "2001-02-03"], "M8[D]"),
    ],
    ids=lambda names: str(names.dtype),
)
@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
def test_labels_of_any_type_survive_storage(tmp_path, names):
    X, codes, _ = table()
    y = names[codes]
    delm.write_dataset(tmp_path / "data", X, y)
    lazy_X, lazy_y = delm.open_dataset(tmp_path / "data")
    delm.ELMClassifier(60, random_state=0).fit(lazy_X, lazy_y).save(tmp_path / "model")
    model = delm.load(tmp_path / "model")
    assert model.classes_.tolist() == np.unique(y).tolist()
    assert model.score(lazy_X, y) == np.mean(model.predict(lazy_X).compute() == y) > 0.75
    assert delm.ELMClassifier(60).fit(X, y).predict(X).dtype == y.dtype


def test_categorical_labels_match_by_value():
    X, codes, _ = table()
    y = pd.Series(np.array(["a", "b", "c"])[codes], dtype="category")
    model = delm.ELMClassifier(60, random_state=0).fit(X, y)
    assert model.score(X, y.cat.reorder_categories(["c", "a", "b"])) == model.score(X, y) > 0.75


def test_weights_are_repeats_and_order_is_irrelevant(many_tasks):
    X, y, _ = table(4000)
    counts = np.random.default_rng(0).integers(0, 4, len(X))
    weighted = delm.ELMClassifier(50, random_state=0).fit(X, y, counts)
    order = np.argsort(y.repeat(counts))
    repeated = delm.ELMClassifier(50, random_state=0)
    repeated.fit(X.repeat(counts, axis=0)[order], y.repeat(counts)[order])
    assert repeated.alpha_ == pytest.approx(weighted.alpha_)
    assert_close(repeated.output_weights_, weighted.output_weights_)


def test_validation_rows_choose_alpha_and_are_not_trained_on():
    X, _, y = table(200)
    X_val, _, y_val = table(200, seed=1)
    model = delm.ELMRegressor(150, random_state=0).fit(X, y, X_val=X_val, y_val=y_val)
    assert_close(model.output_weights_, Ridge(model.alpha_).fit(model.transform(X), y).coef_)
    on_training_rows = delm.ELMRegressor(150, random_state=0).fit(X, y, X_val=X, y_val=y)
    assert on_training_rows.alpha_ < model.alpha_ / 100


@pytest.mark.parametrize("n_rows", [200, 1000, 4000])
def test_auto_alpha_is_near_the_best_in_hindsight(n_rows):
    X, y = make_friedman1(n_rows + 3000, noise=2, random_state=0)
    train, test = slice(n_rows), slice(n_rows, None)
    model = delm.ELMRegressor(400, random_state=0).fit(X[train], y[train])
    H = model.transform(X)
    best = max(
        Ridge(alpha).fit(H[train], y[train]).score(H[test], y[test])
        for alpha in np.logspace(-2, 4, 13)
    )
    assert model.score(X[test], y[test]) > best - 0.02


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("load", [load_digits, load_breast_cancer])
def test_defaults_suit_images_and_tables(load, activation):
    X, y = load(return_X_y=True)
    model = delm.ELMClassifier(500, activation=activation, random_state=0).fit(X[::2], y[::2])
    assert model.score(X[1::2], y[1::2]) > 0.94


def test_weights_lean_towards_the_strong_directions_of_wide_data(many_tasks):
    rng = np.random.default_rng(0)
    latent, _, y = table(6000, 4)
    X = latent @ rng.standard_normal((4, 150)) + 3 * rng.standard_normal((6000, 150))
    train, test = slice(5000), slice(5000, None)
    leaning = delm.ELMRegressor(20, alpha=1, random_state=0).fit(X[train], y[train])
    plain = delm.ELMRegressor(20, weights="gaussian", random_state=0).fit(X[train], y[train])
    assert leaning.score(X[test], y[test]) > plain.score(X[test], y[test]) + 0.1
    reordered = delm.ELMRegressor(20, random_state=0).fit(X[train][::-1], y[train][::-1])
    assert_close(reordered.transform(X), leaning.transform(X))


@pytest.mark.parametrize(
    "model",
    [
        delm.ELMRegressor(300),
        delm.MLMOELMRegressor((20,), start="random"),
        delm.MLMOELMRegressor((20, 20)),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
def test_a_few_rows_repeated_many_times_are_learned(model):
    bits = np.random.default_rng(0).integers(2, size=(3000, 6))
    parity = bits.sum(axis=1) % 2
    assert model.set_params(random_state=0).fit(bits, parity).score(bits, parity) > 0.95


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_targets_in_extreme_units(unit):
    X, _, y = table()
    model, X = delm.ELMRegressor(30, random_state=0), X.astype(np.float32)
    assert_close(model.fit(X, y * unit).predict(X) / unit, model.fit(X, y).predict(X), 1e-5)


def test_standardising_removes_units_and_ignores_constant_columns():
    X, _, _ = table()
    X[:, 2] = 0.1
    wild = X * np.logspace(-6, 6, 6) + np.arange(6)
    features = delm.RandomFeatures(20, random_state=0)
    expected = features.fit_transform(X)
    assert_close(features.fit_transform(wild), expected)
    wild[:, 2] = 99
    assert_close(features.transform(wild), expected)


def test_a_rare_pixel_is_neither_inflated_nor_lost():
    X = (np.random.default_rng(0).random((5000, 1, 2)) < [0.5, 0.001]).astype(np.uint8) * 255
    features = delm.RandomFeatures(2000, activation="identity", random_state=0).fit(X)
    none, common, rare = features.transform([[[0, 0]], [[255, 0]], [[0, 255]]])
    assert np.std(rare - none) == pytest.approx(np.std(common - none) / 4, rel=0.1)


@pytest.mark.parametrize("activation", ["tanh", "rbf"])
def test_unstandardised_units_depend_on_neither_data_nor_count(activation):
    X, _, _ = table()
    options = {"activation": activation, "standardize": False, "random_state": 3}
    narrow = delm.RandomFeatures(10, **options).fit(X)
    wide = delm.ELMRegressor(30, **options).fit(5 * X[:50] + 1, X[:50, 0])
    assert_close(wide.transform(X)[:, :10], narrow.transform(X))


@pytest.mark.parametrize(
    ("given", "asked", "expected"),
    [("f8", None, "f8"), ("f4", None, "f4"), ("i8", None, "f4"), ("f8", "float32", "f4")],
)
def test_precision_follows_the_input(given, asked, expected):
    X = table()[0].astype(given)
    assert delm.RandomFeatures(5, dtype=asked).fit_transform(X).dtype == expected


@pytest.mark.parametrize("alpha", ["auto", 0, 1e-10])
@pytest.mark.parametrize("n_rows", [1000, 5000])
@pytest.mark.parametrize("seed", range(3))
def test_float32_fits_a_noise_free_sinc(alpha, n_rows, seed):
    X = np.linspace(-10, 10, n_rows, dtype=np.float32)[:, None]
    X_test = np.random.default_rng(0).uniform(-10, 10, (1000, 1)).astype(np.float32)
    model = delm.ELMRegressor(100, activation="sigmoid", alpha=alpha, random_state=seed)
    model.fit(X, np.sinc(X[:, 0] / np.pi))
    assert model.score(X_test, np.sinc(X_test[:, 0] / np.pi)) >= 0.9999
    assert model.transform(X).dtype == np.float32


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
def test_float32_is_as_good_on_a_long_offset_table(standardize, activation):
    rng = np.random.default_rng(0)
    X = (rng.standard_normal((100_000, 3)) + 1e4).astype(np.float32)
    y = np.sin(X[:, 0].astype(float)) + X[:, 1] + 1e9
    errors = []
    for dtype in ("float32", "float64"):
        model = delm.ELMRegressor(
            200,
            activation=activation,
            alpha=1e-9,
            standardize=standardize,
            dtype=dtype,
            random_state=0,
        )
        errors.append(np.square(model.fit(X, y).predict(X) - y).mean())
    assert errors[0] <= 1.01 * errors[1]


def test_integer_offsets_go_before_the_digits_do():
    X = np.arange(1000)[:, None] + 1_700_000_000_000
    y = np.arange(1000.0)
    assert delm.ELMRegressor(30, random_state=0).fit(X, y).score(X, y) > 0.9999


@pytest.mark.parametrize(
    "estimator", [delm.ELMRegressor(9), delm.MLMOELMRegressor((4, 4))], ids=repr
)
def test_constant_data_gives_the_mean(estimator):
    y = np.arange(100.0)
    assert_close(estimator.fit(np.ones((100, 2)), y).predict([[1, 1]]), [y.mean()], 1e-6)
    assert_close(estimator.fit(table(100)[0], np.full(100, 3.0)).predict([[0] * 6]), [3.0])


def test_passes(passes):
    X, y, _ = table(5000)
    delm.RandomFeatures(10).fit(X)
    assert passes == [("survey", 5000)]

    for alpha in (1.0, "auto", 0):
        passes.clear()
        model = delm.ELMClassifier(30, alpha=alpha, random_state=0).fit(X.astype("f4"), y)
        assert [name for name, rows in passes if rows == 5000] == ["survey", "gram"]

    passes.clear()
    model.score(X, y)
    assert passes == [("classificationsums", 5000)]

    passes.clear()
    delm.ELMRegressor(100, activation="tanh", alpha=1e-9).fit(X[:, :1].astype("f4"), X[:, 0] ** 2)
    assert [name for name, _ in passes] == ["survey", "gram", "gram"]


def test_many_rows_in_memory_are_shared_among_threads(monkeypatch):
    X, _, Y = table(2000)
    model = delm.ELMRegressor(20).fit(X, Y)
    expected = model.predict(X)
    monkeypatch.setattr("delm.engine.mapping._TILE_VALUES", 1)
    with delm.config(threads=3):
        assert_close(model.predict(X), expected)
        X[[700, 1900], 0] = np.nan
        with pytest.raises(ValueError, match="row 700"):
            model.predict(X)
