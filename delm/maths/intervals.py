"""Prediction intervals whose width varies by row: normalised split conformal prediction.

A row's *spread* is an estimate of the size of its error. Each held-out error is divided by its
row's spread. The bounds for a new row are its prediction plus two quantiles of those ratios times
its spread. A poor estimate of the spread makes the intervals wider, but does not spoil their
coverage.
"""

from dataclasses import dataclass

import numpy as np

from delm.maths.calibration import Calibration, effective_sample_size
from delm.maths.quantiles import weighted_quantiles

_N_QUANTILES = 1000
_N_FOLDS, _JITTER = 5, 0.1
# The spread is this quantile of the absolute errors, in bins of the prediction.
_LEVEL, _ROWS_PER_BIN, _MOST_BINS = 0.8, 150, 12
_MOST_TARGETS, _MOST_UNITS, _ROWS_PER_UNIT, _MOST_VALUES = 32, 128, 15, 2**22
# The range of the factor by which hidden units may scale the spread, and the share of the ratios'
# variance that they must explain to be used at all.
_FACTORS, _LEAST_EXPLAINED = (0.25, 4.0), 0.02


def interval_units(n_units: int, n_rows: int) -> np.ndarray:
    """Return evenly spaced hidden units, as many as `n_rows` allow, to predict error size from."""
    count = min(n_units, _MOST_UNITS, n_rows // _ROWS_PER_UNIT, _MOST_VALUES // max(1, n_rows))
    return np.linspace(0, n_units - 1, count).astype(int)


@dataclass(frozen=True)
class Spread:
    """A model of error size: a curve in the prediction, times a linear function of hidden units.

    The curve has the values `scales` at the `knots`. Each array but `units` has a column for each
    target. `quantiles` are those of error / spread: signed if `zeros` is present, else absolute.
    `zeros` is the share of the targets that are exactly 0, at each knot.
    """

    knots: np.ndarray
    scales: np.ndarray
    units: np.ndarray
    weights: np.ndarray
    intercept: np.ndarray
    quantiles: np.ndarray
    zeros: np.ndarray | None = None

    def __post_init__(self) -> None:
        shapes = self.scales.shape, self.weights.shape, self.quantiles.shape[1:]
        m = self.intercept.shape
        if (
            shapes != (self.knots.shape, (*self.units.shape, *m), m)
            or self.knots.shape[1:] != m
            or (self.zeros is not None and self.zeros.shape != self.knots.shape)
        ):
            raise ValueError("the shapes of its intervals' spread do not agree")

    def at(self, predicted: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Interpolate `values`, which are given at the knots, at each prediction."""
        return np.transpose(list(map(np.interp, predicted.T, self.knots.T, values.T)))

    def bounds(self, predicted: np.ndarray, H: np.ndarray, ratios: np.ndarray) -> list[np.ndarray]:
        """Return the lower and upper bounds: the predictions plus `ratios` times the spread."""
        lower, upper = (ratio * self.scales for ratio in ratios)
        if self.zeros is not None and not self.units.size:  # keep the bounds monotone
            lower = np.minimum.accumulate((self.knots + lower)[::-1])[::-1] - self.knots
            upper = np.maximum.accumulate(self.knots + upper) - self.knots
        factors = (H @ self.weights + self.intercept).clip(*_FACTORS)
        return [predicted + self.at(predicted, each) * factors for each in (lower, upper)]

    def stored(self) -> dict[str, np.ndarray | None]:
        return dict(vars(self))


def interval_calibration(
    predicted: np.ndarray,
    actual: np.ndarray,
    weights: np.ndarray,
    units: np.ndarray,
    H: np.ndarray,
    groups: np.ndarray | None = None,
) -> Calibration:
    """Fit the widths of prediction intervals to the errors of held-out predictions.

    The width may vary from row to row, with the activations H of the hidden `units`. Rows that
    share one of the `groups` do not count as independent.
    """
    errors, signs = np.abs(predicted - actual), np.sign(actual - predicted)
    n_rows = effective_sample_size(weights)
    found: Calibration = {"values": _quantiles(errors, weights), "n_rows": n_rows}
    n_bins = min(int(n_rows / _ROWS_PER_BIN), _MOST_BINS)
    if n_bins < 2 or errors.shape[1] > _MOST_TARGETS or not errors.any(axis=0).all():
        return found
    # A leave-one-out prediction depends slightly on the row's own error. Among otherwise equal
    # rows, binning by prediction would then sort by error, so add noise to hide that dependence.
    noise = np.random.default_rng(0).standard_normal((len(errors), 1))
    predicted = predicted + _JITTER * np.median(errors, axis=0) * noise

    def curves(rows: np.ndarray) -> np.ndarray:
        pairs = zip(predicted[rows].T, errors[rows].T, strict=True)
        return np.transpose(
            [_spread_curve(*pair, weights[rows], n_bins) for pair in pairs], (1, 2, 0)
        )

    # Cross-fit, so that each error is divided by a spread that was estimated without it.
    folds, ratios = np.arange(len(errors)) % _N_FOLDS, errors.copy()
    for fold in range(_N_FOLDS):
        knots, scales = curves(folds != fold)
        spreads = map(np.interp, predicted[folds == fold].T, knots.T, scales.T)
        ratios[folds == fold] /= np.maximum(np.transpose(list(spreads)), 1e-300)
    knots, scales = curves(folds >= 0)
    coef, intercept, left_out = _fit_factors(H.astype(np.float64), ratios, weights)
    quantiles = _quantiles(signs * ratios / left_out.clip(*_FACTORS), weights)
    if groups is not None:
        found["n_independent"] = min(n_rows, _independent_rows(signs * ratios, weights, groups))
    zeros = np.transpose(
        [_zero_shares(*pair, n_bins) for pair in zip(predicted.T, actual.T, strict=True)]
    )
    found["spread"] = Spread(knots, scales, units, coef, intercept, quantiles, zeros).stored()
    return found


def _quantiles(
    sizes: np.ndarray, weights: np.ndarray, levels: np.ndarray | float | None = None
) -> np.ndarray:
    levels = np.arange(1, _N_QUANTILES + 1) / _N_QUANTILES if levels is None else levels
    columns = [
        weighted_quantiles(each, weights, levels) for each in sizes.reshape(len(sizes), -1).T
    ]
    return np.stack(columns, axis=-1).reshape(np.shape(levels) + sizes.shape[1:])


def _spread_curve(
    predicted: np.ndarray, errors: np.ndarray, weights: np.ndarray, n_bins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fit error size as a piecewise-linear function of the prediction. Return (knots, values)."""
    order = predicted.argsort(kind="stable")
    bins = np.array_split(order, n_bins)
    knots = np.array([np.median(predicted[rows]) for rows in bins])
    scales = np.array([_quantiles(errors[rows], weights[rows], _LEVEL) for rows in bins])
    logs = np.log(np.maximum(scales, 1e-3 * errors.mean() + 1e-300))
    # A log quantile has a sampling variance of about 1/n. Shrink that much towards the mean.
    noise = np.mean([1 / effective_sample_size(weights[rows]) for rows in bins])
    scales = np.exp(logs.mean() + (logs - logs.mean()) * (1 - noise / max(logs.var(), noise)))
    # If the spread grows towards an end, extrapolate it to the most extreme prediction.
    ends, beyond = predicted[order[[0, -1]]], []
    for end, last, inner in zip(ends, (0, -1), (1, -2), strict=True):
        reach = (end - knots[last]) / (knots[last] - knots[inner] or np.inf)
        beyond.append(scales[last] + max(0, scales[last] - scales[inner]) * min(reach, 8))
    return np.r_[ends[0], knots, ends[1]], np.r_[beyond[0], scales, beyond[1]]


def _independent_rows(errors: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> float:
    """Return the effective sample size, given that errors within a group are correlated."""
    shares = weights / weights.sum()
    centred = (errors - shares @ errors)[:, 0]
    by_group = np.bincount(np.unique(groups, return_inverse=True)[1], shares * centred)
    return float(max(1, shares @ centred**2 / max(by_group @ by_group, 1e-300)))


def _zero_shares(predicted: np.ndarray, actual: np.ndarray, n_bins: int) -> np.ndarray:
    """Return the share of zero targets at each knot, made non-increasing in the prediction."""
    is_zero = np.abs(actual) <= 1e-9 * np.abs(actual).max()
    bins = np.array_split(is_zero[predicted.argsort(kind="stable")], n_bins)
    shares = np.pad([each.mean() for each in bins], 1, "edge")
    return np.maximum.accumulate(shares[::-1])[::-1]


def _fit_factors(
    H: np.ndarray, ratios: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ridge-regress the error ratios on H. Return coef, intercept and leave-one-out predictions."""
    shares = weights / weights.sum()
    T = np.minimum(ratios, _quantiles(ratios, weights, 0.99))
    T /= np.maximum(shares @ T, 1e-300)
    mean, roots = shares @ H, np.sqrt(shares)[:, None]
    units = np.sqrt(shares @ np.square(H - mean))
    units[units <= 1e-6 * np.abs(mean)] = np.inf
    scaled = (H - mean) / units * roots
    values, vectors = np.linalg.eigh(scaled.T @ scaled)
    rotated = scaled @ vectors
    along, squares = rotated.T @ ((T - 1) * roots), rotated**2
    coef = np.zeros((H.shape[1], T.shape[1]))
    left_out = np.ones_like(T)
    lowest = (1 - _LEAST_EXPLAINED) * (shares @ np.square(T - 1))
    for alpha in 10.0 ** np.arange(1, -4, -0.5):
        inverse = 1 / (values + alpha)
        slack = np.maximum(1 - shares - squares @ inverse, 1e-9)[:, None]
        errors = (T - 1 - rotated @ (inverse[:, None] * along) / roots) / slack
        is_better = (loss := shares @ errors**2) < lowest
        solution = vectors @ (inverse[:, None] * along) / units[:, None]
        coef[:, is_better] = solution[:, is_better]
        left_out[:, is_better] = (T - errors)[:, is_better]
        lowest = np.minimum(lowest, loss)
    return coef, 1 - mean @ coef, left_out


@dataclass(frozen=True)
class Bounds:
    """A callable that maps rows of [predictions, activations of `units`] to interval bounds."""

    ratios: np.ndarray
    spread: Spread | None
    coverage: float
    lowest: float = -np.inf

    @classmethod
    def of(cls, calibration: Calibration, coverage: float, lowest: float) -> "Bounds":
        """Build the bounds for a `coverage`. Raise if too few rows were used to calibrate."""
        spread = Spread(**calibration["spread"]) if "spread" in calibration else None
        quantiles = spread.quantiles if spread else calibration["values"]
        n_rows = calibration["n_rows"]
        level = coverage * (n_rows + 1) / n_rows
        if level > 1 + 1e-9:
            raise ValueError(
                f"coverage={coverage} needs {coverage / (1 - coverage):,.0f} rows to calibrate on, "
                f"and this model had {n_rows:,.0f}. Ask for less, or call calibrate with more rows."
            )
        if spread is None or spread.zeros is None:
            size = quantiles[min(int(np.ceil(level * len(quantiles))), len(quantiles)) - 1]
            return cls(np.array([-size, size]), spread, coverage, lowest)
        n_rows = calibration.get("n_independent", n_rows)
        n_outside = max(0, int((1 - (1 + coverage) / 2 * (n_rows + 1) / n_rows) * len(quantiles)))
        return cls(quantiles[[max(0, n_outside - 1), -1 - n_outside]], spread, coverage, lowest)

    @property
    def units(self) -> np.ndarray:
        return self.spread.units if self.spread else np.empty(0, int)

    def __call__(self, outputs: np.ndarray) -> np.ndarray:
        predicted, H = np.split(outputs, [self.ratios.shape[1]], axis=1)
        if (spread := self.spread) is None:
            lower, upper = predicted + self.ratios[:, None]
        else:
            lower, upper = spread.bounds(predicted, H, self.ratios)
        if spread and spread.zeros is not None:
            # Where 0 is likelier than the lower tail, a bound just above it would miss all that.
            has_zeros = spread.at(predicted, spread.zeros) > (1 - self.coverage) / 2
            lower = np.where(has_zeros, np.minimum(lower, 0), lower)
        return np.maximum(np.stack([lower, upper], axis=1), self.lowest)
