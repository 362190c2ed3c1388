import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import in_zarr, table

import delm

X, LABELS, Y = table(500)


def spoiled(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.fixture(scope="module")
def model():
    return delm.ELMClassifier(10, random_state=0).fit(X, LABELS)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("wrap", [np.asarray, lambda array: da.from_array(array, (70, 2))])
def test_non_finite_values_are_located(many_tasks, model, value, word, wrap):
    bad = wrap(spoiled(X, (433, 4), value))
    for use in (
        lambda: delm.ELMClassifier(10).fit(bad, LABELS),
        lambda: delm.MOELMAutoencoder(10).fit(bad),
        lambda: model.score(bad, LABELS),
        lambda: np.asarray(model.predict(bad)),
    ):
        with pytest.raises(ValueError, match=f"X contains {word} at row 433, column 4"):
            use()
    with pytest.raises(ValueError, match=f"y contains {word} at row 7, column 1"):
        delm.ELMRegressor(10).fit(X, wrap(spoiled(Y, (7, 1), value)))
    with pytest.raises(ValueError, match=f"X_val contains {word} at row 433, column 4"):
        delm.ELMRegressor(10).fit(X, Y, X_val=bad, y_val=Y)


def test_errors_on_workers_reach_the_user(client):
    with pytest.raises(ValueError, match="NaN at row 433, column 4"):
        delm.ELMClassifier(10).fit(da.from_array(spoiled(X, (433, 4), np.nan), 70), LABELS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, LABELS[:-1]), "X has 500 rows, y has 499 rows"),
        ((X, LABELS, np.ones(3)), "sample_weight has 3 rows"),
        ((X[:0], LABELS[:0]), "X has no rows"),
        ((da.from_array(X)[da.from_array(LABELS) > 9], LABELS[:0]), "X has no rows"),
        ((X[:, 0], LABELS), "Reshape your data"),
        ((X.astype(str), LABELS), "must hold numbers"),
        ((np.ma.masked_equal(X, X[3, 2]), LABELS), "NaN at row 3, column 2"),
        ((X, Y[:, 0]), "continuous.*Use a regressor"),
        ((X, 2 * np.eye(3)[LABELS]), "only 0 and 1"),
        ((X, spoiled(LABELS.astype(object), 9, None)), "y contains NaN at row 9"),
        ((X, pd.Series(spoiled(LABELS.astype(object), 9, None), dtype="string")), "NaN at row 9"),
        ((X, spoiled(LABELS.astype(object), 9, "a")), "mixes int and str"),
        ((X, ["a", "b", np.nan, "b"] * 125), "y contains NaN at row 2"),
        ((X, np.zeros(500)), "only one class"),
        ((np.ones((20_000, 1)), np.arange(20_000)), "more than 10,000 classes"),
        ((X, LABELS, spoiled(np.ones(500), 5, -1)), "negative at row 5"),
        ((X, LABELS, np.zeros(500)), "Every sample_weight is zero"),
        ((X, LABELS, None, X), "X_val and y_val go together"),
        ((X, LABELS, None, X[:, :2], LABELS), "X_val has 2 features"),
        ((X, LABELS, None, X, LABELS.astype(str)), "Convert y to their type"),
        (
            (da.from_array(X, 100).map_blocks(lambda b: b[1:], dtype=float), LABELS),
            "chunks say 100",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(model, arguments, message):
    before = model.decision_function(X)
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    np.testing.assert_array_equal(model.decision_function(X), before)


def test_a_path_is_not_data(model):
    with pytest.raises(TypeError, match="open_dataset"):
        model.predict("data.zarr")


def test_the_wrong_width_is_refused_at_once_even_when_lazy(tmp_path, model):
    with pytest.raises(ValueError, match="X has 5 features, but ELMClassifier is expecting 6"):
        model.predict(in_zarr(tmp_path / "X", X[:, :5], (50, 5)))
    with pytest.raises(ValueError, match="y has 1 targets"):
        delm.ELMRegressor(5).fit(X, Y).score(X, Y[:, 0])


def test_transposed_images_and_reordered_columns_are_refused():
    features = delm.RandomFeatures(5).fit(X.reshape(-1, 2, 3))
    assert features.transform(X).shape == (500, 5)
    with pytest.raises(ValueError, match=r"shape \(3, 2\), but those at fit had shape \(2, 3\)"):
        features.transform(X.reshape(-1, 3, 2))
    frame = pd.DataFrame(X, columns=list("abcdef"))
    with pytest.raises(ValueError, match="feature names should match"):
        features.fit(frame).transform(frame.rename(columns={"a": "z"}))


def test_unseen_labels_are_named_when_scoring(model):
    with pytest.warns(UserWarning, match=r"never saw.*\[7\]"):
        assert model.score(X, np.full(500, 7)) == 0


def test_overflow_is_not_a_prediction():
    model = delm.ELMRegressor(10, activation="identity", alpha=1).fit(X.astype("f4"), Y)
    with pytest.raises(OverflowError, match="Row 2 of X"):
        model.predict(spoiled(X, 2, 1e300))


@pytest.mark.parametrize(
    "estimator",
    [
        delm.ELMClassifier(10**6),
        delm.ELMClassifier(10, solver="dual"),
        delm.MLMOELMClassifier((10, 10**6)),
        delm.MOELMAutoencoder(10**6),
        delm.RandomFeatures(10**11),
    ],
    ids=repr,
)
def test_a_network_too_large_is_refused_before_any_work(passes, estimator):
    huge = da.zeros((10**8, 6), chunks=(10**6, 6))
    with pytest.raises(
        MemoryError, match=r"needs .* GB \([\d,]+ bytes\).* \([\d,]+ bytes\) is available"
    ):
        estimator.fit(huge, huge[:, 0])
    assert not passes


def test_a_chunk_too_large_is_refused():
    with delm.config(memory_limit="100MB"), pytest.raises(MemoryError, match="smaller chunks"):
        delm.RandomFeatures(5).fit(da.zeros((10**8, 6), chunks=-1))


def test_a_zip_open_for_writing_is_refused(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "X.zip", mode="w") as store:
        stored = zarr.create_array(store, data=X)
        with pytest.raises(ValueError, match="mode='r'"):
            delm.RandomFeatures(5).fit(stored)
    with zarr.storage.ZipStore(tmp_path / "X.zip", mode="r") as store:
        assert delm.RandomFeatures(5).fit(zarr.open_array(store, mode="r")).n_features_in_ == 6


@pytest.mark.parametrize(
    "settings", [{"threads": 0}, {"memory_limit": "lots"}, {"memory_limit": -1}]
)
def test_bad_resources(settings):
    with (
        pytest.raises(ValueError, match=f"{next(iter(settings))} must be"),
        delm.config(**settings),
    ):
        pass


@pytest.mark.parametrize("typed", ["Blue", "blue.", "blue ", "ｂｌｕｅ"])
def test_labels_that_look_alike_are_named_and_kept_apart(typed):
    with pytest.warns(UserWarning, match="count as two classes"):
        model = delm.ELMClassifier(5).fit(X, np.array(["blue", typed, "red"])[LABELS])
    assert len(model.classes_) == 3


@pytest.mark.filterwarnings("error")
def test_letters_of_either_case_are_plainly_classes():
    assert len(delm.ELMClassifier(5).fit(X, np.array(["a", "A", "b"])[LABELS]).classes_) == 3
