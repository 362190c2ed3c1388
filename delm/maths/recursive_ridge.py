"""Updating a ridge solution as rows arrive, in O(L²) for each row with L hidden units."""

from itertools import islice

import numpy as np

from delm.maths.conjugate import Iterate, conjugate_gradients
from delm.maths.moments import Moments
from delm.maths.symmetric import Cholesky, Symmetric

_TOLERANCE = 1e-22  # relative to the objective, so eleven digits of the predictions
_MOST_STEPS = 12


class RecursiveRidge:
    """Updates a ridge solution online, by conjugate gradients on the exact moments.

    OS-ELM's recursively updated inverse is only the preconditioner. So rounding in the inverse
    costs steps, never accuracy. So does a forgetting factor, which shrinks the alpha inside the
    inverse but not the alpha of the solution.
    """

    def __init__(self, factor: Cholesky, alpha: float, coef: np.ndarray) -> None:
        self.alpha, self._coef = alpha, coef
        self._inverse = Symmetric.from_dense(factor.solve(np.eye(len(coef))))

    def follow(
        self, moments: Moments, increments: list[tuple[float, np.ndarray]]
    ) -> np.ndarray | None:
        """Return the updated coefficients, or None if the caller must solve from scratch.

        Each increment (decay, U) records that `moments.hh` became decay·hh + UᵀU.
        """
        for decay, U in increments:
            if decay < 0.5:
                return None
            if decay != 1:
                self._inverse *= 1 / decay
            gain = self._inverse @ U.T
            try:
                root = np.linalg.cholesky(np.eye(len(U)) + U @ gain)
            except np.linalg.LinAlgError:
                return None
            self._inverse.add_product(np.linalg.inv(root) @ gain.T, subtract=True)

        def multiply(V: np.ndarray) -> np.ndarray:
            return moments.hh @ V + self.alpha * V

        residual = moments.ht - multiply(self._coef)
        first = Iterate.first(self._inverse.__matmul__, self._coef, residual)
        steps = conjugate_gradients(multiply, self._inverse.__matmul__, first)
        for coef, _, _, excess in islice(steps, _MOST_STEPS):
            if ((excess >= 0) & (excess <= _TOLERANCE * moments.tt)).all():
                self._coef = coef
                return coef
        return None
