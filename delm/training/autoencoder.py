"""The closed-form auto-encoders: solve Hβ ≈ X for a random H, and pass on g(Xβᵀ)."""

from dataclasses import dataclass, field

import numpy as np

from delm.engine.dataset import Dataset
from delm.engine.passes import Engine
from delm.layers import Chain, Dense, Readout, Scale
from delm.maths.lasso import lasso
from delm.maths.moments import Moments
from delm.maths.procrustes import procrustes
from delm.maths.ridge import DirectSystem, LostPrecision
from delm.training.random_layer import orthonormal_layer, suited_gain, unit_offsets, width_gain
from delm.training.reductions import Measure, moments_of
from delm.training.scaling import input_scaling
from delm.training.survey import TrainingData

# Lower layers work as filters. They stay nearly linear, and their penalty damps the directions that
# hold less than this share of the variance. The top layer keeps more, and adds the curvature.
_LOWER_GAIN, _INNER_GAIN = 0.3, 0.5
_LOWER_PENALTY, _TOP_PENALTY = 2e-2, 1e-3
# As a share of the penalty at which all of β is zero.
_SPARSE_PENALTY = 1e-3
_DECODER_PENALTY = 1e-9
# β only shapes features, so it may be rougher than a readout.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Sparsity:
    """Replaces the ridge penalty with an L1 penalty, which FISTA solves within this budget."""

    max_iter: int
    tol: float


@dataclass
class AutoencoderTrainer:
    """Trains one layer of a stack. Afterwards, its weights are `gain` times βᵀ."""

    engine: Engine
    n_units: int
    depth: int
    is_top: bool
    seed: int
    activation: str
    weight_scale: float | str
    standardize: bool
    encoder_alpha: float | str
    dtype: np.dtype
    sparsity: Sparsity | None = None
    decodes: bool = False
    gain: float = field(default=1.0, init=False)
    alpha: float = field(default=0.0, init=False)
    n_steps: int = field(default=0, init=False)
    decoder: Readout = field(init=False)

    def __call__(self, data: TrainingData) -> Chain:
        scaling = (
            input_scaling(self.engine, data, self.depth, self.dtype) if self.standardize else ()
        )
        rows = data.train.then(*scaling)
        is_rotation = self.n_units == rows.width and self.sparsity is None
        beta = self._solve(rows, self.random_layer(rows.width), is_rotation)

        bias = np.zeros(self.n_units)
        if self.standardize and not is_rotation:
            spread = self._spread(data.dimension)
            self.gain = spread / _rms_projection(self.engine, rows, beta.astype(self.dtype))
            if self.is_top and self.activation != "identity":
                # Of centred input, an odd g with no bias could express only odd functions.
                rng = np.random.default_rng([self.seed, self.depth, 1])
                bias = unit_offsets(rng, self.activation, spread, self.n_units)
        layer = Dense(
            np.ascontiguousarray(self.gain * beta.T, self.dtype),
            bias.astype(self.dtype),
            "identity" if is_rotation else self.activation,
        )
        if self.decodes:
            self.decoder = _decoder(self.engine, rows, layer, scaling)
        return (*scaling, layer)

    def random_layer(self, n_inputs: int) -> Dense:
        """The layer that gives H."""
        rng = np.random.default_rng([self.seed, self.depth])
        layer = orthonormal_layer(rng, n_inputs, self.n_units, self.activation, self.dtype)
        if not self.standardize:
            return layer
        gain = _INNER_GAIN * suited_gain(self.activation, n_inputs) * max(layer.shape) ** 0.5
        return Dense(layer.weights * gain, layer.bias, self.activation)

    def _spread(self, dimension: int) -> float:
        if self.weight_scale != "auto":
            return float(self.weight_scale)
        return suited_gain(self.activation, dimension) * (
            width_gain(self.n_units) if self.is_top else _LOWER_GAIN
        )

    def _solve(self, rows: Dataset, random: Dense, is_rotation: bool) -> np.ndarray:
        if is_rotation or self.encoder_alpha == 0:
            random = random.in_float64()
        label = f"Layer {self.depth + 1} ({self.n_units} units)"
        moments = moments_of(self.engine, rows, (random,), None, label)
        scatter = moments.hh.diagonal().sum()
        moments.uncentre()
        if is_rotation:
            return procrustes(moments.ht, resolution=np.finfo(self.dtype).eps ** 0.75)
        if self.sparsity is not None:
            return self._sparse(moments, self.sparsity)
        automatic = scatter * (_TOP_PENALTY if self.is_top else _LOWER_PENALTY)
        try:
            return DirectSystem(moments, random.dtype).solve(self._penalty(automatic), _TOLERANCE)
        except LostPrecision:
            del moments
        return self._solve(rows, random.in_float64(), is_rotation)

    def _sparse(self, raw: Moments, sparsity: Sparsity) -> np.ndarray:
        largest = 2 * np.abs(raw.ht).max()
        penalty = self._penalty(_SPARSE_PENALTY * largest)
        if penalty >= largest > 0:
            raise ValueError(
                f"encoder_alpha={penalty:g} makes every weight of layer {self.depth + 1} zero. "
                f"It must be below {largest:.3g} for this data."
            )
        beta, self.n_steps = lasso(raw, penalty, sparsity.max_iter, sparsity.tol)
        return beta

    def _penalty(self, automatic: float) -> float:
        self.alpha = float(automatic if self.encoder_alpha == "auto" else self.encoder_alpha)
        return self.alpha


def _rms_projection(engine: Engine, rows: Dataset, beta: np.ndarray) -> float:
    """The spread of Xβᵀ. It is measured through β = QR, as R is no wider than X."""
    R = np.asarray(np.linalg.qr(beta, mode="r"))
    projected = rows.then(Dense(R.T, np.zeros(len(R), R.dtype), "identity"))
    variance = engine.reduce(projected, Measure(len(R)), None).variance
    return float(np.sqrt(variance.sum() / len(beta))) or 1.0


def _decoder(engine: Engine, rows: Dataset, layer: Dense, scaling: Chain) -> Readout:
    """The least-squares map from a layer's output back to its input, as that was before scaling."""
    moments = moments_of(engine, rows, (layer.in_float64(),), None, "Fitting the decoder")
    system = DirectSystem(moments, np.dtype(np.float64))
    coef = system.solve(_DECODER_PENALTY * system.trace / layer.shape[1])
    decoder = Readout(coef, system.intercept(coef))
    for scale in scaling:
        assert isinstance(scale, Scale)
        factor = scale.factor.astype(np.float64)
        undo = np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)
        decoder = Readout(decoder.weights * undo, decoder.intercept * undo + scale.shift)
    return decoder
