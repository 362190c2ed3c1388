import numpy as np
import pytest
import scipy.optimize
import scipy.special
from helpers import assert_close, table
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

from delm.layers import Dense, Radial
from delm.maths import symmetric
from delm.maths.alpha import alpha_by_gcv, alpha_by_validation
from delm.maths.hashing import row_keys
from delm.maths.lbfgs import LBFGS, Point
from delm.maths.moments import ColumnStatistics, Moments
from delm.maths.ridge import DirectSystem, DualSystem
from delm.maths.symmetric import Cholesky, Symmetric
from delm.maths.weights import orthonormal

FLOAT64 = np.dtype(float)


def direct(H, T, weights=None):
    moments = Moments(H.shape[1], T.shape[1])
    moments.add(H.copy(), T, weights)
    return DirectSystem(moments, FLOAT64)


def dual(H, T, weights=None):
    return DualSystem(H, T, np.ones(len(H)) if weights is None else weights)


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("sigmoid", scipy.special.expit),
        ("tanh", np.tanh),
        ("relu", lambda z: np.where(z > 0, z, 0)),
        ("sine", np.sin),
        ("rbf", lambda z: np.exp(-z * z)),
        ("identity", lambda z: z),
    ],
)
def test_activations(name, oracle):
    X = np.array([[-1e4, -3, -0.1, 0, 0.5, 2, 1e4]]).T
    layer = Dense(np.ones((1, 1)), np.array([0.25]), name)
    np.testing.assert_allclose(layer(X), oracle(X + 0.25), atol=1e-15)


def test_radial_units_depend_on_distance():
    rng = np.random.default_rng(0)
    X, centres, gamma = rng.normal(size=(9, 4)), rng.normal(size=(4, 5)), rng.uniform(size=5)
    assert_close(Radial(centres, gamma)(X), np.exp(-gamma * cdist(X, centres.T, "sqeuclidean")))


@pytest.mark.parametrize("shape", [(9, 4), (4, 9), (5, 5)])
def test_orthonormal_weights(shape):
    A = orthonormal(np.random.default_rng(0), *shape)
    assert A.shape == shape
    assert_close(np.linalg.svd(A, compute_uv=False), np.ones(min(shape)))


@given(size=st.integers(1, 40), panel=st.integers(1, 17), tile=st.integers(1, 17))
def test_tiled_products_and_cholesky(monkeypatch, size, panel, tile):
    monkeypatch.setattr(symmetric, "PANEL_ROWS", 2 * panel)
    monkeypatch.setattr(symmetric, "CHOLESKY_TILE", tile)
    H = np.random.default_rng(size).standard_normal((25, size))
    matrix = Symmetric(size)
    matrix.add_product(H)
    assert_close(np.tril(matrix.lower()), np.tril(H.T @ H))
    assert_close(matrix @ H.T, H.T @ H @ H.T)
    assert_close(Cholesky(matrix, 2).solve(H.T), np.linalg.solve(H.T @ H + 2 * np.eye(size), H.T))


@given(cuts=st.lists(st.integers(0, 60), min_size=2, max_size=6), split=st.integers(0, 6))
def test_moments_merge_whatever_the_cuts(cuts, split):
    H, _, T = table(60)
    H, weights = np.sort(H, axis=0) + 1e4, np.random.default_rng(0).uniform(0.1, 3, 60)
    halves, columns = [Moments(6, 2), Moments(6, 2)], ColumnStatistics(6)
    for i, rows in enumerate(np.split(np.arange(60), sorted(cuts))):
        halves[i >= split].add(H[rows], T[rows], weights[rows])
        if len(rows):
            columns.add(H[rows], weights[rows])
    moments = halves[0]
    moments.merge(halves[1])

    scatter = np.cov(np.hstack([H, T]).T, aweights=weights, ddof=0) * weights.sum()
    assert_close(moments.hh @ np.eye(6), scatter[:6, :6])
    assert_close(moments.ht, scatter[:6, 6:])
    assert_close(moments.tt, scatter.diagonal()[6:])
    assert_close(moments.h_mean, np.average(H, axis=0, weights=weights), 1e-14)
    assert_close(columns.variance, scatter.diagonal()[:6] / weights.sum())
    moments.uncentre()
    assert_close(moments.ht, (H.T * weights) @ T)


@pytest.mark.parametrize("system", [direct, dual])
@pytest.mark.parametrize("n_rows", [8, 80])
def test_ridge_and_pseudoinverse(system, n_rows):
    H, _, T = table(n_rows, 12)
    H[:, 3] = H[:, 4]
    weights = np.linspace(0.5, 2, n_rows)
    expected = Ridge(0.7).fit(H, T, weights)
    equations = system(H, T, weights)
    assert_close(coef := equations.solve(0.7), expected.coef_.T)
    assert_close(equations.intercept(coef), expected.intercept_)
    assert_close(system(H, T).solve(0), np.linalg.pinv(H - H.mean(0), 1e-10) @ (T - T.mean(0)))


@pytest.mark.parametrize("system", [direct, dual])
def test_gcv_finds_the_minimum_of_the_hat_matrix_formula(system):
    H, _, T = table(50, 30)
    centred = H - H.mean(0)

    def gcv(alpha):
        hat = (
            centred @ np.linalg.solve(centred.T @ centred + alpha * np.eye(30), centred.T) + 1 / 50
        )
        return np.square(T - hat @ T).sum() / (50 - hat.trace()) ** 2

    assert gcv(alpha_by_gcv(system(H, T), 50).best) < 1.005 * min(map(gcv, np.logspace(-3, 5, 200)))


@pytest.mark.parametrize("noise", [1e-3, 0.3, 10])
def test_the_search_on_wide_systems_finds_the_best_alpha(noise):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((3000, 3))
    H = np.tanh(X @ rng.standard_normal((3, 1100)) + rng.standard_normal(1100))
    T = np.sin(X[:, :2] * X[:, 1:]) + noise * rng.standard_normal((3000, 2))
    system = direct(H[:2000], T[:2000])
    assert not system.prefers_full_spectrum

    def errors(coefs, intercepts):
        return np.square(H[2000:] @ coefs + intercepts[:, None] - T[2000:]).sum(axis=(1, 2))

    spectrum = system.spectrum()
    alphas = [
        alpha_by_validation([system], lambda readouts: errors(*readouts[0])).best,
        *np.logspace(-7, 6, 27),
    ]
    coefs = np.stack([spectrum.solve(alpha) for alpha in alphas])
    exact = errors(coefs, system.intercept(coefs))
    assert exact[0] < 1.03 * exact.min()


def test_a_well_conditioned_search_factorises_once_and_is_exact(monkeypatch):
    rng = np.random.default_rng(0)
    H = rng.standard_normal((6000, 700)) * np.logspace(0, 1, 700)
    T = H @ rng.standard_normal((700, 2)) + rng.standard_normal((6000, 2))
    system, shifts, factor = direct(H[:5000], T[:5000]), [], Symmetric.factor
    monkeypatch.setattr(Symmetric, "factor", lambda A, s: shifts.append(s) or factor(A, s))

    def errors(coefs, intercepts):
        return np.square(H[5000:] @ coefs + intercepts[:, None] - T[5000:]).sum(axis=(1, 2))

    curve = alpha_by_validation([system], lambda readouts: errors(*readouts[0]))
    assert len(shifts) == 1
    assert curve.best < shifts[0] / 30  # below the window that one factor usually serves
    coefs = np.stack([system.spectrum().solve(alpha) for alpha in curve.values])
    np.testing.assert_allclose(curve.errors, errors(coefs, system.intercept(coefs)), rtol=1e-3)


def logistic_problem():
    X, labels, _ = table(200, 20, 2)
    margins = X * np.logspace(-1, 1, 20) * (2 * labels - 1)[:, None]
    return lambda w: (
        np.logaddexp(0, -margins @ w).sum() + w @ w,
        -margins.T @ scipy.special.expit(-margins @ w) + 2 * w,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
@pytest.mark.parametrize(
    "function",
    [lambda x: (1 + scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)), logistic_problem()],
    ids=["rosenbrock", "logistic"],
)
def test_lbfgs_reaches_scipys_minima_as_quickly(function, dtype, tolerance):
    options = {"ftol": 1e-15, "gtol": 1e-12}
    best = scipy.optimize.minimize(
        function, np.zeros(20), jac=True, method="L-BFGS-B", options=options
    )
    losses = []

    def evaluate(x):
        assert x.dtype == dtype
        loss, gradient = function(x.astype(float))
        losses.append(loss)
        return Point(x, float(loss), gradient.astype(dtype))

    optimiser, point = LBFGS(), evaluate(np.zeros(20, dtype))
    while (lower := optimiser.step(evaluate, point)) is not None:
        point = lower
    assert point.loss == pytest.approx(best.fun, rel=tolerance)
    assert len(losses) < 1.5 * best.nfev


def test_keys_depend_on_values_alone_and_are_uniform():
    bits = (np.arange(2**14)[:, None] >> np.arange(14)) & 1
    keys = row_keys(bits.astype(np.uint8))
    assert len(np.unique(keys)) == len(keys)
    assert np.mean(keys < 2**64 / 10) == pytest.approx(0.1, abs=0.01)
    np.testing.assert_array_equal(row_keys(np.where(bits, 1, -0.0).astype("f4")[::-1]), keys[::-1])
