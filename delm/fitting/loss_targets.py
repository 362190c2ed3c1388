"""Validate and re-encode the targets for losses other than the squared error."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from delm.data.dataset import Block, Dataset
from delm.data.inputs import Task
from delm.fitting.targets import ClassTargets, LabelSets, Logits, LogTargets, RealTargets
from delm.fitting.training_data import TrainingData, targets_only, with_raw
from delm.losses import Huber, LogLoss, Loss, Quantile, SquaredError, Tweedie
from delm.maths.quantiles import weighted_quantiles

_MAD_TO_STD = 1.483  # a normal distribution's σ over its median absolute deviation


def check_loss(loss: Loss | None, task: Task, n_targets: int) -> None:
    """Raise an error if `loss` does not suit the task or the number of targets."""
    if isinstance(loss, LogLoss) and task == "regression":
        raise ValueError("loss='log_loss' is for labels. Use a classifier.")
    if isinstance(loss, Tweedie | Quantile) and (task != "regression" or n_targets > 1):
        kind = "real target" if isinstance(loss, Quantile) else "target of counts or amounts"
        raise ValueError(
            f"loss={loss.name!r} is for one {kind}. Use a regressor, and one for each target."
        )


@dataclass(frozen=True)
class _InDomain:
    """A dataset step that rejects targets for which the Tweedie deviance is undefined."""

    loss: Tweedie
    name: str

    def __call__(self, block: Block) -> Block:
        y = np.ones(len(block))
        with suppress(TypeError, ValueError):  # a later step reports a non-numeric y
            y = np.asarray(block.y, np.float64).reshape(len(block))
        is_outside = (y <= 0 if self.loss.power >= 2 else y < 0) & (block.weights_or_ones() != 0)
        if is_outside.any():
            row, kind = is_outside.argmax(), "positive" if self.loss.power >= 2 else "counts and"
            remedy = "'tweedie' with a power below 2" if y[row] == 0 else "'squared_error'"
            raise ValueError(
                f"loss={self.loss.name!r} is for {kind} amounts, but {self.name} holds "
                f"{y[row]:g} at row {block.start + row} (counting from 0). Drop such rows, or use "
                f"loss={remedy}."
            )
        return block


def with_domain_check(rows: Dataset, loss: Loss | None, name: str) -> Dataset:
    """Check y against a Tweedie loss's domain as the first step, so errors can name the row."""
    if not isinstance(loss, Tweedie):
        return rows
    return replace(rows, steps=(_InDomain(loss, name), *rows.steps))


@dataclass(frozen=True, eq=False)
class _Unstandardise:
    """A dataset step that converts a standardised y back to non-negative amounts."""

    standard: RealTargets

    def __call__(self, block: Block) -> Block:
        return replace(block, y=np.maximum(block.y * self.standard.scale + self.standard.mean, 0))


def encode_for_loss(
    data: TrainingData, loss: Loss | None, highest: float | None = None
) -> TrainingData:
    """Convert targets from the form that the squared error uses to the form that `loss` needs.

    Under a logarithmic link, scores are capped at `highest`, by default chosen from the targets.
    """
    targets = data.targets
    if loss is None or isinstance(loss, SquaredError):
        return data
    if isinstance(targets, ClassTargets | LabelSets):
        is_log = isinstance(loss, LogLoss)
        return replace(data, targets=Logits.of(targets) if is_log else replace(targets, loss=loss))
    assert isinstance(targets, RealTargets)
    if isinstance(loss, Huber | Quantile):
        return _robustly_scaled(data, targets, loss)
    if highest is None:
        mean = float(targets.mean[0])
        if mean <= 0:
            raise ValueError(f"loss={loss.name!r} needs counts or amounts that are not all zero.")
        # By Samuelson's inequality, no y exceeds mean + σ·√n if the rows have equal weights.
        highest = float(np.log(mean + targets.scale[0] * data.n_rows**0.5))
    logarithms = LogTargets(np.zeros(1), np.ones(1), highest, loss=loss)
    return replace(data.then(_Unstandardise(targets)), targets=logarithms)


def _robustly_scaled(data: TrainingData, targets: RealTargets, loss: Loss) -> TrainingData:
    """Standardise y by its median and MAD, since outliers would squash the other rows to zero."""
    sample = targets_only(data.sampled)
    y, weights = sample.y, sample.weights
    centre = np.array([weighted_quantiles(column, weights, 0.5) for column in y.T])
    spread = np.array([weighted_quantiles(column, weights, 0.5) for column in abs(y - centre).T])
    spread = np.where(spread > 0, _MAD_TO_STD * spread, 1)
    n_scores = len(loss.levels) if isinstance(loss, Quantile) else 1
    mean, scale = targets.mean + targets.scale * centre, targets.scale * spread
    both = replace(targets, mean=mean.repeat(n_scores), scale=scale.repeat(n_scores), loss=loss)
    if data.offsetting:  # y has been shifted, so check its sign on the restored sample
        rows = targets_only(with_raw(data.sampled))
        real = data.offsetting.undo(rows, targets)[0].y * targets.scale + targets.mean
        both = replace(both, is_never_negative=bool(real.min() > -1e-9 * targets.scale[0]))
    return replace(data.then(RealTargets(centre, spread)), targets=both)
