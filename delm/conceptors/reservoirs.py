"""Reservoirs, which are fixed random recurrent layers, and the echo state network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import dask.array as da
import numpy as np

from delm.compat import Interval, StrOptions
from delm.data.batch import Batch
from delm.data.dataset import Block
from delm.data.input_spec import InputSpec
from delm.data.sequences import as_nan_padded, as_padded
from delm.engine.mapping import RowMap, map_rows
from delm.estimators.base import Estimator, Unsupervised
from delm.estimators.parameters import (
    AUTO,
    COUNT,
    NOT_NEGATIVE,
    WHOLE,
    estimator,
    parameter,
    with_parameters,
)
from delm.estimators.ridge import Regressor
from delm.fitting.forecast import Work, reading
from delm.fitting.recipe import Job, Outline, Recipe, Trainer
from delm.fitting.reductions import Measure
from delm.fitting.results import Fitted, Trained
from delm.fitting.training_data import TrainingData
from delm.input_types import Data
from delm.layers import Readout, Recurrent
from delm.layers.recurrent import OUTPUTS
from delm.methods.random_layer import Identity

_SHARE = Interval(Real, 0, 1, closed="right")
_CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class _ExistingSteps:
    """A step that turns padded sequences into one row for each real time step.

    In a padded row, each time step is its channels and then a flag, which is 0 for padding.
    """

    n_channels: int

    def __call__(self, block: Block) -> Block:
        steps = block.X.reshape(
            len(block), block.X.shape[1] // (self.n_channels + 1), self.n_channels + 1
        )
        exists = steps[:, :, -1] > 0
        return Block(
            steps[exists][:, :-1], weights=block.weights_or_ones().repeat(exists.sum(axis=1))
        )


@dataclass(frozen=True)
class RandomReservoir(Trainer):
    """The trainer that draws a random recurrent layer, and standardises its input channels."""

    n_units: int
    spectral_radius: float
    bias_scale: float
    density: float
    leak_rate: float
    washout: int
    weight_scale: float | str
    output: str = "states"
    n_points: int = 0

    takes_sequences = True

    def outline(self, job: Job) -> Outline:
        (n_channels,), n_units = job.row_shape, self.n_units
        n_steps = self.n_points if self.output == "path" else job.rows.width // (n_channels + 1)
        width = n_steps * (n_units + n_channels) if self.output == "path" else n_units
        return Outline(width, n_units + n_channels, 2 * n_steps * n_units * (n_units + n_channels))

    def works(self, job: Job) -> list[Work]:
        if job.is_preprocessed or job.recipe.augment:
            raise ValueError("A reservoir takes no features, normalize_rows, whiten or augment.")
        job.engine.require(32 * self.n_units**2, f"A reservoir of {self.n_units:,} units")
        return [reading("Measuring the channels", 1, job.rows.width)]

    def train(self, job: Job, data: TrainingData) -> Trained:
        (n_channels,), n_units = job.row_shape, self.n_units
        channels = job.engine.reduce(
            data.train.then(_ExistingSteps(n_channels)), Measure(n_channels), "Surveying"
        )
        shift, std = channels.mean, np.sqrt(channels.variance)
        factor = 1 / np.where(std > 0, std, 1)
        rng = np.random.default_rng(job.seed)
        weights = rng.standard_normal((n_units, n_units)) * (
            rng.random((n_units, n_units)) < self.density
        )
        weights *= self.spectral_radius / (np.abs(np.linalg.eigvals(weights)).max() or 1)
        gain = 0.5 / n_channels**0.5 if self.weight_scale == "auto" else float(self.weight_scale)
        arrays = (
            weights,
            gain * rng.standard_normal((n_channels, n_units)),
            self.bias_scale * rng.standard_normal(n_units),
            rng.standard_normal(n_units) * (self.output == "path"),
        )
        weights, input_weights, bias, start = (array.astype(job.dtype) for array in arrays)
        layer = Recurrent(
            weights,
            input_weights,
            bias,
            start,
            shift * job.recipe.standardize,
            factor if job.recipe.standardize else np.ones(n_channels),
            float(self.leak_rate),
            int(self.washout),
            self.output,
            self.n_points,
            job.rows.width // (n_channels + 1),
        )
        return Trained([(layer,)])


@with_parameters
class WithReservoir(Estimator):
    """The base of the estimators whose hidden layer is a reservoir."""

    n_hidden: int = parameter(COUNT, default=100, kw_only=False)
    spectral_radius: float = parameter(NOT_NEGATIVE, default=0.9)
    bias_scale: float = parameter(NOT_NEGATIVE, default=0.2)
    density: float = parameter(_SHARE, default=1.0)
    leak_rate: float = parameter(_SHARE, default=1.0)
    washout: int = parameter(WHOLE, default=0)

    def _recipe(self, **output: Any) -> Recipe:
        dynamics = self.spectral_radius, self.bias_scale, self.density, self.leak_rate, self.washout
        return Recipe([RandomReservoir(self.n_hidden, *dynamics, self.weight_scale, **output)])

    def _ignored_parameters(self) -> dict[str, str]:
        return {"missing": "to tables and arrays, since NaN pads a sequence"}

    @property
    def _recurrent(self) -> Recurrent:
        layer = self._network.layers()[0]
        assert isinstance(layer, Recurrent)
        return layer

    def _states(self, X: Data, readout: Readout | None = None) -> Any:
        """Return each step's state, or `readout`'s output. It is NaN in the washout and padding."""
        rows, layer = self._network.input_spec.open(X), self._recurrent
        layer = replace(layer, n_steps=rows.shape[1] // (len(layer.shift) + 1))
        return map_rows(rows, RowMap((layer,), partial(_per_step, len(layer.bias), readout)))

    def _activations(self, n_layers: int) -> Callable[[Data], object]:
        if self._recurrent.output != "states":
            return super()._activations(n_layers)
        return lambda X: unpadded_like(self._states(X), X)


def _per_step(n_units: int, readout: Readout | None, marked: np.ndarray) -> np.ndarray:
    states = as_nan_padded(marked, n_units)
    return states if readout is None else readout(states)


def unpadded_like(padded: Any, X: Data) -> object:
    """Return padded sequences as a list of unpadded arrays if X is a list, and otherwise as is."""
    if not isinstance(X, list | tuple):
        return padded
    return [row[: len(item)] for row, item in zip(padded, X, strict=True)]


@estimator
class Reservoir(WithReservoir, Unsupervised):
    """A random recurrent layer that transforms sequences, and is not trained.

    For an input p, the state is x ← (1 − leak_rate)·x + leak_rate·tanh(Wx + W_in·p + b).

    X is a list of arrays of shape (n_steps, n_channels), or one array, in memory or lazy, of shape
    (n_sequences, n_steps, n_channels) with NaN after each sequence's end. Any `output` but "states"
    gives one row for each sequence. The reservoir can then be the `features` of another estimator,
    which lets that estimator take sequences.

    Examples
    --------
    >>> import numpy as np
    >>> from delm.conceptors import Reservoir
    >>> states = Reservoir(20).fit_transform([np.ones((5, 3)), np.ones((8, 3))])
    >>> [each.shape for each in states]
    [(5, 20), (8, 20)]
    """

    output: str = parameter(StrOptions(set(OUTPUTS)), default="states")
    n_points: int = parameter(COUNT, default=4)

    def _recipe(self, **output: Any) -> Recipe:
        return super()._recipe(output=self.output, n_points=self.n_points)

    def _ignored_parameters(self) -> dict[str, str]:
        return super()._ignored_parameters() | (
            {} if self.output == "path" else {"n_points": "to output='path'"}
        )


@with_parameters
class _Ridge(Regressor):
    """A ridge regression with no hidden layer, which fits and scores an echo state readout."""

    def _recipe(self) -> Recipe:
        return Recipe([Identity()], self._ridge())


@estimator
class EchoStateRegressor(WithReservoir):
    """An echo state network: a `Reservoir` under a ridge readout, with a target at every step.

    X and y are sequences, in either form that `Reservoir` takes. Steps in the washout are not
    trained on or scored, and their predictions are NaN. For one target for each sequence, pass
    `Reservoir(output="mean")` as the `features` of another estimator instead.

    Examples
    --------
    >>> import numpy as np
    >>> from delm.conceptors import EchoStateRegressor
    >>> X = np.random.default_rng(0).uniform(-1, 1, (10, 200, 1))
    >>> y = np.roll(X, 3, axis=1)
    >>> EchoStateRegressor(50, washout=10, random_state=0).fit(X, y).score(X, y) > 0.95
    True
    """

    alpha: float | str | Sequence[float] = parameter(
        AUTO, NOT_NEGATIVE, "array-like", default="auto"
    )

    alpha_: float = field(init=False)

    def fit(self, X: Data, y: Data) -> Self:
        """Draw the reservoir, and fit the readout on every step after the washout.

        Parameters
        ----------
        X, y : sequences
            Lists of arrays of shape (n_steps, n_channels), or arrays of shape (n_sequences,
            n_steps, n_channels) with NaN after each sequence's end.

        Returns
        -------
        self
        """
        if self.checkpoint is not None and not isinstance(self.random_state, Integral):
            raise ValueError("To resume, the reservoir must be the same. Set random_state.")
        model = type(self)(**self.get_params(deep=False)).set_params(checkpoint=None)
        model._fit(Batch(X))
        ridge = _Ridge(
            alpha=self.alpha, standardize=False, verbose=self.verbose, checkpoint=self.checkpoint
        )
        ridge.fit(*model._steps(X, y))
        network = replace(model._network, readout=ridge._readout)
        return self._set_fitted(Fitted(network, {"alpha_": ridge.alpha_}))

    def predict(self, X: Data) -> Any:
        """Predict the targets at every step.

        Parameters
        ----------
        X : sequences

        Returns
        -------
        y : sequences in the form of X, and lazy if X is
        """
        return unpadded_like(self._states(X, self._network.readout), X)

    def score(self, X: Data, y: Data) -> float:
        """Compute R² over the steps after the washout, in one streaming pass.

        Parameters
        ----------
        X, y : sequences

        Returns
        -------
        r2 : float
        """
        states, targets, weights = self._steps(X, y)
        n_units, n_targets = self._network.readout.shape
        input_spec = InputSpec(type(self).__name__, (n_units,), None)
        network = replace(
            self._network, input_spec=input_spec, hidden=[], target_shape=(n_targets,)
        )
        ridge = _Ridge(verbose=self.verbose)._set_fitted(Fitted(network, {}))
        return ridge.score(states, targets, weights)

    def _steps(self, X: Data, y: Data) -> tuple[da.Array, da.Array, da.Array]:
        """Return lazy states, targets and weights for each step. Padding and washout weigh 0."""
        X, y = as_padded(X), as_padded(y, "y")
        if X.shape[:2] != y.shape[:2]:
            raise ValueError(f"X has {X.shape[:2]} sequences and steps, but y has {y.shape[:2]}.")
        if X.shape[1] <= self.washout:
            raise ValueError(
                f"All {X.shape[1]} steps of the sequences are in the washout. Lower it."
            )
        height = max(1, _CHUNK_VALUES // (X.shape[1] * self.n_hidden))
        X = X if isinstance(X, da.Array) else da.from_array(X, (height, -1, -1), name=False)
        states = self._states(X)
        heights = states.chunks[0]
        counts = da.asarray(~np.isnan(X[:, :, 0])).rechunk((heights, -1)) & (
            np.arange(X.shape[1]) >= self.washout
        )
        y = da.where(counts[:, :, None], da.asarray(y).rechunk((heights, -1, -1)), 0)
        states, y = (array.reshape(-1, array.shape[2]) for array in (da.nan_to_num(states), y))
        return states, y, counts.reshape(-1)
