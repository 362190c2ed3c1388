import warnings

import numpy as np
import pytest
import scipy.special
from helpers import assert_close, in_zarr, table
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

import delm
from delm.data.dataset import Block
from delm.data.inputs import rows_in_memory
from delm.engine import cache
from delm.engine.passes import Engine
from delm.fitting.targets import ClassTargets
from delm.layers import Dense
from delm.maths.weights import orthonormal, unit_vector
from delm.methods.moelm.objective import LayerObjective, Weights
from delm.methods.moelm.terms import TERMS, LabelWeights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ONE_TERM = {
    "reconstruction": Weights(0.7, 0, 0, 0, 0),
    "distance": Weights(0, 0.3, 0, 0, 0),
    "label": Weights(0, 0, 1.9, 0, 0),
    "penalty": Weights(0, 0, 0, 0.4, 0),
    "all": Weights(0.7, 0.3, 1.9, 0.4, 0.2),
}


def problem(weights, activation="sigmoid", has_bias=True):
    X, y, _ = table(200, 4)
    rng = np.random.default_rng(1)
    rows = Block(X, y, rng.uniform(0.5, 2, len(X)))
    random = Dense(orthonormal(rng, 4, 5), unit_vector(rng, 5), activation)
    targets = ClassTargets(np.arange(3))
    objective = LayerObjective(Engine(), rows_in_memory(rows), targets, weights, has_bias, random)
    head = LabelWeights(rng.normal(size=(5, 3)), rng.normal(size=3)) if weights.label else None
    return objective, rows, rng.normal(size=(5, 5)), head


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu", "sine", "rbf", "identity"])
@pytest.mark.parametrize("term", ONE_TERM)
def test_gradient_matches_finite_differences(activation, term):
    objective, _, encoder, head = problem(ONE_TERM[term], activation)
    steps = 1e-6 * np.eye(25).reshape(25, 5, 5)
    differences = [
        objective.evaluate(encoder + step, head).total
        - objective.evaluate(encoder - step, head).total
        for step in steps
    ]
    gradient = objective.evaluate(encoder, head).gradient
    assert np.abs(gradient).max() > 0.1
    assert_close(gradient.ravel(), np.array(differences) / 2e-6, 1e-6)


@pytest.mark.parametrize("has_bias", [True, False])
def test_terms_and_head_match_the_formulas(many_tasks, has_bias):
    objective, rows, encoder, _ = problem(ONE_TERM["all"], has_bias=has_bias)
    X, T, w, A = rows.X, np.eye(3)[rows.y], rows.weights, objective.random.weights
    encoder[-1] *= has_bias
    beta = encoder[:-1].T
    H = scipy.special.expit(X @ A + objective.random.bias)
    S = scipy.special.expit(X @ beta.T + encoder[-1])
    ridge = Ridge(0.2 / 1.9, fit_intercept=has_bias).fit(S, T, w)
    head = objective.best_head(encoder)
    assert_close(head.coef, ridge.coef_.T)
    assert objective.evaluate(encoder, head).terms == pytest.approx(
        {
            "reconstruction": 0.7 / 2 * w @ np.square(H @ beta - X).sum(1),
            "distance": 0.3 / 2 * w @ np.square(S - X @ A).sum(1),
            "label": 1.9 / 2 * w @ np.square(ridge.predict(S) - T).sum(1),
            "penalty": 0.4 / 2 * np.square(beta).sum() + 0.2 / 2 * np.square(ridge.coef_).sum(),
        }
    )


def test_one_evaluation_is_the_same_on_a_cluster(request, monkeypatch):
    objective, _, encoder, head = problem(ONE_TERM["all"])
    local = objective.evaluate(encoder, head)
    request.getfixturevalue("many_tasks")
    request.getfixturevalue("client")
    remote = problem(ONE_TERM["all"])[0].evaluate(encoder, head)
    assert remote.terms == pytest.approx(local.terms, rel=1e-12)
    assert_close(remote.gradient, local.gradient, 1e-12)


def test_the_printed_setting_minimises_equation_5():
    X, y, _ = table(200, 4)
    model = delm.MOELMAutoencoder(
        5,
        reconstruction_weight=1,
        distance_weight=1,
        label_weight=1,
        encoder_alpha=1e-3,
        standardize=False,
        encoder_bias=False,
        early_stopping=False,
        tol=0,
        random_state=7,
    ).fit(X, y)
    rng = np.random.default_rng([7, 0])
    A, b, T = orthonormal(rng, 4, 5), unit_vector(rng, 5), np.eye(3)[y]
    H = scipy.special.expit(X @ A + b)

    def equation_5(flat):
        beta = flat.reshape(5, 4)
        S = scipy.special.expit(X @ beta.T)
        head = np.linalg.solve(S.T @ S + 0.1 * np.eye(5), S.T @ T)
        parts = [H @ beta - X, S - X @ A, S @ head - T, 1e-3**0.5 * beta, 0.1**0.5 * head]
        return sum(np.square(part).sum() for part in parts) / 2

    beta = np.linalg.lstsq(X, scipy.special.logit(model.transform(X)))[0].T.ravel()
    assert model.history_["objective"][-1] == pytest.approx(equation_5(beta), rel=1e-7)
    assert scipy.optimize.minimize(equation_5, beta).fun == pytest.approx(
        equation_5(beta), rel=1e-7
    )


def test_history_has_each_term_and_descends():
    X, y, _ = table()
    history = (
        delm.MOELMAutoencoder(
            8,
            reconstruction_weight=0.1,
            distance_weight=0.1,
            max_iter=5,
            random_state=0,
        )
        .fit(X, y)
        .history_
    )
    assert all(min(history[term]) > 0 for term in (*TERMS, "validation"))
    assert_close(np.sum([history[term] for term in TERMS], axis=0), history["objective"])
    assert np.all(np.diff(history["objective"]) < 0)


def test_without_labels_the_other_two_terms_train():
    history = delm.MOELMAutoencoder(8, random_state=0).fit(table()[0]).history_
    assert set(history["label"]) == {0}
    assert min(history["reconstruction"] + history["distance"]) > 0
    assert history["objective"][-1] < history["objective"][0]


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu", "sine", "rbf"])
def test_learned_layers_beat_random_ones(activation):
    X, _, y = table(3000, 20)
    options = {"activation": activation, "random_state": 0}
    learned = delm.MLMOELMRegressor((10, 20), max_iter=10, **options).fit(X[:2000], y[:2000])
    random = delm.ELMRegressor(100, **options).fit(X[:2000], y[:2000])
    assert learned.score(X[2000:], y[2000:]) > random.score(X[2000:], y[2000:]) + 0.1


def test_readout_is_ridge_on_all_rows_and_layers_are_reachable(many_tasks):
    X, _, y = table()
    model = delm.MLMOELMRegressor(
        (7, 12), start="random", max_iter=(3, 2), alpha=0.3, random_state=0
    ).fit(X, y)
    H = model.transform(X)
    assert_close(model.predict(X), Ridge(0.3).fit(H, y).predict(H))
    assert [len(history["objective"]) for history in model.history_] == [3, 2]
    first = delm.MOELMAutoencoder(7, start="random", max_iter=3, random_state=0).fit(X, y)
    np.testing.assert_array_equal(model.transform(X, layer=0), first.transform(X))


def test_early_stopping_keeps_the_best_round():
    X, _, y = table(300, 10)
    options = {"start": "random", "label_alpha": 1e-3, "encoder_alpha": 0, "random_state": 0}
    with warnings.catch_warnings(action="error"):
        stopped = delm.MOELMAutoencoder(20, **options).fit(X, y)
    best = 1 + np.argmin(stopped.history_["validation"])
    assert best < stopped.n_iter_ < stopped.max_iter
    cut_short = delm.MOELMAutoencoder(20, max_iter=best, **options).fit(X, y)
    np.testing.assert_array_equal(stopped.transform(X), cut_short.transform(X))


def test_held_out_rows_never_train_a_layer():
    X, y, _ = table(400, 30)
    y = np.random.default_rng(0).permutation(y)  # nothing to learn, and room to memorise
    model = delm.MLMOELMClassifier((60,), early_stopping=False, max_iter=10, random_state=0)
    history = model.fit(X, y).history_[0]
    assert history["label"][-1] / 360 < 0.02
    assert history["validation"][-1] > 0.9 * np.log(3)


def test_a_short_budget_warns():
    X, y, _ = table(2000)
    with pytest.warns(ConvergenceWarning, match="layer 1 was still improving after max_iter=1"):
        delm.MLMOELMClassifier((5,), start="random", max_iter=1, random_state=0).fit(X, y)


@pytest.mark.parametrize("start", ["random", "minibatch"])
def test_small_weights_are_not_swamped_by_the_penalties(start):
    (X, _, y), (unseen, _, truth) = table(), table(seed=1)
    model = delm.MLMOELMRegressor((8, 12), start=start, max_iter=5, random_state=0)
    plain, small = (model.fit(X, y, np.full(len(X), w)).score(unseen, truth) for w in (1, 1e-4))
    assert small == pytest.approx(plain, abs=0.01)


def test_warm_start_continues_also_after_loading(tmp_path):
    X, y, _ = table()
    model = delm.MLMOELMClassifier((6, 6), max_iter=2, early_stopping=False, warm_start=True).fit(
        X, y
    )
    model.save(tmp_path / "model")
    history = model.fit(X, y).history_[0]["objective"]
    assert len(history) == 4
    assert np.all(np.diff(history) < 0)
    np.testing.assert_array_equal(
        delm.load(tmp_path / "model").fit(X, y).output_weights_, model.output_weights_
    )
    with pytest.raises(ValueError, match="warm_start cannot change the layer sizes"):
        model.set_params(hidden_layer_sizes=(6, 7)).fit(X, y)


LONG_RUN = delm.MLMOELMClassifier((8, 12), max_iter=12, tol=0, early_stopping=False, random_state=0)


@pytest.mark.slow
@pytest.mark.slow
def test_hundreds_of_steps_are_bit_identical_for_one_plan(tmp_path, request, monkeypatch):
    monkeypatch.setattr("delm.engine.plan._LANE_FLOPS", 1)
    X, y, _ = table(1500)
    X = X.astype(np.float32)
    with delm.config(threads=2):
        expected = clone(LONG_RUN).fit(X, y)
        assert sum(len(history["objective"]) for history in expected.history_) == 24
        stored = in_zarr(tmp_path / "X", X, (77, 4)), in_zarr(tmp_path / "y", y, (500,))
        np.testing.assert_array_equal(
            clone(LONG_RUN).fit(*stored).output_weights_, expected.output_weights_
        )
        request.getfixturevalue("client")
        on_cluster = clone(LONG_RUN).fit(*stored)
        np.testing.assert_array_equal(on_cluster.transform(X), expected.transform(X))
        # The readout's pass over the few held-out rows is cut in another way.
        assert_close(on_cluster.output_weights_, expected.output_weights_, 1e-4)


@pytest.mark.slow
def test_other_plans_are_equally_good(many_tasks):
    X, y, _ = table(4500)
    scores = []
    for threads in (1, 3):
        with delm.config(threads=threads):
            scores.append(clone(LONG_RUN).fit(X[:1500], y[:1500]).score(X[1500:], y[1500:]))
    baseline = delm.ELMClassifier(12, random_state=0).fit(X[:1500], y[:1500])
    assert min(scores) > baseline.score(X[1500:], y[1500:])
    assert scores[0] == pytest.approx(scores[1], abs=0.015)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_cache_too_large_for_memory_goes_to_disk_and_is_removed(
    tmp_path, monkeypatch, request, on_cluster
):
    X, y, _ = table(1500)
    model = delm.MLMOELMClassifier((8, 5), start="random", max_iter=2, random_state=0)
    expected = clone(model).fit(X, y).score(X, y)
    if on_cluster:
        request.getfixturevalue("client")
    monkeypatch.setattr(cache, "_SHARE_OF_MEMORY", 0)
    monkeypatch.setattr(cache, "_PART_BYTES", 60_000)
    stored = []
    remove = cache.Folder.remove

    def spy(folder):
        stored.extend(tmp_path.glob("*/*/*"))
        remove(folder)

    monkeypatch.setattr(cache.Folder, "remove", spy)
    with delm.config(scratch=tmp_path):
        assert model.fit(X, y).score(X, y) == pytest.approx(expected, abs=0.005)
    assert len(stored) > 1
    assert not list(tmp_path.iterdir())


def test_passes_and_single_computation_of_lower_layers(passes, monkeypatch):
    X, y, _ = table(1000)
    rows_through_first = []
    call = Dense.__call__

    def counting(layer, X):
        if layer.shape == (6, 4) and sum(name == "cache" for name, _ in passes) == 2:
            rows_through_first.append(len(X))
        return call(layer, X)

    monkeypatch.setattr(Dense, "__call__", counting)
    delm.MLMOELMClassifier((4, 9), start="random", max_iter=2, alpha=1, random_state=0).fit(X, y)
    assert sum(rows for rows in rows_through_first if rows != 200) == 800

    names = [name for name, rows in passes if rows == 1000]
    rounds = ["gram", "gram"]
    assert [name for name in names if name != "evaluate"] == [
        *["survey", "cache", "scatter", *rounds],
        *["cache", "measure", "scatter", *rounds],
        "gram",
    ]
    assert 4 * 11 <= names.count("evaluate") <= 4 * 15


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"hidden_layer_sizes": ()}, "hidden_layer_sizes must have one value"),
        ({"hidden_layer_sizes": (5, 0)}, "'hidden_layer_sizes' parameter"),
        ({"distance_weight": (1, 2, 3)}, "distance_weight must have one value, or one for each"),
        ({"label_alpha": (1, -2)}, "'label_alpha' parameter"),
        ({"label_weight": 0, "distance_weight": 0, "reconstruction_weight": 0}, "no term"),
    ],
)
def test_bad_settings_are_refused_before_any_pass(passes, parameters, message):
    with pytest.raises(ValueError, match=message):
        delm.MLMOELMClassifier(**parameters).fit(*table()[:2])
    assert not passes
