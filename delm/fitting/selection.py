"""Compare and blend candidate models by their out-of-fold scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

from delm.data.dataset import Block
from delm.fitting.targets import Targets
from delm.fitting.training_data import Fold, targets_only
from delm.losses import Loss

_LEAST_WEIGHT = 0.02  # a candidate with a smaller weight is dropped from a blend


@dataclass(frozen=True)
class ValidationSet:
    """The validation rows of one or more folds, concatenated, with their targets `T` and loss.

    Its methods evaluate candidate models, each given as its out-of-fold scores for these rows.
    """

    rows: Block
    T: np.ndarray
    loss: Loss

    @classmethod
    def of(cls, folds: Sequence[Fold], targets: Targets) -> Self:
        rows = Block.concatenate([targets_only(fold.validation) for fold in folds])
        return cls(rows, targets.matrix(rows.y, np.dtype(np.float64)), targets.loss)

    @property
    def shares(self) -> np.ndarray:
        return np.asarray(self.rows.weights / self.rows.weights.sum())

    def losses(self, scores: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(self.loss.values(scores, self.T))

    def mean_loss(self, scores: np.ndarray) -> float:
        loss = float(self.shares @ self.losses(scores))
        return loss if np.isfinite(loss) else np.inf

    def is_clear(self, gains: np.ndarray, n_errors: float = 1) -> bool:
        """Return whether the mean of `gains` exceeds `n_errors` group-clustered standard errors."""
        owners, shares = np.unique(self.rows.groups, return_inverse=True)[1], self.shares
        mean = shares @ gains
        deviations = np.bincount(owners, shares * (gains - mean))
        variance = deviations @ deviations * len(deviations) / max(1, len(deviations) - 1)
        return bool(mean > n_errors * np.sqrt(variance))

    def best_mix(self, candidates: Sequence[np.ndarray]) -> np.ndarray:
        """Return the convex weights for blending the candidates' scores that minimise the loss."""
        losses = np.array(list(map(self.mean_loss, candidates)))
        weights, usable = np.eye(len(losses))[losses.argmin()], np.flatnonzero(losses < np.inf)
        if len(usable) < 2 or losses.min() <= 0:
            return weights
        scores = np.array([candidates[i] for i in usable.tolist()], np.float64)
        shares = self.shares / losses.min()

        def objective(mix: np.ndarray) -> tuple[float, np.ndarray]:
            mixed = np.tensordot(mix, scores, 1)
            slopes = np.tensordot(scores, self.loss.gradient(mixed, self.T) * shares[:, None])
            return shares @ self.losses(mixed), slopes - slopes @ mix

        whole = {"type": "eq", "fun": lambda mix: mix.sum() - 1, "jac": np.ones_like}
        limits = {"bounds": [(0, 1)] * len(usable), "constraints": whole, "tol": 1e-5}
        mix = minimize(objective, weights[usable], jac=True, method="SLSQP", **limits).x
        mix = np.where(mix >= _LEAST_WEIGHT, mix, 0)
        if mix.any() and objective(mix / mix.sum())[0] < 1:
            weights[usable] = mix / mix.sum()
        return weights

    def simplest_mix(self, candidates: Sequence[np.ndarray], n_errors: float = 1) -> np.ndarray:
        """Return blend weights, adding candidates from simplest to richest if the gain is clear."""
        weights, losses = np.eye(len(candidates))[0], self.losses(candidates[0])
        for count in range(2, len(candidates) + 1):
            mix = np.pad(self.best_mix(candidates[:count]), (0, len(candidates) - count))
            own = self.losses(mixed(candidates, mix))
            if self.is_clear(losses - own, n_errors):
                weights, losses = mix, own
        return weights


def mixed(candidates: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Return the weighted sum of the candidates, skipping any of weight 0, which may hold NaN."""
    return np.asarray(sum(w * each for w, each in zip(weights, candidates, strict=True) if w))
