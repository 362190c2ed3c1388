"""Support `offset` and `exposure` by transforming the targets and the weights.

With an offset o, the model's score is f(x) + o. Each loss has an equivalent problem in f alone:

- Under the squared, Huber and quantile losses, the target becomes y − o.
- Under a Tweedie loss of power p, it becomes y·exp(−o), and the weight is scaled by exp((2 − p)·o).
- Under the log loss, the weight is scaled by the probability that o alone gives the other class.
  The weighted log odds are then f, as in local case-control sampling (Fithian and Hastie, 2014).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from delm.data.dataset import Block
from delm.fitting.labels import Label
from delm.fitting.recipe import Job
from delm.fitting.targets import RealTargets, Targets
from delm.fitting.weighting import class_totals
from delm.layers import Offset
from delm.losses import LogLoss, Loss, Tweedie

# The square of exp(offset) would overflow above this. Below its negative, exposure counts as zero.
_WIDEST_LOGARITHM = 300


def check_offsets(job: Job) -> None:
    """Raise an error if the model cannot support the `offset` or `exposure` that was set."""
    recipe = job.recipe
    if recipe.exposure is not None and not isinstance(recipe.loss, Tweedie):
        raise ValueError(
            "exposure needs a logarithmic link. Set loss='poisson', 'tweedie' or 'gamma', or pass "
            "the column as sample_weight."
        )
    if job.task != "regression" and not isinstance(recipe.loss, LogLoss):
        raise ValueError("A classifier's offset adds to its log odds. Set loss='log_loss'.")
    if job.task == "multilabel" or job.n_targets > 1 + (job.task == "classification"):
        raise ValueError("An offset adds to one score, so it needs one target or two classes.")
    if getattr(recipe.head, "keeps_moments", False) or not job.may_be_table:
        raise ValueError(
            "offset and exposure are for the columns of a table, with standardize=True, and "
            "without keep_moments or a model as features."
        )


@dataclass(frozen=True, eq=False)
class Offsetting:
    """A dataset step that absorbs offsets into y and the weights. `positive` is class 1's label."""

    layers: tuple[Offset, ...]
    loss: Loss | None
    positive: Label | None = None

    @classmethod
    def of(cls, job: Job) -> Self | None:
        if not job.offsets:
            return None
        if job.task == "regression":
            return cls(job.offsets, job.recipe.loss)
        return cls(job.offsets, job.recipe.loss, max(class_totals(job.engine, job.rows)))

    def offsets(self, X: np.ndarray) -> np.ndarray:
        return np.asarray(sum(layer(X) for layer in self.layers))

    def factors(self, offsets: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
        """Return the factor by which the offset multiplies each row's weight."""
        if isinstance(self.loss, Tweedie):
            return np.exp((2 - self.loss.power) * offsets[:, 0])
        if isinstance(self.loss, LogLoss):
            return np.asarray(2 * expit(np.where(is_positive, -1, 1) * offsets[:, 0]))
        return np.ones(len(offsets))

    def __call__(self, block: Block) -> Block:
        offsets, y = self.offsets(block.X), block.y
        is_positive = y == self.positive
        if isinstance(self.loss, Tweedie):
            is_exposed = offsets[:, 0] > -_WIDEST_LOGARITHM
            if y[~is_exposed].any() or offsets.max(initial=0) > _WIDEST_LOGARITHM:
                raise ValueError(
                    "A row has no exposure but a target above 0, or an offset that is too large "
                    "for a logarithm. Correct or drop it. An offset is the logarithm of an amount."
                )
            block, offsets = block.where(is_exposed), offsets[is_exposed]
            y = block.y / np.exp(offsets)
        elif not isinstance(self.loss, LogLoss):
            y = y - offsets
        weights = block.weights_or_ones() * self.factors(offsets, is_positive)
        return replace(block, y=y, weights=weights).where(weights > 0)

    def undo(self, rows: Block, targets: Targets) -> tuple[Block, np.ndarray]:
        """Restore encoded rows' original y and weights. Also return the offsets in score units."""
        offsets = self.offsets(rows.raw)
        rows = replace(rows, weights=rows.weights / self.factors(offsets, rows.y == 1))
        if isinstance(self.loss, Tweedie):
            return replace(rows, y=rows.y * np.exp(offsets)), offsets
        if isinstance(targets, RealTargets):
            offsets = offsets / targets.scale[0]
            return replace(rows, y=rows.y + offsets), offsets
        return rows, offsets
