"""Reservoirs that store temporal patterns, and regenerate each under the control of a conceptor.

Loading refits the recurrent weights so that they simulate the input. Recall then runs without any.
"""

import copy
from dataclasses import field, replace
from numbers import Integral
from operator import itemgetter
from typing import Any, Self, cast

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.utils.validation import check_is_fitted

from delm.compat import StrOptions
from delm.conceptors.algebra import Conceptor, adapt_feature_conceptor, feature_conceptor
from delm.conceptors.reservoirs import WithReservoir
from delm.data.batch import Batch
from delm.data.sequences import as_padded
from delm.estimators.parameters import (
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    estimator,
    parameter,
    with_parameters,
)
from delm.input_types import Data, Json
from delm.layers import Recurrent
from delm.maths.moments import Moments
from delm.maths.ridge import DirectSystem

_NOISE_STEPS = 2000
_SHRINKING_ALPHA = 0.01
_FIXED_POINT_ROUNDS = 8
_MOST_REHEARSALS = 40
# Each rehearsal runs without input from so many random states, for so many steps. The last steps
# become training rows, with this weight.
_STARTS, _FREE_STEPS, _LAST_STEPS, _STRAY_WEIGHT = 24, 60, 40, 0.02
# A run has found its pattern if its RMS error is within this share of the standard deviation.
_NEAR = 0.02


def _ridge(inputs: list[np.ndarray], targets: list[np.ndarray], alpha: float) -> np.ndarray:
    """Solve one ridge regression, without an intercept, on several arrays of inputs and targets."""
    moments = Moments(inputs[0].shape[1], targets[0].shape[1])
    for H, T in zip(inputs, targets, strict=True):
        moments.add(H.astype(np.float64), T)
    return _solve_without_intercept(moments, alpha)


def _solve_without_intercept(moments: Moments, alpha: float) -> np.ndarray:
    moments.uncentre()
    return DirectSystem(moments, np.dtype(np.float64)).solve(alpha)


@with_parameters
class _Memory(WithReservoir):
    weight_scale: float | str = parameter(POSITIVE, default=1.5)
    standardize: bool = parameter("boolean", default=False)
    washout: int = parameter(COUNT, default=100)

    loaded_weights_: np.ndarray = field(init=False)
    output_weights_: np.ndarray = field(init=False)

    def _load(self, layer: Recurrent, patterns: list[np.ndarray]) -> Json:
        """Store the scaled patterns in the reservoir, and return the fitted attributes."""
        raise NotImplementedError

    def _recalled_states(self, shares: np.ndarray) -> np.ndarray:
        """Run without input and return the states. Row t of `shares` mixes step t's conceptors."""
        raise NotImplementedError

    def fit(self, X: Data, y: Data | None = None) -> Self:
        """Store the patterns in the reservoir. They are read into memory.

        Parameters
        ----------
        X : list of arrays of shape (n_steps,) or (n_steps, n_channels)
            Each must be longer than the washout.
        y : ignored

        Returns
        -------
        self
        """
        padded = np.asarray(as_padded(X), np.float64)
        patterns = [row[~np.isnan(row[:, 0])] for row in padded]
        if self.leak_rate != 1 or min(map(len, patterns)) <= self.washout + 1:
            raise ValueError(
                f"Loading needs leak_rate=1, and patterns longer than washout={self.washout}."
            )
        # Loading is sensitive to rounding, so the reservoir is float64 whatever the dtype.
        model = copy.copy(self)._fit(Batch(padded))
        fitted, layer = model._fitted, model._recurrent.in_float64()
        fitted.network = replace(fitted.network, hidden=[(layer,)])
        fitted.attributes |= model._load(
            layer, [(p - layer.shift) * layer.factor for p in patterns]
        )
        return self._set_fitted(fitted)

    def recall(self, pattern: Any, n_steps: int = 100) -> np.ndarray:
        """Regenerate a stored pattern, or a blend of several, by running without input.

        Parameters
        ----------
        pattern : int, or array of shape (n_patterns,) or (n_steps, n_patterns)
            The index of a pattern, or the weights with which to mix the patterns' conceptors, which
            morphs between them. Weights may vary by step, and may lie outside 0 to 1.
        n_steps : int, default=100
            The number of steps to return, after a washout. It is ignored if `pattern` is 2-D.

        Returns
        -------
        output : ndarray of shape (n_steps, n_channels)
            Its phase is arbitrary.
        """
        check_is_fitted(self)
        n_patterns = len(cast(Any, self).conceptors_)
        is_index = isinstance(pattern, Integral) and 0 <= int(pattern) < n_patterns
        shares = np.eye(n_patterns)[pattern] if is_index else np.asarray(pattern, float)
        if shares.ndim not in (1, 2) or shares.shape[-1] != n_patterns:
            raise ValueError(f"pattern must be an index below {n_patterns}, or that many shares.")
        shares = np.tile(shares, (n_steps, 1)) if shares.ndim == 1 else shares
        states = self._recalled_states(np.vstack([shares[:1].repeat(self.washout, axis=0), shares]))
        layer = self._recurrent
        return states[self.washout :] @ self.output_weights_ / layer.factor + layer.shift

    def _first_state(self, size: int) -> np.ndarray:
        return 0.5 * np.random.default_rng([self._network.seed, 1]).standard_normal(size)


@estimator
class PatternMemory(_Memory):
    """A reservoir that stores several temporal patterns, and can regenerate or blend them.

    `fit` drives the reservoir with each pattern, computes the conceptor of its states, and refits
    the recurrent weights W to simulate the input. `recall` then runs x ← C·tanh(Wx + b) without
    input, where C is a pattern's conceptor or a mixture of several.

    Examples
    --------
    >>> import numpy as np
    >>> from delm.conceptors import PatternMemory
    >>> waves = [np.sin(2 * np.pi * np.arange(1000) / period) for period in (8.83, 9.83)]
    >>> memory = PatternMemory(random_state=0).fit(waves)
    >>> memory.recall(0, n_steps=50).shape, memory.recall([0.5, 0.5]).shape
    ((50, 1), (100, 1))
    """

    spectral_radius: float = parameter(NOT_NEGATIVE, default=1.5)
    density: float = parameter(*WithReservoir._parameter_constraints["density"], default=0.1)
    aperture: float = parameter(POSITIVE, default=10.0)
    loading_alpha: float = parameter(NOT_NEGATIVE, default=1e-4)
    alpha: float = parameter(NOT_NEGATIVE, default=1e-2)

    correlations_: np.ndarray = field(init=False)

    @property
    def conceptors_(self) -> list[Conceptor]:
        return [Conceptor.from_correlation(R, self.aperture) for R in self.correlations_]

    def _load(self, layer: Recurrent, patterns: list[np.ndarray]) -> Json:
        runs = self.transform([pattern / layer.factor + layer.shift for pattern in patterns])
        before = [x[self.washout : -1] for x in runs]
        after = [x[self.washout + 1 :] for x in runs]
        inputs = [pattern[self.washout + 1 :] for pattern in patterns]
        drives = [
            x @ layer.weights + p @ layer.input_weights for x, p in zip(before, inputs, strict=True)
        ]
        return {
            "loaded_weights_": _ridge(before, drives, self.loading_alpha),
            "output_weights_": _ridge(after, inputs, self.alpha),
            "correlations_": np.array([x.T @ x / len(x) for x in after]),
        }

    def _recalled_states(self, shares: np.ndarray) -> np.ndarray:
        conceptors = np.array(self.conceptors_)
        bias = self._recurrent.bias
        states = [self._first_state(len(bias))]
        for mixture in shares:
            states.append(
                mixture @ (conceptors @ np.tanh(states[-1] @ self.loaded_weights_ + bias))
            )
        return np.array(states[1:])


@estimator
class RandomFeatureMemory(_Memory):
    """A recurrent network that stores several signals, and replays one when given its conceptor.

    Here a conceptor c is a vector that weights random features z of the network's state r. For an
    input p, the network runs r ← tanh(Gz + W_in·p + b) and z ← c ⊙ Fᵀr, where F and G are random.
    In `recall`, a learned linear function of z replaces the input.
    """

    n_features: int = parameter(COUNT, default=500)
    spectral_radius: float = parameter(NOT_NEGATIVE, default=1.4)
    weight_scale: float | str = parameter(POSITIVE, default=1.2)
    aperture: float = parameter(POSITIVE, default=8.0)
    adaptation: str = parameter(StrOptions({"online", "fixed-point"}), default="online")
    learning_rate: float = parameter(POSITIVE, default=0.5)
    loading_alpha: float = parameter(NOT_NEGATIVE, default=1e-3)
    alpha: float = parameter(NOT_NEGATIVE, default=1.0)

    conceptors_: np.ndarray = field(init=False)
    projection_: np.ndarray = field(init=False)

    def _ignored_parameters(self) -> dict[str, str]:
        adapts = self.adaptation == "online"
        return super()._ignored_parameters() | (
            {} if adapts else {"learning_rate": "to adaptation='online'"}
        )

    def _load(self, layer: Recurrent, patterns: list[np.ndarray]) -> Json:
        rng = np.random.default_rng([self._network.seed, 2])
        F = rng.standard_normal((self.n_hidden, self.n_features))
        G = rng.standard_normal((self.n_features, self.n_hidden))
        scale = np.sqrt(self.spectral_radius / np.abs(np.linalg.eigvals(F @ G)).max())
        F, G, ones = scale * F, scale * G, np.ones(self.n_features)

        def drive(
            pattern: np.ndarray, c: np.ndarray, adapts: bool = False
        ) -> tuple[np.ndarray, ...]:
            """Run on a pattern. Return r and z at each step after the washout, and the last c."""
            z, steps = np.zeros(len(c)), []
            for t, push in enumerate(pattern @ layer.input_weights + layer.bias):
                r = np.tanh(z @ G + push)
                z = c * (r @ F)
                steps.append((r, z))
                if adapts and t >= self.washout:
                    c = adapt_feature_conceptor(c, z, self.aperture, self.learning_rate)
            return *map(np.array, zip(*steps[self.washout :], strict=True)), c

        # Regularise G: find a matrix of small norm that acts as G does on typical features.
        noise = rng.uniform(-1, 1, (self.washout + _NOISE_STEPS, len(layer.shift)))
        features = drive(noise, ones)[1]
        G = _ridge([features], [features @ G], _SHRINKING_ALPHA)

        conceptors = []
        for pattern in patterns:
            c = drive(pattern, ones, adapts=True)[2] if self.adaptation == "online" else ones
            for _ in range(_FIXED_POINT_ROUNDS * (self.adaptation != "online")):
                c = feature_conceptor(drive(pattern, c)[1], self.aperture)
            conceptors.append(c)
        runs = list(map(drive, patterns, conceptors))
        inputs = [pattern[self.washout :] for pattern in patterns]
        D = self._fit_input_simulation(rng, layer, F, G, runs, inputs)
        return {
            "conceptors_": np.array(conceptors),
            "projection_": F,
            "loaded_weights_": G + D @ layer.input_weights,
            "output_weights_": _ridge([r for r, _, _ in runs], inputs, self.alpha),
        }

    def _fit_input_simulation(
        self,
        rng: np.random.Generator,
        layer: Recurrent,
        F: np.ndarray,
        G: np.ndarray,
        runs: list[tuple[np.ndarray, ...]],
        inputs: list[np.ndarray],
    ) -> np.ndarray:
        """Fit the matrix D for which Dz predicts the next input.

        If D is fitted on the patterns alone, the network can have spurious attractors beside them.
        So it rehearses: it runs from random states without input, and D is refitted to give, at
        each state visited, the input of the pattern's nearest state. This repeats until all the
        runs end on their patterns.
        """
        moments = Moments(F.shape[1], inputs[0].shape[1])
        for (_, z, _), pattern in zip(runs, inputs, strict=True):
            moments.add(z[:-1], pattern[1:])
        attempts = []
        for _ in range(_MOST_REHEARSALS):
            D = _solve_without_intercept(copy.deepcopy(moments), self.loading_alpha)
            W, misses = G + D @ layer.input_weights, []
            for (states, _, c), pattern in zip(runs, inputs, strict=True):
                r = 0.5 * rng.standard_normal((_STARTS, self.n_hidden))
                free = []
                for _ in range(_FREE_STEPS):
                    r = np.tanh(c * (r @ F) @ W + layer.bias)
                    free.append(r)
                strays = np.vstack(free[-_LAST_STEPS:])
                z, wanted = c * (strays @ F), pattern[1 + cdist(strays, states[:-1]).argmin(axis=1)]
                errors = (
                    np.square(z @ D - wanted).reshape(_LAST_STEPS, _STARTS, -1).mean(axis=(0, 2))
                )
                misses.append(np.minimum(1, np.sqrt(errors) / (pattern.std() or 1) / _NEAR))
                moments.add(z, wanted, np.full(len(z), _STRAY_WEIGHT))
            attempts.append((np.square(misses).mean(), D))
            if np.max(misses) < 1:
                break
        return min(attempts, key=itemgetter(0))[1]

    def _recalled_states(self, shares: np.ndarray) -> np.ndarray:
        states = [self._first_state(self.n_hidden)]
        for c in shares @ self.conceptors_:
            z = c * (states[-1] @ self.projection_)
            states.append(np.tanh(z @ self.loaded_weights_ + self._recurrent.bias))
        return np.array(states[1:])
