"""The output layer of a conceptor classifier."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers.base import NumPyLayer


@dataclass(frozen=True, eq=False)
class Evidence(NumPyLayer):
    """Scores feature vectors z for each class, from −1 to 1, by the evidence zᵀCz of conceptors.

    Positive evidence is how well z fits a class's conceptor C, and negative evidence is how badly
    it fits the other classes'. With two classes, only the second is scored. For a correlation
    matrix R and aperture a, zᵀCz = ‖z‖² − a⁻²·q with q = zᵀ(R + a⁻²I)⁻¹z, so only q differs between
    classes.

    Attributes
    ----------
    roots
        Matrices such that q = ‖z·root‖², of shape (kinds of evidence, classes, n, n).
    gains
        The share of R that z would make up, if z were counted as one more training row.
    signs
        For each kind of evidence: −1 if it is positive, and 1 if negative.
    """

    kind = "evidence"
    schema: ClassVar = {"roots": "kcnn", "gains": "kc", "signs": "k"}
    roots: np.ndarray
    gains: np.ndarray
    signs: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        n_classes = self.roots.shape[1]
        return self.roots.shape[2], n_classes if n_classes > 2 else 1

    @property
    def dtype(self) -> np.dtype:
        return self.roots.dtype

    def __call__(self, X: np.ndarray) -> np.ndarray:
        projections = ((X @ root for root in kind) for kind in self.roots)
        q = np.array([[np.vecdot(Y, Y) for Y in kind] for kind in projections])
        evidence = self.signs[:, None, None] * q / (1 + self.gains[:, :, None] * q)
        if evidence.shape[1] <= 2:  # scaling two values to 0 and 1 would leave only ties
            total = np.maximum(np.abs(evidence).sum(axis=1), 1e-300)
            return ((evidence[:, -1] - evidence[:, 0]) / total).mean(axis=0)[:, None]
        evidence -= evidence.min(axis=1, keepdims=True)
        evidence /= np.maximum(evidence.max(axis=1, keepdims=True), 1e-300)
        return 2 * evidence.mean(axis=0).T - 1
