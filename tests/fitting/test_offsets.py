"""Exposure and offsets, and the weights of validation rows."""

import warnings

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import assert_close
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_tweedie_deviance

import delm
from delm.cli import commands

every_family = pytest.mark.parametrize("family", ["ELM", "MLMOELM"])


def policies(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"age": rng.normal(size=n_rows), "years": rng.uniform(0.05, 3, n_rows)})
    rows["region"], rows["tariff"] = rng.choice(list("abc"), n_rows), rng.normal(0, 0.7, n_rows)
    score = rows.tariff + rows.age.abs() / 2 + 0.4 * (rows.region == "a") - 1
    return rows, score.to_numpy(), rng


def served(model, rows, path):
    model.to_onnx(path)
    inputs = {k: v.to_numpy(object if k == "region" else float)[:, None] for k, v in rows.items()}
    return onnxruntime.InferenceSession(path).run(None, inputs)[-1]


@pytest.mark.parametrize("power", [1, 1.5])
def test_a_linear_model_with_exposure_is_the_glm(power):
    rows, score, rng = policies(500)
    X, y = rows[["age", "tariff", "years"]], rng.poisson(rows.years * np.exp(score))
    settings = {"loss": "tweedie", "power": power, "exposure": "years", "offset": "tariff"}
    model = delm.ELMRegressor(0, alpha=1e-8, **settings).fit(X, y)

    def deviance(beta):
        means = X.years * np.exp(X.tariff + beta[0] + beta[1] * X.age)
        return mean_tweedie_deviance(y, means, power=power)

    assert_close([model.intercept_, *model.coef_], minimize(deviance, [0, 0]).x, 1e-3)


@every_family
def test_exposure_travels_with_its_rows(family, tmp_path):
    rows, score, rng = policies(36_000)
    rows.loc[:9, "years"] = 0
    claims = rng.poisson(means := rows.years * np.exp(score))
    train, new, actual = rows[:30_000], rows[30_000:], claims[30_000:]
    model = getattr(delm, family + "Regressor")(loss="poisson", exposure="years", random_state=0)
    predicted = model.fit(train, claims[:30_000]).predict(new)
    deviance = mean_poisson_deviance(actual, predicted)
    assert deviance < 1.02 * mean_poisson_deviance(actual, means[30_000:])
    assert model.validation_losses_["model"] == pytest.approx(deviance, rel=0.07)
    assert model.predict(train).sum() == pytest.approx(claims[:30_000].sum(), rel=1e-4)
    assert_close(model.predict(new.assign(years=1e6 * new.years)), 1e6 * predicted, 1e-9)
    assert model.predict(train[:10]).max() < 1e-200
    lower, upper = model.predict_interval(new, 0.8)
    assert np.mean(actual > upper) == pytest.approx(0.1, abs=0.025)
    assert np.mean(actual < lower) < 0.12
    parts = model.explain(new[:200])
    assert_close(parts.sum(axis=1).to_numpy(), np.log(predicted[:200]), 1e-6)
    assert np.ptp(parts.years - np.log(new.years[:200])) < 1e-6
    assert_close(served(model, new, tmp_path / "model.onnx"), predicted, 1e-5)
    model.save(tmp_path / "model")
    assert_close(delm.load(tmp_path / "model").predict(dd.from_pandas(new, 2)).compute(), predicted)


@pytest.mark.parametrize("loss", ["squared_error", "huber", "quantile"])
def test_an_offset_is_taken_off_a_real_target(loss):
    rows, score, rng = policies(600)
    X, y = rows.to_numpy()[:, [0, 3]].astype(float), 5 + score + rng.normal(0, 0.1, 600)
    settings = {"alpha": 1.0, "loss": loss}
    model = delm.ELMRegressor(0, offset=1, **settings).fit(X, y)
    plain = delm.ELMRegressor(0, **settings).fit(X[:, :1], y - X[:, 1])
    assert_close(model.predict(X), plain.predict(X[:, :1]) + X[:, 1], 1e-3)
    lower, upper = model.predict_interval(X)
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.04)


@every_family
def test_a_classifier_corrects_a_scorecard(family, tmp_path):
    rows, score, rng = policies(12_000)
    rows["tariff"], score = 3 * rows.tariff - 1, 2 * (score - rows.tariff + 1) + 3 * rows.tariff - 1
    y, new = np.where(rng.random(12_000) < expit(score), "yes", "no"), rows[6000:]
    settings = {"loss": "log_loss"} if family == "ELM" else {}
    model = getattr(delm, family + "Classifier")(offset="tariff", random_state=0, **settings)
    chances = model.fit(rows[:6000], y[:6000]).predict_proba(new)[:, 1]
    assert log_loss(y[6000:], chances) < 1.02 * log_loss(y[6000:], expit(score[6000:]))
    assert model.validation_losses_["model"] == pytest.approx(log_loss(y[6000:], chances), rel=0.08)
    raised = new.assign(tariff=new.tariff + 1)
    assert_close(model.decision_function(raised), model.decision_function(new) + 1, 1e-9)
    assert_close(logit(chances), model.decision_function(new), 0.02)
    assert_close(served(model, new, tmp_path / "model.onnx")[:, 1], chances, 1e-4)


@pytest.mark.parametrize(
    ("model", "value", "message"),
    [
        (delm.ELMRegressor(exposure="years"), 1, "needs a logarithmic link"),
        (delm.ELMClassifier(offset="years"), 1, "loss='log_loss'"),
        (delm.MLMOELMClassifier(offset="years"), 1, "one target or two classes"),
        (delm.ELMRegressor(offset="days"), 1, "names 'days'"),
        (delm.ELMRegressor(offset="region"), 1, "no numeric feature"),
        (delm.ELMRegressor(offset="years", standardize=False), 1, "standardize=True"),
        (delm.ELMRegressor(offset="years"), np.nan, "cannot be imputed"),
        (delm.ELMRegressor(loss="poisson", exposure="years"), -2, "cannot be -2"),
        (delm.ELMRegressor(loss="poisson", exposure="years"), 0, "no exposure but a target"),
    ],
)
def test_bad_offsets_are_refused(model, value, message):
    rows = policies(60)[0]
    rows.loc[1, "years"] = value
    with pytest.raises(ValueError, match=message):
        model.fit(rows, np.arange(60) % 3)


def test_validation_rows_keep_their_weights():
    rows, score, _ = policies(900)
    rows["y"] = score + np.where(np.arange(900) >= 800, 50, 0)
    rows["w"] = np.where(np.arange(900) >= 800, 0, 1.0)
    train, held, model = rows[:600], rows[600:], delm.ELMRegressor(50, random_state=0)
    expected = model.fit(train, "y", "w", X_val=held[:200]).validation_losses_
    assert model.fit(train, "y", "w", X_val=held).validation_losses_ == pytest.approx(expected)
    model.fit(train, "y", "w", X_val=held.drop(columns="w"), sample_weight_val=held.w)
    assert model.validation_losses_ == pytest.approx(expected)
    assert (
        model.fit(train, "y", "w", X_val=held.drop(columns="w")).validation_losses_["model"] > 100
    )


def test_a_pricing_model_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, score, rng = policies(3000)
    rows = rows.rename(columns={"age": "age<b>"})
    rows.assign(claims=rng.poisson(rows.years * np.exp(score))).to_csv("rows.csv", index=False)
    for line in (
        "fit rows.csv --target claims --task regression --model mlmo-elm --exposure years "
        "--set loss=poisson --set monotonic_cst=tariff:1 -o model",
        "predict model rows.csv -o out.csv",
        "score model rows.csv --report report.html",
    ):
        commands.main(line.split(), standalone_mode=False)
    assert pd.read_csv("out.csv").prediction.sum() == pytest.approx(
        pd.read_csv("rows.csv").claims.sum()
    )
    page = (tmp_path / "report.html").read_text()
    for part in ("Reliability", "Lift", "Effect of region", "Effect of age&lt;b&gt;", "<th>linear"):
        assert part in page
    assert "<th>tariff<td>The prediction never falls" in page
    assert "<b>" not in page


def policies_of_common_makes(n_makes, n_lone=0):
    rng = np.random.default_rng(0)
    makes, years = rng.integers(n_makes, size=3000), rng.uniform(0.05, 1, 3000)
    makes[:n_lone] = 100 + np.arange(n_lone)
    rows = pd.DataFrame({"make": [f"m{each}" for each in makes], "years": years})
    return rows.assign(claims=rng.poisson(years * np.where(makes < 3, 2, 1)))


@pytest.mark.parametrize(("n_makes", "n_lone"), [(17, 0), (25, 0), (17, 1), (40, 3)])
def test_an_unseen_category_is_priced_among_the_known_ones(n_makes, n_lone):
    model = delm.ELMRegressor(0, loss="poisson", exposure="years", random_state=0)
    model.fit(policies_of_common_makes(n_makes, n_lone), "claims")
    with warnings.catch_warnings(action="ignore"):
        rates = model.predict(pd.DataFrame({"make": ["new", None], "years": 1.0}))
    assert ((rates > 0.7) & (rates < 2)).all()


def test_the_baseline_of_a_model_with_exposure_is_a_constant_rate():
    rows = policies_of_common_makes(5)
    model = delm.ELMRegressor(loss="poisson", exposure="years", random_state=0).fit(rows, "claims")
    expected = mean_poisson_deviance(rows.claims, rows.years * rows.claims.sum() / rows.years.sum())
    assert model.evaluate(rows, "claims")["baseline_loss"] == pytest.approx(expected, rel=1e-4)
