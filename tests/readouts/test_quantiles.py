"""Several quantiles in one fit, and intervals around a skewed target."""

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import assert_close
from scipy.stats import gamma
from sklearn.metrics import mean_pinball_loss

import delm

LEVELS = [0.05, 0.5, 0.55, 0.95]


def demand(n_rows):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n_rows, 2)), columns=["price", "heat"])
    scales = np.exp(X.heat.abs() / 2 - X.price / 2).to_numpy()
    return X, rng.gamma(2, scales), scales


def pinball(y, quantiles):
    pairs = zip(quantiles.T, LEVELS, strict=True)
    return np.mean([mean_pinball_loss(y, each, alpha=level) for each, level in pairs])


@pytest.mark.parametrize(
    "model",
    [
        delm.MLMOELMRegressor(),
        delm.MLMOELMRegressor((16, 32)),
        delm.ELMRegressor(100, loss="quantile"),
    ],
    ids=repr,
)
def test_quantiles_never_cross_and_each_has_its_share(model, tmp_path):
    X, y, scales = demand(10_000)
    model.set_params(quantile=LEVELS, random_state=0).fit(X[:4000], y[:4000])
    X, y, ideal = X[4000:], y[4000:], gamma.ppf(LEVELS, 2, scale=scales[4000:, None])
    predicted = model.predict(X)
    assert pinball(y, predicted) < 1.05 * pinball(y, ideal)
    np.testing.assert_allclose(np.mean(y[:, None] <= predicted, axis=0), LEVELS, atol=0.03)
    metrics = model.evaluate(X, y)
    assert metrics["loss"] == pytest.approx(pinball(y, predicted))
    assert metrics["mae"] == pytest.approx(np.abs(y - predicted[:, 1]).mean())
    assert model.validation_losses_["model"] == pytest.approx(metrics["loss"], rel=0.15)

    far = 30 * X[:500]
    predicted = model.predict(far)
    assert (np.diff(predicted) >= 0).all()
    assert predicted.min() >= 0
    assert_close(model.explain(far, output=0.95).sum(axis=1).to_numpy(), predicted[:, -1], 1e-6)
    model.to_onnx(tmp_path / "model.onnx")
    inputs = {name: values.to_numpy()[:, None] for name, values in far.items()}
    assert_close(
        onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)[0], predicted, 1e-5
    )
    model.save(tmp_path / "model")
    frame = delm.with_predictions(delm.load(tmp_path / "model"), dd.from_pandas(far, 2)).compute()
    assert_close(frame[[f"prediction_{level}" for level in LEVELS]].to_numpy(), predicted, 1e-9)
    with pytest.raises(ValueError, match="two columns of predict"):
        model.predict_interval(X)


def test_one_quantile_is_negative_only_if_a_target_was():
    X, y, _ = demand(500)
    model = delm.ELMRegressor(0, loss="quantile", quantile=0.1)
    assert model.fit(X, y).predict(10 * X).min() == 0
    assert model.fit(X, y - 1).predict(10 * X).min() < -1


@pytest.mark.parametrize(("loss", "levels"), [("huber", [0.1, 0.9]), ("quantile", [0.9, 0.1])])
def test_a_list_of_quantiles_must_ascend_under_its_loss(loss, levels):
    with pytest.raises(ValueError, match="ascending order"):
        delm.ELMRegressor(loss=loss, quantile=levels).fit(*demand(50)[:2])


@pytest.mark.parametrize("kind", [delm.ELMRegressor, delm.MLMOELMRegressor])
@pytest.mark.parametrize("loss", ["squared_error", "gamma"])
def test_an_interval_leaves_as_much_below_as_above(kind, loss):
    X, y, _ = demand(14_000)
    model = kind(loss=loss, random_state=0).fit(X[:4000], y[:4000])
    lower, upper = model.predict_interval(X[4000:], 0.8)
    np.testing.assert_allclose(
        [np.mean(y[4000:] < lower), np.mean(y[4000:] > upper)], 0.1, atol=0.025
    )
