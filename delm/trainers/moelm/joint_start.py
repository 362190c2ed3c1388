"""The minibatch start of a whole stack. A wide top layer starts narrow, and is then widened."""

from dataclasses import dataclass, replace

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.fitting.forecast import Work
from delm.fitting.recipe import Job
from delm.fitting.scaling import is_table
from delm.fitting.survey import TrainingData
from delm.fitting.validation import held_out_losses
from delm.layers import apply
from delm.maths.devices import HOST, Array
from delm.maths.feedback import Net, draw_net
from delm.trainers.moelm.joint import JointObjective, dense_layers
from delm.trainers.moelm.start import BATCH_ROWS, Budget, Start, start_works

# However few their inputs, Adam trains this many top units, or so many for each target.
_FEWEST_UNITS, _UNITS_PER_TARGET = 256, 8
# Below this, the weight decay outweighs the objective's own penalty.
_LEAST_PENALTY = 1e-5


@dataclass(frozen=True)
class _Regime:
    """Adam's settings.

    Attributes
    ----------
    units_per_input
        How many units of the top layer it trains, for each of that layer's inputs.
    noise
        Added to the inputs, as a share of each one's spread.
    """

    rate: float
    decay: float
    budget: Budget
    units_per_input: int
    noise: float = 0.0

    def narrowed(self, net: Net) -> Net:
        *lower, n_units, n_targets = net.widths
        enough = max(_FEWEST_UNITS, self.units_per_input * lower[-1], _UNITS_PER_TARGET * n_targets)
        return replace(net, widths=(*lower, min(n_units, enough), n_targets))


_USUAL = _Regime(rate=0.013, decay=0.2, budget=Budget(), units_per_input=2)
# Noise keeps images from being overfitted, so they gain from a longer, gentler and wider start.
_FOR_PIXELS = _Regime(rate=0.005, decay=0.35, budget=Budget(50, 7000), units_per_input=4, noise=0.4)


def joint_start_works(job: Job, net: Net, max_iter: int) -> list[Work]:
    """Forecast the start. Only the survey can tell flat pixels from a table's columns."""
    may_be_pixels = job.recipe.standardize and not (job.may_be_table or job.is_preprocessed)
    regime = _FOR_PIXELS if may_be_pixels else _USUAL
    n_steps = regime.budget.n_steps(job.rows.n_rows, max_iter)
    return start_works(job, "Layers", regime.narrowed(net).size, n_steps)


@dataclass(frozen=True)
class JointStart:
    """Adam on the label term of all the layers, whose first weights spread by `gain`."""

    job: Job
    data: TrainingData
    objective: JointObjective
    gain: float
    max_iter: int

    def run(self, sample: Block, held_out: Dataset | None, dtype: np.dtype) -> tuple[Array, Array]:
        """Give the hidden layers' weights, and the scale that Adam found for each one's steps."""
        job, objective, device = self.job, self.objective, self.job.engine.driver_device
        rng = np.random.default_rng([job.seed, 0])
        are_pixels = objective.inputs and not (is_table(job, self.data) or job.is_preprocessed)
        regime = _FOR_PIXELS if are_pixels else _USUAL
        net = regime.narrowed(objective.net)
        net, state = draw_net(
            rng, net.widths, net.activation, net.task, net.feedback, self.gain, dtype
        )
        placed = device.put(net)
        shares = device.ones(BATCH_ROWS, dtype) / BATCH_ROWS
        # For the mean over the rows, the objective's own penalty is divided by their weight.
        weight = objective.weights.label * float(sample.weights.sum())
        penalty = max(objective.encoder_alphas) / weight

        def gradient(parameters: Array, X: Array, T: Array, out: Array) -> None:
            placed.gradient(placed.layers(parameters), X, T, shares, placed.layers(out))
            if penalty > _LEAST_PENALTY:
                out += penalty * parameters

        def judge(parameters: Array) -> float:
            if held_out is None:
                return 0.0
            *hidden, head = net.layers(HOST.put(parameters))
            rows = held_out.then(*dense_layers(hidden, net.activation))
            readout = head[None, :-1], head[None, -1]
            return float(held_out_losses(job.engine, rows, *readout, self.data.labelled)[0])

        done = HOST.put(self._start(regime, sample).run(state, gradient, judge))
        weights, squares = (net.layers(flat)[:-1] for flat in (done["best"], done["state"][2]))
        # Each further unit is the sum of two that were trained, so it too sees what matters.
        n_trained = net.widths[-2]
        parents = rng.integers(n_trained, size=(2, objective.net.widths[-2] - n_trained))
        weights[-1] = np.hstack([weights[-1], weights[-1][:, parents].sum(axis=1) * 0.5**0.5])
        squares[-1] = np.hstack([squares[-1], squares[-1][:, parents].mean(axis=1)])
        encoder, square = (np.concatenate(each, axis=None) for each in (weights, squares))
        return device.put((encoder, 1 / np.sqrt(square + 0.1 * square.mean())))

    def _start(self, regime: _Regime, sample: Block) -> Start:
        job, data, inputs = self.job, self.data, self.objective.inputs
        noise = None
        if regime.noise:
            noise = regime.noise * apply(inputs, (data.reference or sample).X).std(axis=0)
        n_steps = regime.budget.n_steps(data.train.n_rows, self.max_iter)
        return Start(job, data, sample, inputs, n_steps, regime.rate, regime.decay, noise)
