"""A stream takes in new categories and columns that begin to vary, and stays an exact ridge."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from sklearn.linear_model import Ridge

import delm


def site(shops, promotes, n_rows=600, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"shop": rng.choice(shops, n_rows), "a": rng.normal(size=n_rows)})
    X["discount"] = 5 + 200 * promotes * rng.random(n_rows)
    return X, X.a + X.discount / 50 + X.shop.map(lambda shop: ord(shop) % 4)


NORTH, SOUTH, WEST = (
    site(["b", "d"], False),
    site(["a", "c"], True, seed=1),
    site(["e", "g"], False, seed=2),
)
X, Y = (pd.concat(parts, ignore_index=True) for parts in zip(NORTH, SOUTH, WEST, strict=True))


def first(kind=delm.ELMRegressor, size=150, **settings):
    return kind(size, alpha=0.01, keep_moments=True, random_state=0, **settings).fit(*NORTH)


def assert_is_the_ridge_of_all(model):
    H = model.transform(X)
    assert_close(model.predict(X), Ridge(0.01).fit(H, Y).predict(H), 1e-6)
    assert model.score(X, Y) > 0.95


@pytest.mark.parametrize("height", [50, 600])
@pytest.mark.parametrize("kind", [delm.ELMRegressor, delm.MLELMRegressor, delm.MLMOELMRegressor])
def test_a_stream_learns_them(tmp_path, kind, height):
    model = first(kind, 150 if kind is delm.ELMRegressor else (20, 150))
    before = model.transform(NORTH[0])
    for start in range(600, len(X), height):
        model.partial_fit(X[start : start + height], Y[start : start + height])
    model.save(tmp_path / "model")
    assert_close((model := delm.load(tmp_path / "model")).transform(NORTH[0]), before, 1e-6)
    assert_is_the_ridge_of_all(model)


def test_merged_sites_keep_them():
    model = first()
    south, west = (model.empty_copy().partial_fit(*rows) for rows in (SOUTH, WEST))
    assert_is_the_ridge_of_all(model.merge(west).merge(south))


def test_layers_that_cannot_take_them_in_refuse():
    model = first(activation="rbf")
    with pytest.raises(ValueError, match="'shop' has new categories"):
        model.partial_fit(*WEST)
    with pytest.raises(ValueError, match="'discount' was constant"):
        model.partial_fit(NORTH[0].assign(discount=9), NORTH[1])


@pytest.mark.filterwarnings("ignore:Column 'shop' holds")
def test_a_category_of_one_row_is_not_named_until_it_comes_again():
    model, (rows, y) = first(), WEST
    for expected in (False, True):
        model.partial_fit(rows[:1].assign(shop="someone"), y[:1])
        assert ("someone" in model._network.input_spec.encoding.features[0].categories) == expected
    with pytest.raises(ValueError, match="cannot remove them exactly"):
        model.forget(rows[:1].assign(shop="someone"), y[:1])


def promotions(n_rows, promotes, seed):
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=(n_rows, 3)), promotes * rng.integers(2, size=n_rows)]
    return X, X[:, 0] + 3 * X[:, 3] + 0.1 * rng.normal(size=n_rows)


def test_the_ridge_alone_refuses_a_column_that_begins_to_vary():
    model = delm.ELMRegressor(0).partial_fit(*promotions(10_000, 0, 0))
    with pytest.raises(ValueError, match="was constant"):
        model.partial_fit(*promotions(100, 1, 1))


def flat_images(corner, seed):
    """Neighbouring pixels are alike. The first is black, but for `corner` in a few images."""
    rng = np.random.default_rng(seed)
    noise = rng.random((400, 72))
    X = np.rint(255 * sum(noise[:, i : i + 64] for i in range(8)) / 8)
    X[:, 0] = corner * (np.arange(400) < 5)
    return X, X[:, 30] > X[:, 50]


@pytest.mark.parametrize("n_hidden", [1000, None], ids=["control", "default"])
def test_sites_of_flat_images_merge(n_hidden):
    first = delm.ELMClassifier(n_hidden, keep_moments=True, random_state=0).fit(*flat_images(0, 0))
    north = first.empty_copy().partial_fit(*flat_images(20, 1))
    south = first.empty_copy().partial_fit(*flat_images(250, 2))
    assert first.merge(north).merge(south).score(*flat_images(0, 3)) > 0.7


def test_a_new_category_leaves_the_links_as_the_inputs():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 8)), columns=list("abcdefgh"))
    old, new = X.assign(shop=rng.choice(["north", "south"], 300)), X.assign(shop="west")
    model = delm.ELMRegressor(keep_moments=True, random_state=0).fit(old, X.a)
    model.partial_fit(new, X.a)
    np.testing.assert_allclose(model.transform(new)[:, :8], model.transform(old)[:, :8], atol=1e-6)
