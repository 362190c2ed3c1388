"""ELM auto-encoders: solve Hβ ≈ X for a random hidden layer H, and output g(Xβᵀ)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delm.data.dataset import Dataset
from delm.engine.passes import Engine
from delm.engine.plan import Cost
from delm.fitting.forecast import Work, mapping, moments
from delm.fitting.recipe import Job, Outline, Trainer
from delm.fitting.reductions import Measure, moments_of, with_float64_retry
from delm.fitting.results import Trained
from delm.fitting.scaling import input_scaling, scaling_works
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, Compress, Dense, Readout, Scale
from delm.maths.lasso import lasso
from delm.maths.procrustes import procrustes
from delm.maths.ridge import DirectSystem
from delm.maths.symmetric import Symmetric, solving_bytes
from delm.methods.random_layer import orthonormal_layer, suited_gain, unit_offsets, width_gain

# Lower layers act as filters. A small gain keeps them nearly linear, and their penalty (a share of
# H's total sum of squares) damps weak directions. The top layer keeps more, and is non-linear.
_LOWER_GAIN, _INNER_GAIN = 0.3, 0.5
_LOWER_PENALTY, _TOP_PENALTY = 2e-2, 1e-3
# The default L1 penalty, as a share of the penalty that makes all of β zero.
_SPARSE_PENALTY = 1e-3
_DECODER_PENALTY = 1e-9
# β only defines features, so it tolerates more float32 rounding than a readout does.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Sparsity:
    """FISTA's stopping settings, for an auto-encoder with an L1 penalty in place of the ridge."""

    max_iter: int
    tol: float


@dataclass(frozen=True)
class Autoencoder(Trainer):
    """Trains one ELM auto-encoder layer with the weights gain·βᵀ, and a decoder if `decodes`."""

    n_units: int
    activation: str
    weight_scale: float | str = "auto"
    encoder_alpha: float | str = "auto"
    is_top: bool = True
    sparsity: Sparsity | None = None
    decodes: bool = False

    def outline(self, job: Job) -> Outline:
        return Outline.dense(job.width, self.n_units)

    def works(self, job: Job) -> list[Work]:
        name, shape = f"Layer {job.depth + 1}", (job.width, self.n_units)
        gram_bytes = Symmetric.nbytes(self.n_units)
        by_eigenvectors = self._is_exact(job.width)
        needed = 48 * job.width * self.n_units + 2 * gram_bytes
        what = f"The direct solve for {self.n_units:,} hidden units"
        job.engine.require(needed + solving_bytes(self.n_units, by_eigenvectors), what)
        job.engine.plan(job.rows, Cost(gram_bytes, work_bytes=4 * job.width * self.n_units))
        n_gains = int(job.recipe.standardize and not self._is_rotation(job.width))
        return [
            *scaling_works(job),
            moments(name, 1, *shape, job.width),
            mapping(f"{name}: gain", n_gains, job.width, min(shape)),
            moments(f"{name}: decoder", int(self.decodes), *shape, job.width),
        ]

    def _is_rotation(self, n_inputs: int) -> bool:
        return self.n_units == n_inputs and self.sparsity is None

    def _is_exact(self, n_inputs: int) -> bool:
        return self._is_rotation(n_inputs) or self.encoder_alpha == 0

    def train(self, job: Job, data: TrainingData) -> Trained:
        scaling = input_scaling(job, data)
        rows = data.train.then(*scaling)
        beta, attributes = with_float64_retry(
            lambda random: self._solve(job, rows, random),
            (self._random_layer(job),),
            self._is_exact(job.width),
        )
        gain, bias = 1.0, np.zeros(self.n_units)
        if job.recipe.standardize and not self._is_rotation(job.width):
            std = self._target_std(data.dimension)
            gain = std / _rms_projection(job.engine, rows, beta.astype(job.dtype))
            if self.is_top and self.activation != "identity":
                # On centred input, an odd activation with no bias could express only odd functions.
                rng = np.random.default_rng([job.seed, job.depth, 1])
                bias = unit_offsets(rng, self.activation, std, self.n_units)
        layer = Dense(
            np.ascontiguousarray(gain * beta.T, job.dtype),
            bias.astype(job.dtype),
            "identity" if self._is_rotation(job.width) else self.activation,
        )
        decoder = _decoder(job.engine, rows, layer, scaling) if self.decodes else ()
        warning = ""
        # Under a readout, FISTA stops early on purpose: that filters out the weak directions.
        if self.decodes and self.sparsity and attributes["n_iter_"] == self.sparsity.max_iter:
            warning = f"FISTA used all max_iter={self.sparsity.max_iter} steps. Raise it, or tol."
        return Trained([(*scaling, layer)], attributes | {"gain_": gain}, decoder, warning)

    def _random_layer(self, job: Job) -> Dense:
        """Draw the random hidden layer, whose output H is used to reconstruct the input."""
        rng = np.random.default_rng([job.seed, job.depth])
        layer = orthonormal_layer(rng, job.width, self.n_units, self.activation, job.dtype)
        if not job.recipe.standardize:
            return layer
        gain = _INNER_GAIN * suited_gain(self.activation, job.width) * max(layer.shape) ** 0.5
        return Dense(layer.weights * gain, layer.bias, self.activation)

    def _target_std(self, dimension: int) -> float:
        if self.weight_scale != "auto":
            return float(self.weight_scale)
        return suited_gain(self.activation, dimension) * (
            width_gain(self.n_units) if self.is_top else _LOWER_GAIN
        )

    def _solve(self, job: Job, rows: Dataset, random: Chain) -> tuple[np.ndarray, dict[str, Any]]:
        """Solve for β in one pass. Return it, and the fitted attributes of the solve."""
        label = f"Layer {job.depth + 1} ({self.n_units} units)"
        raw = moments_of(job.engine, rows, random, None, label)
        scatter = raw.hh.diagonal().sum()
        raw.uncentre()
        if self._is_rotation(job.width):
            rotation = procrustes(raw.ht, resolution=np.finfo(job.dtype).eps ** 0.75)
            return rotation, {"encoder_alpha_": 0.0}
        if self.sparsity is None:
            alpha = self._penalty(scatter * (_TOP_PENALTY if self.is_top else _LOWER_PENALTY))
            beta = DirectSystem(raw, random[0].dtype).solve(alpha, _TOLERANCE)
            return beta, {"encoder_alpha_": alpha}
        largest = 2 * np.abs(raw.ht).max()
        alpha = self._penalty(_SPARSE_PENALTY * largest)
        if alpha >= largest > 0:
            raise ValueError(
                f"encoder_alpha={alpha:g} makes every weight of layer {job.depth + 1} zero. "
                f"It must be below {largest:.3g} for this data."
            )
        beta, n_steps = lasso(raw, alpha, self.sparsity.max_iter, self.sparsity.tol)
        return beta, {"encoder_alpha_": alpha, "n_iter_": n_steps}

    def _penalty(self, automatic: float) -> float:
        return float(automatic if self.encoder_alpha == "auto" else self.encoder_alpha)


def _rms_projection(engine: Engine, rows: Dataset, beta: np.ndarray) -> float:
    """Return the RMS standard deviation of Xβᵀ's columns, via β = QR as R is no wider than X."""
    R = np.asarray(np.linalg.qr(beta, mode="r"))
    projected = rows.then(Dense(R.T, np.zeros(len(R), R.dtype), "identity"))
    variance = engine.reduce(projected, Measure(len(R)), None).variance
    return float(np.sqrt(variance.sum() / len(beta))) or 1.0


def _decoder(engine: Engine, rows: Dataset, layer: Dense, scaling: Chain) -> Chain:
    """Fit the least-squares map from a layer's output back to its input before `scaling`."""
    moments = moments_of(engine, rows, (layer.in_float64(),), None, "Fitting the decoder")
    system = DirectSystem(moments, np.dtype(np.float64))
    coef = system.solve(_DECODER_PENALTY * system.trace / layer.shape[1])
    decoder = Readout(coef, system.intercept(coef))
    if not scaling:
        return (decoder,)
    scale = scaling[-1]
    assert isinstance(scale, Scale)
    factor = scale.factor.astype(np.float64)
    undo = np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)
    decoder = Readout(decoder.weights * undo, decoder.intercept * undo + scale.shift)
    if isinstance(scaling[0], Compress):
        return decoder, replace(scaling[0], precision="float64", is_inverse=True)
    return (decoder,)
