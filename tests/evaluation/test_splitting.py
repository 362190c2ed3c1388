import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from click.testing import CliRunner
from helpers import in_zarr
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    GroupShuffleSplit,
    KFold,
    ShuffleSplit,
    cross_val_score,
)

import delm
from delm.cli import commands

N, rng = 1000, np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": rng.normal(size=N),
        "shop": rng.choice([f"shop {i}" for i in range(50)], N),
        "when": pd.Timestamp("2030") + pd.to_timedelta(rng.integers(0, 200, N), "D"),
    }
)
Y = 2 * FRAME.x.to_numpy()


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr("delm.storage.tables.READ_BYTES", 640)
    delm.write_dataset(tmp_path / "table", FRAME, Y)
    X, y = delm.open_dataset(tmp_path / "table")
    assert X.npartitions > 2
    return X, y


def computed(part):
    part = part.compute() if hasattr(part, "compute") else part
    return part.toarray() if scipy.sparse.issparse(part) else part


@pytest.mark.parametrize(
    "how", [{}, {"groups": "shop"}, {"order_by": "when"}, {"groups": FRAME.shop.to_numpy()}]
)
def test_a_lazy_table_splits_as_one_in_memory(stored, how):
    train, test, *_ = expected = delm.train_test_split(FRAME, Y, 0.3, random_state=1, **how)
    frame = dd.from_pandas(FRAME.assign(y=Y), npartitions=7)
    for X, y in (stored, (frame[list(FRAME)], frame.y)):
        found = delm.train_test_split(X, y, 0.3, random_state=1, **how)
        for part, whole in zip(found, expected, strict=True):
            part = part.compute()
            np.testing.assert_array_equal(getattr(part, "x", part), getattr(whole, "x", whole))
    assert len(train) + len(test) == N
    assert len(test) == pytest.approx(300, abs=15 * bool(how))
    if "groups" in how:
        assert not set(train.shop) & set(test.shop)
    if "order_by" in how:
        assert train.when.max() < test.when.min()


def test_arrays_of_every_kind(tmp_path):
    X = np.c_[Y, np.arange(N)]
    for rows in (
        X,
        in_zarr(tmp_path / "X", X, (70, 1)),
        da.from_array(X, 33),
        scipy.sparse.csr_array(X),
    ):
        _, test, _, y_test = map(
            computed, delm.train_test_split(rows, da.from_array(Y, 90), 100, order_by=1)
        )
        np.testing.assert_array_equal(test, X[-100:])
        np.testing.assert_array_equal(y_test, Y[-100:])


def test_rows_stay_paired_after_a_shuffle():
    frame = dd.from_pandas(FRAME.assign(y=Y), npartitions=5).shuffle("shop")
    train, test, y_train, y_test = delm.train_test_split(
        frame[["x", "shop"]], frame.y, groups="shop"
    )
    np.testing.assert_array_equal(2 * test.x.compute(), y_test.compute())
    assert delm.ELMRegressor(50).fit(train[["x"]], y_train).score(test[["x"]], y_test) > 0.99


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"test_size": 1.0}, "test_size"),
        ({"groups": "shop", "order_by": "when"}, "not by both"),
        ({"groups": "store"}, "no column 'store'"),
        ({"groups": np.ones(N)}, "one value"),
        ({"groups": np.ones(5)}, "inconsistent"),
        ({"order_by": "shop"}, "should hold dates"),
        ({"order_by": np.where(Y > 0, Y, np.nan)}, "has a missing value"),
    ],
)
def test_what_cannot_be_split_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        delm.train_test_split(FRAME, Y, **arguments)


@pytest.mark.parametrize(
    "cv", [KFold(2, shuffle=True, random_state=0), ShuffleSplit(1, random_state=0)]
)
def test_scikit_learn_cross_validates_a_lazy_table(stored, cv):
    model = delm.ELMRegressor(20, alpha=1.0, random_state=0)
    X, y = pickle.loads(pickle.dumps(stored))
    np.testing.assert_allclose(
        cross_val_score(model, X, y, cv=cv), cross_val_score(model, FRAME, Y, cv=cv), 1e-3
    )


@pytest.mark.parametrize("narrowed", [lambda X: X[["x"]], lambda X: X.drop(columns="shop")])
@pytest.mark.parametrize("cv", [GroupKFold(3), GroupShuffleSplit(2, random_state=0)])
def test_scikit_learn_splits_some_columns_of_a_stored_table(stored, narrowed, cv):
    model, (X, y) = delm.ELMRegressor(20, alpha=1.0, random_state=0), stored
    options = {"cv": cv, "groups": FRAME.shop, "scoring": "neg_mean_absolute_error"}
    np.testing.assert_allclose(
        cross_val_score(model, narrowed(X), y, **options),
        cross_val_score(model, narrowed(FRAME), Y, **options),
        1e-3,
    )


def test_grid_search_on_a_split(stored):
    X, _, y, _ = delm.train_test_split(*stored, order_by="when")
    search = GridSearchCV(delm.ELMClassifier(20, random_state=0), {"alpha": [1e9, 1.0]}, cv=2)
    assert search.fit(X, y > 0).best_params_ == {"alpha": 1.0}


def test_convert_splits_by_a_column_and_keeps_the_boundary(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(y=Y)[:600].to_csv("a.csv", index=False)
    FRAME.assign(y=Y)[600:].to_csv("b.csv", index=False)

    def convert(line, name):
        result = CliRunner().invoke(
            commands, f"convert {line} --target y -o {name} --test-output {name}-test"
        )
        return (
            result.output
            if result.exit_code
            else [delm.open_dataset(name + end)[0].compute() for end in ("", "-test")]
        )

    train, test = convert("a.csv b.csv --order-by when", "timed")
    assert train.when.max() < test.when.min()
    assert len(test) == pytest.approx(200, abs=10)
    convert("a.csv --groups shop", "grouped")
    train, test = convert("b.csv --groups shop --append", "grouped")
    assert (len(train) + len(test), set(train.shop) & set(test.shop)) == (N, set())
    assert "would leak" in convert("b.csv --groups when --append", "grouped")


def test_a_large_group_does_not_cut_the_test_rows_short():
    rng = np.random.default_rng(0)
    groups = np.where(rng.random(2000) < 0.6, 0, rng.integers(1, 200, 2000))
    for seed in range(20):
        train, test, *_ = delm.train_test_split(
            groups[:, None], None, groups=groups, random_state=seed
        )
        assert len(test) == pytest.approx(400, rel=0.1)
        assert not np.intersect1d(train, test).size
