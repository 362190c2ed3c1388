"""Where L-BFGS begins: Adam, with averaged weights, on well-mixed rows of a bounded sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from delm.data.dataset import Block, Dataset, prepare
from delm.engine.progress import progress_bar
from delm.fitting.forecast import Work, reading
from delm.fitting.recipe import Job
from delm.fitting.reductions import Collect
from delm.fitting.sampling import Thin
from delm.fitting.survey import TrainingData
from delm.layers import Chain
from delm.maths.devices import Array, cast
from delm.maths.feedback import adam_step
from delm.maths.workspace import slices

BATCH_ROWS = 256
_FEWEST_STEPS = 400
_STEPS_PER_ITERATION = 100  # what one of `max_iter` allows
_MOST_ROWS, _MOST_BYTES = 2**19, 2**27
_WARM_UP_SHARE, _SMOOTHING = 0.05, 0.99
_AVERAGED_SHARE, _STEPS_PER_AVERAGE = 0.05, 5
_WINDOW_STEPS, _CHECKS = 20, 4
_NOISE_STRIDE = 7919  # a prime, so that no two windows take the same run

# Given the parameters, a batch's X and T and an array, it fills that with the mean gradient.
Gradient = Callable[[Array, Array, Array, Array], object]


@dataclass(frozen=True)
class Budget:
    """How long Adam runs."""

    n_epochs: int = 10
    most_steps: int = 4000

    def n_steps(self, n_rows: int, max_iter: int) -> int:
        wanted = max(self.n_epochs * n_rows // BATCH_ROWS, _FEWEST_STEPS)
        return min(wanted, self.most_steps, _STEPS_PER_ITERATION * max_iter)


def sampled_share(job: Job) -> float:
    """The share of the rows that the start holds in memory."""
    row_bytes = (
        job.width * max(job.rows.dtype.itemsize, 4 * job.is_preprocessed)
        + 8 * job.n_targets * (job.task != "classification")
        + 16
    )
    n_held = min(_MOST_ROWS, max(BATCH_ROWS, _sample_bytes(job) // row_bytes))
    return min(1, n_held / job.n_augmented_rows)


def _sample_bytes(job: Job) -> int:
    return min(_MOST_BYTES, job.engine.partitioning.memory // 8)


def start_works(job: Job, name: str, n_weights: int, n_steps: int) -> list[Work]:
    job.engine.require(2 * _sample_bytes(job) + 40 * n_weights, f"Starting {n_weights:,} weights")
    flops = 6 * n_weights * BATCH_ROWS * n_steps
    return [replace(reading(f"{name}: minibatch start", 1, job.width), driver_flops=flops / 2)]


def thinned(data: TrainingData, share: float) -> Dataset:
    """That share of the training rows, with weights that stand for them all."""
    if share == 1:
        return data.train
    return data.train.then(Thin(share, data.mean_row_weight, 1 / share))


def draw_sample(job: Job, data: TrainingData) -> Block:
    """Draw rows from all over the data, in one pass. Their weights stand for all the rows."""
    share = sampled_share(job)
    rows = thinned(data, share)
    blocks = job.engine.reduce(rows, Collect(int(2 * share * rows.n_rows)), "Sampling")
    # A few distinct rows that repeat very often may all have been passed over.
    return blocks.joined() if blocks else data.sample  # type: ignore[return-value]


@dataclass(frozen=True)
class Start:
    """One run of Adam. It can resume after any window of steps.

    Attributes
    ----------
    inputs
        The layers from the sample's rows to what the gradient takes.
    noise
        The spread of the Gaussian noise that is added to each column of that.
    """

    job: Job
    data: TrainingData
    sample: Block
    inputs: Chain
    n_steps: int
    rate: float
    decay: float = 0.0
    noise: Any = None

    def run(
        self, state: np.ndarray, gradient: Gradient, judge: Callable[[Array], float]
    ) -> dict[str, Any]:
        """Train. The result has the average that was judged "best", and Adam's last "state"."""
        engine, entry = self.job.engine, f"start-{self.job.depth}"
        device = engine.driver_device
        windows = slices(self.n_steps, _WINDOW_STEPS)
        now = engine.journal.load(entry) or {
            "state": state,
            "average": state[0],
            "best": state[0],
            "lowest": np.inf,
            "n_steps": 0,
        }
        now, order = device.put(now), self._order()
        slope = device.xp.empty_like(now["state"][0, :])
        inputs = device.put(self.inputs)
        pull = min(1, _STEPS_PER_AVERAGE / (_AVERAGED_SHARE * self.n_steps))
        checks = {
            self.n_steps * (_CHECKS + i) // (2 * _CHECKS) // _WINDOW_STEPS for i in range(_CHECKS)
        }
        noise, targets = self._noise(state.dtype), self.data.targets
        with progress_bar(engine.verbose, "Minibatch start", self.n_steps, "steps") as bar:
            bar.update(now["n_steps"])
            for window in (each for each in windows if each.start >= now["n_steps"]):
                rows = prepare(self.sample[order[window].ravel()], inputs).on(device)
                X = cast(rows.X, state.dtype)
                T = None if targets is None else targets.matrix(rows.y, state.dtype)
                if noise is not None:
                    offset = window.start * _NOISE_STRIDE % (noise.shape[0] - X.shape[0])
                    X = X + noise[offset : offset + X.shape[0], :]
                # Copies, since a checkpoint may still hold the last ones.
                moving, average = (
                    cast(now[name], state.dtype, copy=True) for name in ("state", "average")
                )
                for step, batch in enumerate(slices(len(rows), BATCH_ROWS), window.start + 1):
                    with np.errstate(over="ignore", invalid="ignore"):  # the judge notices
                        gradient(
                            moving[0, :], X[batch, :], None if T is None else T[batch, :], slope
                        )
                        adam_step(moving, slope, step, self._rate_at(step), _SMOOTHING, self.decay)
                        if step % _STEPS_PER_AVERAGE == 0:
                            average += pull * (moving[0, :] - average)
                now = now | {"state": moving, "average": average, "n_steps": window.stop}
                is_due = window.stop == self.n_steps or window.start // _WINDOW_STEPS in checks
                if is_due and (loss := judge(average)) <= now["lowest"]:
                    now |= {"best": average, "lowest": loss}
                engine.journal.offer(entry, now)
                bar.update(window.stop - window.start)
        return dict(now)

    def _rate_at(self, step: int) -> float:
        progress = step / (self.n_steps + 1)
        return self.rate * min(progress / _WARM_UP_SHARE, (1 - progress) / (1 - _WARM_UP_SHARE))

    def _order(self) -> np.ndarray:
        """Give each step's rows. An epoch has each row about as often as its weight says."""
        rng = np.random.default_rng([self.job.seed, self.job.depth, 3])
        n_rows = len(self.sample)
        totals = np.cumsum(self.sample.weights_or_ones())
        epochs = [
            rng.permutation(
                np.searchsorted(totals, (np.arange(n_rows) + rng.random()) * (totals[-1] / n_rows))
            )
            for _ in range(0, self.n_steps * BATCH_ROWS, n_rows)
        ]
        rows = np.concatenate(epochs)[: self.n_steps * BATCH_ROWS].clip(max=n_rows - 1)
        return rows.reshape(self.n_steps, BATCH_ROWS)

    def _noise(self, dtype: np.dtype) -> Array:
        """Draw noise once, for each window to take a run of. Drawing it anew would take longer."""
        if self.noise is None:
            return None
        rng = np.random.default_rng([self.job.seed, self.job.depth, 4])
        shape = (2 * _WINDOW_STEPS * BATCH_ROWS + 1, len(self.noise))
        return self.job.engine.driver_device.put(
            (rng.standard_normal(shape, np.float32) * self.noise).astype(dtype)
        )
