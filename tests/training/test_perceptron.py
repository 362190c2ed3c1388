"""The network, its losses and its optimisers, against finite differences and textbooks."""

import array_api_strict
import numpy as np
import pytest
from helpers import assert_close, table
from scipy.optimize import approx_fprime
from sklearn import metrics

from delm import losses
from delm.layers import Bins, Convolution, Dense, Lookup
from delm.maths.convolution_block import ConvolutionBlock
from delm.maths.devices import HOST, device_of
from delm.maths.images import Layout
from delm.training.optimisers import Adam, ColumnShrinkage, first_state, orthogonalised
from delm.training.perceptron import Perceptron, dense_stack

X, LABELS, _ = table(40)
ONE_HOT, AMOUNTS = np.eye(3)[LABELS], np.exp(X[:, :1])
SHARES, FLOAT64 = np.arange(40) / 780, np.dtype(float)
LOSSES = [
    (losses.SquaredError(), ONE_HOT),
    (losses.Huber(1.1), X[:, :3]),
    (losses.Quantile(0.8, 0.3), X[:, :1]),
    (losses.Poisson(), AMOUNTS.round()),
    (losses.Tweedie(1.3), AMOUNTS.round()),
    (losses.Gamma(), AMOUNTS),
    (losses.LogLoss(), ONE_HOT),
    (losses.BinaryLogLoss(), ONE_HOT),
]
BINS = Bins(np.array([-1, 0, 0.2, 1.5, -0.5, 0.5]), 6, (4, 1), (4, 2))


def dense(widths, activation):
    return dense_stack(np.random.default_rng(0), widths, activation, 1, FLOAT64)


def lookup(n_units=5):
    rng = np.random.default_rng(0)
    weights, bias, rises = (rng.normal(size=s) for s in ((6, n_units), n_units, (6, n_units)))
    return Lookup(weights, bias, "tanh", rises, rng.random(6), 0.3, BINS.counts)


def check_gradient(network, *batch):
    x = np.random.default_rng(1).standard_normal(network.size) / 2
    network.differentiator(x, gradient := np.empty_like(x))(*batch)
    expected = approx_fprime(x, lambda x: network.differentiator(x, np.empty_like(x))(*batch))
    assert_close(gradient, expected, 1e-5)


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu", "sine", "rbf"])
@pytest.mark.parametrize(("loss", "T"), LOSSES)
def test_back_propagation_is_the_gradient(activation, loss, T):
    check_gradient(Perceptron(dense((6, 5, 4, T.shape[1]), activation), loss), X, T, SHARES)


@pytest.mark.parametrize("dropout", [None, 2.0 * (X[:, :5] > 0)], ids=["whole", "dropout"])
def test_back_propagation_through_a_lookup_is_the_gradient(dropout):
    network = Perceptron((lookup(), *dense((5, 4, 3), "tanh")), losses.LogLoss(), dropout=dropout)
    check_gradient(network, BINS(X), ONE_HOT, SHARES)


@pytest.mark.parametrize(("g", "size", "is_first"), [("tanh", 3, False), ("relu", 2, True)])
def test_back_propagation_through_convolutions_is_the_gradient(g, size, is_first):
    lower = ConvolutionBlock(Layout(9, 8, 2, is_first), 3, 3)
    stages, images = (
        (lower, ConvolutionBlock(lower.output, 2, size)),
        np.random.default_rng(0).random((5, 144)),
    )
    images[0] = 0.5  # a flat one, in whose blocks all values tie
    layers = [Convolution.from_block(stage, np.zeros(stage.shape), g) for stage in stages]
    network = Perceptron((*layers, *dense((stages[1].output.size, 4, 3), g)), losses.LogLoss())
    check_gradient(network, images, ONE_HOT[:5], np.full(5, 0.2))


@pytest.mark.parametrize("feedback", ["plain", "direct"])
def test_errors_travel_through_the_fixed_weights(feedback):
    rng, errors = np.random.default_rng(0), []
    fixed = rng.normal(size=(4 if feedback == "plain" else 3, 5)), rng.normal(size=(3, 4))
    network = Perceptron(dense((6, 5, 4, 3), "tanh"), losses.SquaredError(), feedback, fixed)
    network.backpropagate(X, ONE_HOT, SHARES, network.at(np.empty(network.size)), errors)
    top, upper, lower = errors
    second = network.layers[1](first := network.layers[0](X))
    assert_close(upper, top @ fixed[1] * (1 - second**2))
    assert_close(lower, (upper if feedback == "plain" else top) @ fixed[0] * (1 - first**2))


def test_a_lookup_is_a_dense_layer_on_ramps_on_any_device():
    layer, knots = lookup(), np.split(BINS.knots, [4])
    positions = [np.interp(X[:, j], k, range(len(k))) for j, k in zip((4, 1), knots, strict=True)]
    assert_close(BINS(X), np.c_[X, *positions])
    ramps = np.c_[positions[0][:, None] - np.arange(4), positions[1][:, None] - np.arange(2)]
    ramps = 0.3 * (ramps.clip(0, 1) - layer.centres)
    expected = np.tanh(X @ layer.weights + ramps @ layer.rises + layer.bias)
    assert_close(layer(BINS(X)), expected)
    assert_close(layer.select_units(np.array([3, 0]))(BINS(X)), expected[:, [3, 0]])
    device = device_of(array_api_strict.zeros(1))
    assert_close(HOST.put(device.put(layer)(device.put(BINS(X)))), expected)


def test_a_lookup_stays_within_its_table():
    rows = np.c_[np.zeros((3, 6)), [np.nan, 1e30, -1e30], np.zeros(3)]
    assert lookup()(rows).shape == (3, 5)
    with pytest.raises(ValueError, match="do not agree"):
        Lookup.restored(lookup().stored() | {"counts": (4, 900)})
    with pytest.raises(ValueError, match="does not have"):
        Bins.restored(BINS.stored() | {"columns": (4, 6)})


def test_the_losses_are_scikit_learns():
    scores, y = X[:, 1:2], AMOUNTS[:, 0]
    for power in (1, 1.3, 2):
        expected = metrics.mean_tweedie_deviance(y, np.exp(scores[:, 0]), power=power)
        assert_close(2 * losses.Tweedie(power).values(scores, AMOUNTS).mean(), expected)
    expected = metrics.mean_pinball_loss(y, scores[:, 0], alpha=0.8)
    assert_close(losses.Quantile(0.8, 0).values(scores, AMOUNTS).mean(), expected)
    expected = metrics.log_loss(LABELS, losses.LogLoss().predictions(X[:, :3]))
    assert_close(losses.LogLoss().values(X[:, :3], ONE_HOT).mean(), expected)


@pytest.mark.parametrize(("loss", "T"), LOSSES)
def test_the_curvature_is_no_less_than_the_second_derivative(loss, T):
    scores, direction = X[:, -T.shape[1] :], np.eye(T.shape[1])[0]
    up, down = (loss.gradient(scores + h * direction, T) for h in (1e-6, -1e-6))
    assert np.all(loss.curvature(scores, T) >= (up - down)[:, 0] / 2e-6 - 1e-6)


@pytest.mark.parametrize("device", [HOST, device_of(array_api_strict.zeros(1))], ids=str)
def test_adam_is_the_textbooks(device):
    state, x, mean, square = device.put(first_state(Adam(0.1), np.zeros(6))), 0, 0, 0
    for t, g in enumerate(X[:20], 1):
        Adam(0.1).step(state, device.put(g.copy()), t)
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
        x -= 0.1 * mean / (1 - 0.9**t) / np.sqrt(square / (1 - 0.999**t))
    assert_close(HOST.put(state)[0], x, 1e-6)


@pytest.mark.parametrize("matrix", [X, X.T], ids=["tall", "wide"])
def test_orthogonalising_evens_the_singular_values_and_keeps_the_vectors(matrix):
    U, _, V = np.linalg.svd(matrix, full_matrices=False)
    middle = U.T @ orthogonalised(matrix) @ V.T
    assert_close(middle, np.diag(np.diag(middle)))
    assert np.all(abs(np.diag(middle) - 1) < 0.35)


def test_shrinkage_takes_the_same_length_from_every_column():
    weights = np.array([[3.0, 4], [0.6, 0.8], [6, 8]])
    layer, parameters = Dense(weights, np.zeros(2), "relu"), np.r_[weights.ravel(), 1, 1]
    ColumnShrinkage(layer, np.ones(3), (), 1).apply(parameters, 1e-4)
    taken = np.linalg.norm(weights - parameters[:6].reshape(3, 2), axis=1)
    assert_close(taken, np.full(3, 1e-4 * 16 / 3), 1e-3)
    assert list(parameters[6:]) == [1, 1]
