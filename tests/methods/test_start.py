"""The minibatch start of MLMO-ELM, and L-BFGS on all its layers together."""

from itertools import pairwise

import numpy as np
import pytest
from helpers import assert_close, in_zarr, table
from sklearn.base import clone
from sklearn.datasets import make_blobs, make_friedman1
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import delm
from delm.engine import shuffling
from delm.fitting import sampling
from delm.layers import apply
from delm.losses import SquaredError
from delm.methods.moelm import inputs, joining, joint, members, plans, stack
from delm.storage import checkpoints
from delm.training import minibatches
from delm.training.perceptron import Perceptron, dense_stack

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = make_friedman1(4000, 6, noise=0.5, random_state=0)
TEST, TRUTH = make_friedman1(2000, 6, noise=0, random_state=1)
MODEL = delm.MLMOELMRegressor((16, 24), max_iter=4, random_state=0)


def model(**settings):
    return clone(MODEL).set_params(**settings)


def error(fitted):
    return np.sqrt(np.mean(np.square(fitted.predict(TEST) - TRUTH)))


@pytest.mark.parametrize(
    ("settings", "n_rows", "expected"),
    [
        ({}, 20, "minibatch"),
        ({"keep_moments": True}, 1999, "random"),
        ({"start": "minibatch"}, 300, "minibatch"),
        ({"start": "random"}, 2000, "random"),
        ({"label_alpha": 1}, 2000, "minibatch"),
        ({"max_iter": (2, 1)}, 2000, "minibatch"),
        ({"early_stopping": False}, 2000, "random"),
        ({"distance_weight": 1}, 2000, "random"),
    ],
)
def test_which_start_is_automatic(settings, n_rows, expected):
    assert model(**{"max_iter": 1} | settings).fit(X[:n_rows], Y[:n_rows]).start_ == expected


def test_it_beats_the_random_start_in_fewer_passes(passes):
    quick = model().fit(X, Y)
    n_read = sum(n for name, n in passes if name != "stepping")
    passes.clear()
    assert error(quick) < error(model(start="random").fit(X, Y))
    assert n_read < sum(n for _, n in passes) / 2
    assert (quick.n_iter_, quick.history_[-1]["objective"]) == (8, [])  # L-BFGS did not run


def test_the_readout_is_ridge_on_every_row():
    fitted = model(alpha=0.3, dtype="float64").fit(X, Y)
    H = fitted.transform(X)
    assert_close(fitted.predict(X), Ridge(0.3).fit(H, Y).predict(H), 1e-7)


def test_the_automatic_alpha_is_no_less_than_the_objectives():
    assert model(start="minibatch", label_alpha=5).fit(X, Y).alpha_ >= 4.9


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_the_joint_gradient_matches_finite_differences(monkeypatch, activation):
    evaluate, slopes = joint.JointObjective.evaluate, []

    def checked(self, encoder, head):
        direction = np.random.default_rng(0).standard_normal(encoder.shape)
        up, down = (evaluate(self, encoder + h * direction, head).total for h in (1e-8, -1e-8))
        result = evaluate(self, encoder, head)
        slopes.append(((up - down) / 2e-8, result.gradient @ direction))
        return result

    monkeypatch.setattr(joint.JointObjective, "evaluate", checked)
    settings = {"encoder_alpha": (3, 0.5), "label_weight": 2, "dtype": "float64", "max_iter": 1}
    settings["early_stopping"] = False
    weights = np.random.default_rng(0).uniform(0.5, 2, 500)
    model(start="minibatch", activation=activation, **settings).fit(X[:500], Y[:500], weights)
    assert_close(*np.transpose(slopes), 1e-4)


def test_the_recorded_label_term_is_the_slides():
    settings = {"start": "minibatch", "early_stopping": False, "dtype": "float64"}
    fitted = model(**settings, max_iter=3, alpha=0.1).fit(X, Y)
    history, residuals = fitted.history_[-1], (fitted.predict(X) - Y) / Y.std()
    assert np.all(np.diff(history["objective"]) < 0)
    # The readout is one more step of the alternation.
    assert 0.95 * history["label"][-1] < residuals @ residuals / 2 < 1.001 * history["label"][-1]


def test_steep_ramps_lie_where_a_tree_would_cut():
    rng = np.random.default_rng(0)
    rows, weights = rng.integers(100, size=(5000, 3)).astype(float), rng.uniform(0.5, 2, 5000)
    targets = 3 * (rows[:, 1] > 70) + (rows[:, 1] > 20) + rng.normal(size=5000)
    tree = DecisionTreeRegressor(max_leaf_nodes=3).fit(rows, targets, weights).tree_
    expected = [(1, cut - 0.5, cut + 0.5) for cut in tree.threshold[tree.feature == 1]]
    found = inputs.ramps_at_jumps(rows, targets[:, None], weights / weights.sum(), [0, 1, 2])
    assert found == expected == [(1, 70, 71), (1, 20, 21)]


def test_one_special_value_among_many_is_learned():
    rng = np.random.default_rng(0)
    rows = rng.integers(150, size=(6000, 2)).astype(float)
    targets = 5.0 * (rows[:, 0] == 77) + rng.normal(scale=0.1, size=6000)
    predicted = model().fit(rows, targets).predict([[76, 9], [77, 9], [78, 9]])
    np.testing.assert_allclose(predicted, [0, 5, 0], atol=0.3)


def test_a_wide_top_layer_starts_narrow_and_is_then_refined_whole(monkeypatch):
    run, sizes = members.MemberTrainer._run, set()
    monkeypatch.setattr(members.MemberTrainer, "_run", lambda *a: sizes.add(a[1].widths) or run(*a))
    settings = {"start": "minibatch", "early_stopping": False, "max_iter": 2}
    narrow, wide = (model(hidden_layer_sizes=(8, n), **settings).fit(X, Y) for n in (256, 400))
    assert sizes == {(8, 256)}
    assert wide.transform(X).shape[1] == 400
    history = wide.history_[-1]
    assert history["label"][0] < narrow.history_[-1]["label"][0]
    assert history["objective"][1] < history["objective"][0]


@pytest.fixture
def small_sample(monkeypatch):
    """Treat few rows as many are treated: sampled, in several parts, and by replicas."""
    monkeypatch.setattr(sampling, "_FEWEST_SURVEYED", 1000)
    monkeypatch.setattr(shuffling, "_PART_ROWS", 500)
    monkeypatch.setattr(minibatches, "_MOST_BATCHES_ALONE", 300)


def test_sorted_rows_are_sampled_from_end_to_end(small_sample, tmp_path):
    order = np.argsort(Y)
    fitted = model().fit(in_zarr(tmp_path / "X", X[order], (250, 6)), Y[order])
    assert error(fitted) < 1.2 * error(model().fit(X, Y)) < 1


def test_a_rare_class_with_a_large_weight_is_learned(small_sample):
    is_rare = np.quantile(Y, 0.99) < Y
    classifier = delm.MLMOELMClassifier(
        (16, 24), max_iter=4, class_weight="balanced", random_state=0
    )
    unseen, truth = make_friedman1(20_000, 6, noise=0, random_state=1)
    found = classifier.fit(X, is_rare).predict(unseen)
    assert found[truth > Y[is_rare].min()].mean() > 0.85
    assert found.mean() < 0.05


def test_rows_without_weight_teach_nothing():
    spoilt = np.where(np.arange(4000) % 2, 1e3, Y)
    assert error(model().fit(X, spoilt, spoilt < 1e3)) < 1.3 * error(model().fit(X[::2], Y[::2]))


def test_a_warm_start_goes_on_from_the_saved_layers(tmp_path):
    first = model(start="minibatch", early_stopping=False, max_iter=1, warm_start=True).fit(X, Y)
    first.save(tmp_path / "model")
    objective = delm.load(tmp_path / "model").fit(X, Y).history_[0]["objective"]
    assert objective[0] == first.history_[0]["objective"][0]
    assert objective[1] < objective[0]


def test_the_three_terms_start_by_minibatches_too():
    settings = {"reconstruction_weight": 1e-2, "distance_weight": 1e-3, "max_iter": 1}
    quick, slow = (
        model(start=each, early_stopping=False, **settings).fit(X, Y).history_[0]["objective"][0]
        for each in ("minibatch", "random")
    )
    assert quick < slow


class Stop(BaseException):
    pass


@pytest.mark.parametrize("settings", [{}, {"distance_weight": 1e-3}], ids=["joint", "by layer"])
@pytest.mark.parametrize("stop_at", [3, 11, 18])
def test_it_resumes_bit_for_bit(tmp_path, monkeypatch, small_sample, settings, stop_at):
    settings = settings | {"start": "minibatch", "max_iter": 2}
    expected = model(**settings, checkpoint=tmp_path / "whole").fit(X, Y)
    offers = []

    def stopping(self, name, values):
        self.save(name, values)
        offers.append(name)
        if len(offers) == stop_at:
            raise Stop

    monkeypatch.setattr(checkpoints.Checkpoint, "offer", stopping)
    stopped = model(**settings, checkpoint=tmp_path / "stopped")
    with pytest.raises(Stop):
        stopped.fit(X, Y)
    np.testing.assert_array_equal(stopped.fit(X, Y).predict(TEST), expected.predict(TEST))


def test_a_cluster_gives_the_same_model(request, small_sample, tmp_path):
    stored, settings = in_zarr(tmp_path / "X", X, (500, 6)), {"dtype": "float64", "max_iter": 2}
    expected = model(**settings).fit(stored, Y).predict(TEST)
    request.getfixturevalue("client")
    assert_close(model(**settings).fit(stored, Y).predict(TEST), expected, 1e-4)


def test_a_table_of_classes_is_learned():
    rows, labels, _ = table(3000)
    classifier = delm.MLMOELMClassifier((16, 24), random_state=0).fit(rows[:2500], labels[:2500])
    assert classifier.start_ == "minibatch"
    unseen, truth, _ = table(10_000, seed=1)
    signal = np.tanh(unseen @ np.random.default_rng(0).standard_normal((6, 3)))
    assert classifier.score(unseen, truth) > np.mean(signal.argmax(axis=1) == truth) - 0.03


def test_joined_members_give_the_weighted_mean_of_their_scores(monkeypatch, tmp_path):
    import onnxruntime

    join, seen = stack.joined, []
    monkeypatch.setattr(stack, "joined", lambda *parts: seen.append(parts) or join(*parts))
    noisy = Y[:1500] + np.random.default_rng(0).normal(scale=8, size=1500)
    fitted = delm.MLMOELMRegressor(random_state=0).fit(X[:1500], noisy)
    ((networks, weights),) = seen
    rows = apply(fitted._network.hidden[0][:-1], TEST).astype("f4")
    scores = [apply(each.layers, rows) for each in networks]
    assert len(scores) > 1
    assert_close(
        apply(join(networks, weights).layers, rows), np.tensordot(weights, scores, 1), 1e-4
    )
    fitted.save(tmp_path / "model")
    delm.load(tmp_path / "model").to_onnx(tmp_path / "model.onnx")
    (served,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": TEST})
    assert_close(served, fitted.predict(TEST), 1e-6)


def test_sizes_that_are_given_are_the_sizes():
    fitted = model(hidden_layer_sizes=(7, 5, 300)).fit(X, Y)
    assert [fitted.transform(X[:1], layer=i).shape[1] for i in range(3)] == [7, 5, 300]


def test_few_rows_of_many_columns():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(1300, 600))
    y = rows[:, :4].sum(axis=1) + rng.normal(size=1300)
    fits = [delm.MLMOELMRegressor(random_state=seed).fit(rows[:300], y[:300]) for seed in range(4)]
    assert np.mean([fitted.score(rows[300:], y[300:]) for fitted in fits]) > 0.6


def test_many_classes():
    rows, labels = make_blobs(4000, 40, centers=80, cluster_std=4, random_state=0)
    fitted = delm.MLMOELMClassifier(random_state=0).fit(rows[:3000], labels[:3000])
    assert fitted.score(rows[3000:], labels[3000:]) > 0.97


def test_a_noisy_fit_makes_two_passes_and_stops_early(passes, small_sample):
    noisy = Y + np.random.default_rng(0).normal(scale=8, size=len(Y))
    delm.MLMOELMRegressor(random_state=0).fit(X, noisy)
    whole = [name for name, n_rows in passes if n_rows == len(X)]
    assert whole == ["survey", "cache"]
    assert sum(n_rows for name, n_rows in passes if name == "stepping") < 100 * len(X)


@pytest.mark.parametrize("n_rows", [10**5, 10**7, 10**9])
def test_longer_runs_grow_until_they_see_every_row(n_rows):
    runs = plans.Ladder(n_rows, 10, 1, None, 100).plans(is_pixels=False, stops_early=True)
    assert n_rows * 0.99 < runs[-1].n_rows < 41 * n_rows
    for shorter, longer in pairwise(runs):
        assert longer.n_rows > 1.9 * shorter.n_rows
        assert longer.widths[0] >= shorter.widths[0]
        assert longer.n_replicas >= shorter.n_replicas
    assert runs[-1].n_replicas >= n_rows / 2e7


def test_members_of_different_depths_join():
    rng, dtype = np.random.default_rng(0), np.dtype(float)
    networks = []
    for widths in [(6, 5, 7, 1), (6, 4, 3, 8, 1)]:
        *hidden, head = dense_stack(rng, widths, "relu", 1, dtype)
        head.weights[:] = rng.normal(size=head.shape)
        networks.append(Perceptron((*hidden, head), SquaredError()))
    expected = 0.3 * apply(networks[0].layers, X) + 0.7 * apply(networks[1].layers, X)
    assert_close(apply(joining.joined(networks, [0.3, 0.7]).layers, X), expected, 1e-12)


def test_a_deeper_network_reports_saves_and_goes_on(tmp_path):
    fitted = delm.MLMOELMRegressor(max_iter=10, warm_start=True, random_state=0).fit(TEST, TRUTH)
    assert len(fitted.history_) == len(fitted._network.widths) == 3
    fitted.save(tmp_path / "model")
    assert delm.load(tmp_path / "model").fit(TEST, TRUTH).score(X, Y) > 0.98


def test_the_automatic_width_does_not_depend_on_the_targets():
    noise = np.random.default_rng(0).normal(size=1000)
    for y in (Y[:1000], Y[:1000] + 8 * noise):
        assert delm.MLMOELMRegressor().fit(X[:1000], y).transform(X[:1]).shape == (1, 320)


def test_long_data_sorted_by_class_is_learned_as_well_as_mixed(monkeypatch):
    # With parts so small, these rows stand for some gigabytes.
    monkeypatch.setattr(shuffling, "_PART_BYTES", 2**14)
    monkeypatch.setattr(shuffling, "_MIXED_BYTES", 2**18)
    rows, labels = make_blobs(22_000, 20, centers=100, cluster_std=5, random_state=0)
    rows, found = rows.astype("f4"), {}
    orders = {"mixed": np.arange(20_000), "sorted": np.argsort(labels[:20_000], kind="stable")}
    for name, order in orders.items():
        model = delm.MLMOELMClassifier((32, 32), max_iter=8, random_state=0)
        model.fit(rows[order], labels[order])
        found[name] = (
            min(model.history_[0]["minibatch_validation"]),
            1 - model.score(rows[20_000:], labels[20_000:]),
        )
    assert found["sorted"][0] < 1.3 * found["mixed"][0], found
    assert found["sorted"][1] < 1.3 * found["mixed"][1] + 0.005, found


def test_rare_flags_with_a_large_effect_are_learned():
    rng, n_rows, n_flags = np.random.default_rng(0), 40_000, 8
    rows = np.c_[rng.normal(size=(n_rows, 3)), np.zeros((n_rows, n_flags))]
    for j in range(n_flags):
        rows[rng.choice(n_rows, 25, replace=False), 3 + j] = 1
    y = rows[:, :3].sum(axis=1) + 10 * rows[:, 3:].sum(axis=1) + rng.normal(0, 0.5, n_rows)
    model = delm.MLMOELMRegressor(random_state=0).fit(rows, y)
    probes = np.c_[np.zeros((n_flags + 1, 3)), np.eye(n_flags + 1, n_flags, -1)]
    predicted = model.predict(probes)
    effects = predicted[1:] - predicted[0]
    assert effects.min() > 7, effects.round(1)  # a linear model finds 10 ± 0.1


def test_long_data_of_which_few_rows_have_weight():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1_000_000, 3)).astype("f4")
    y, weights = rows.sum(axis=1), np.zeros(len(rows))
    weights[::6500] = 1  # 154 rows
    model = delm.MLMOELMRegressor(max_iter=4, random_state=0).fit(rows, y, sample_weight=weights)
    assert model.score(rows[1:2000], y[1:2000]) > 0.9
