"""How well a code fits each class's conceptor, and how badly it fits those of the others."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers.base import NumPyLayer


@dataclass(frozen=True, eq=False)
class Evidence(NumPyLayer):
    """Scores from −1 to 1: one for each class, or that of the second of two.

    zᵀCz is ‖z‖² − a⁻²·q, where q = zᵀ(R + a⁻²I)⁻¹z, so only q differs between the classes.

    Attributes
    ----------
    roots
        Of shape (kinds, classes, n, n): q = ‖z·root‖².
    gains
        The share of R that z itself makes up, if it is counted as one more row.
    signs
        −1 for positive evidence, and 1 for negative.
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
        q = np.array([[np.vecdot(Y := X @ root, Y) for root in kind] for kind in self.roots])
        evidence = self.signs[:, None, None] * q / (1 + self.gains[:, :, None] * q)
        if evidence.shape[1] <= 2:  # scaling two values to 0 and 1 would leave only ties
            total = np.maximum(np.abs(evidence).sum(axis=1), 1e-300)
            return ((evidence[:, -1] - evidence[:, 0]) / total).mean(axis=0)[:, None]
        evidence -= evidence.min(axis=1, keepdims=True)
        evidence /= np.maximum(evidence.max(axis=1, keepdims=True), 1e-300)
        return 2 * evidence.mean(axis=0).T - 1
